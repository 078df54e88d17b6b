"""Reading calls, counting tokens, limiting them, and choosing an engine."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.prefix_trace import TraceCall, read_trace, replay
from moorage.api.v1alpha1.functions import Scale
from moorage.api.v1alpha1.language_models import Balancing, EngineMetrics, Llm
from moorage.errors import InputError
from moorage.functions.decisions.balancing import MOST_BLOCKS, Balancer, Engine
from moorage.functions.decisions.engine_load import engines_wanted, saturation
from moorage.functions.decisions.prompts import Prompt
from moorage.functions.decisions.scaling import Load, targets
from moorage.functions.decisions.tokens import ReplyMeter, StreamMeter, Tokens
from moorage.functions.gateway.problems import ProblemError
from moorage.functions.gateway.rates import TokenMeter
from moorage.functions.gateway.shares import SharedLimit
from tests.support.data import data_file

CHAT = "/v1/chat/completions"
USAGE = {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}}
WORD = {"choices": [{"delta": {"content": 'data: {"usage": é'}}]}


def prompt(path=CHAT, **fields):
    return Prompt(path, json.dumps({"model": "m", **fields}).encode())


def said(*texts):
    return [{"role": "user", "content": text} for text in texts]


def events(*payloads, end="\n\n"):
    return "".join(f"data: {json.dumps(one)}{end}" for one in payloads).encode()


def test_the_engine_gets_every_field_as_it_was_written_and_a_stream_is_asked_for_its_usage():
    body = b'{"model":"a","seed":1e400,"stream":true,"stream_options":{"mine":1},"model":"b"}'
    sent = Prompt(CHAT, body).for_engine()
    assert (b'"seed":1e400' in sent, sent.count(b'"model"'), json.loads(sent)["model"]) == (True, 1, "b")
    assert json.loads(sent)["stream_options"] == {
        "mine": 1,
        "include_usage": True,
        "continuous_usage_stats": True,
    }
    assert b"stream_options" not in prompt().for_engine() + prompt("/v1/responses", stream=True).for_engine()


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"\xff", b'{"model": ["private"]}', b'{"private', b'{"a":' * 9999]
)
def test_a_body_that_is_no_call_is_refused_without_being_quoted(body):
    with pytest.raises(InputError) as refusal:
        Prompt(CHAT, body)
    assert "private" not in str(refusal.value)


def test_a_body_of_too_many_fields_is_refused_before_it_is_parsed():
    with pytest.raises(InputError, match="over 200000 fields"):
        Prompt(CHAT, b'{"model": "m"' + b', "a": 0' * 200_000 + b"}")


def test_a_body_is_refused_when_it_is_read_or_not_at_all():
    with pytest.raises(InputError):
        Prompt(CHAT, b'{"model": "m", "stream": true, "stream_options": {"\xff": 1}}')

    def blocks_deeper_in_the_stack(read, frames):
        return blocks_deeper_in_the_stack(read, frames - 1) if frames else read.blocks()

    nested = b'{"model": "m", "messages": [{"a": ' + b"[" * 600 + b"]" * 600 + b"}]}"
    assert blocks_deeper_in_the_stack(Prompt(CHAT, nested), 600)


def test_a_later_turn_begins_with_the_blocks_of_the_one_before_however_it_is_spelled():
    first = prompt(messages=said("é" * 900)).blocks()
    respelled = {"messages": [{"content": "é" * 900, "role": "user"}, *said("more")], "model": "m"}
    later = Prompt(CHAT, json.dumps(respelled, indent=2, ensure_ascii=False).encode()).blocks()
    assert later[:-1] == first
    for other in ({"model": "adapter"}, {"cache_salt": "s"}, {"tools": [{"type": "function"}]}):
        assert not set(prompt(messages=said("é" * 900), **other).blocks()) & set(first)
    assert len(prompt(messages=said("x" * 2**22)).blocks()) == MOST_BLOCKS


@pytest.mark.parametrize(
    "session", [{"prompt_cache_key": "k"}, {"conversation": "k"}, {"conversation": {"id": "k"}}]
)
def test_calls_of_one_session_stay_together(session):
    assert prompt(input="one", **session).blocks() == prompt(input="two", **session).blocks()


@given(st.lists(st.integers(1, 40), min_size=1), st.sampled_from(["\n\n", "\r\n\r\n"]), st.booleans())
def test_a_stream_is_counted_however_it_is_cut_and_shows_only_the_usage_that_was_asked_for(sizes, end, asked):
    words, done = b": keep-alive\n\n" + events(WORD, WORD, end=end), f"data: [DONE]{end}".encode()
    sent = words + events({"choices": [], "usage": USAGE}, end=end) + done
    meter = StreamMeter(prompt(stream=True, stream_options={"include_usage": asked}))
    shown, at = b"", 0
    while at < len(sent):
        sizes.append(sizes.pop(0))
        shown += meter.feed(sent[at : at + sizes[0]])
        at += sizes[0]
    assert (shown + meter.feed(b""), meter.tokens()) == (sent if asked else words + done, Tokens(9, 4, 2))


@pytest.mark.parametrize("ending", [[{"choices": [], "usage": USAGE}], []])
@pytest.mark.parametrize("done", [b"data: [DONE]\n\n", b""])
def test_a_caller_who_asks_for_the_usage_gets_it_once_and_last_wherever_the_engine_put_it(ending, done):
    meter = StreamMeter(prompt(stream=True, stream_options={"include_usage": True}))
    sent = events(WORD | {"usage": {"completion_tokens": 1}}, WORD | {"usage": USAGE}, *ending) + done
    shown = meter.feed(sent) + meter.feed(b"")
    assert shown.endswith(done)
    chunks = [json.loads(one.removeprefix(b"data: ")) for one in shown.removesuffix(done).split(b"\n\n")[:-1]]
    assert chunks == [WORD, WORD, {"choices": [], "usage": USAGE}]


@pytest.mark.parametrize(
    ("path", "sent", "expected"),
    [
        (CHAT, events(WORD, WORD, WORD), Tokens(18, 0, 3, True)),
        (CHAT, events(WORD, WORD | {"usage": USAGE}), Tokens(9, 4, 2)),
        (CHAT, events({"usage": {"prompt_tokens": -5}}, "text", WORD), Tokens(18, 0, 1, True)),
        ("/v1/responses", events({"type": "response.output_text.delta"}), Tokens(18, 0, 1, True)),
        (
            "/v1/responses",
            events(
                {"type": "response.completed", "response": {"usage": {"input_tokens": 7, "output_tokens": 3}}}
            ),
            Tokens(7, 0, 3),
        ),
    ],
)
def test_a_stream_that_ends_early_is_counted_by_its_last_total_or_estimated(path, sent, expected):
    meter = StreamMeter(prompt(path, stream=True, messages=said("x" * 36)))
    meter.feed(sent)
    assert meter.tokens() == expected


def test_only_a_replys_own_usage_counts():
    meter = ReplyMeter(prompt())
    meter.feed(json.dumps({"usage": USAGE, "metadata": {"usage": {"prompt_tokens": 0}}}).encode())
    assert meter.tokens() == Tokens(9, 4, 2)


@pytest.mark.parametrize("small", ["max_output_tokens", "max_completion_tokens"])
def test_a_small_limit_does_not_hide_a_large_one(small):
    assert prompt(**{small: 1}, max_tokens=30000).most_output_tokens == 30000


def test_tokens_are_reserved_on_entry_and_settled_at_the_end():
    meter, llm = TokenMeter(), Llm(("m",), token_rate_limit="100-M,1000-W", per_key_token_rate="70-M")
    call = prompt(max_tokens=39)
    first = meter.reserve(llm, call, "a", 0)
    with pytest.raises(ProblemError, match="70 tokens") as refusal:
        meter.reserve(llm, call, "a", 10)
    assert refusal.value.retry_after == 50
    meter.reserve(llm, call, "b", 10)
    with pytest.raises(ProblemError, match="100 tokens"):
        meter.reserve(llm, call, "c", 10)
    first.settle(5)
    first.settle(0)
    assert meter.reserve(llm, call, "c", 10).headers["x-ratelimit-remaining-tokens"] == "15"
    assert meter.reserve(llm, prompt(), "a", 60).headers["x-ratelimit-remaining-tokens"] == "0"


def test_a_team_that_fills_a_limit_leaves_the_others_a_part_and_the_total_stays_bounded():
    limit = SharedLimit(160)
    limit.add("busy", 160)
    assert (limit.allows("busy", 1), limit.allows("quiet", 10), limit.allows("quiet", 11)) == (
        False,
        True,
        False,
    )
    for team in range(100):
        limit.add(str(team), 10 if limit.allows(str(team), 10) else 0)
    assert limit.total == 240


@pytest.mark.parametrize(
    ("text", "names", "expected"),
    [
        ('vllm:num_requests_waiting{engine="0"} 4.0\nvllm:num_requests_waiting{engine="1"} 6.0', {}, 2),
        (
            'vllm:kv_cache_usage_perc{m="a} b"} 0.4\nvllm:kv_cache_usage_perc{m="c"} 2e-01 1700000000\n',
            {},
            0.5,
        ),
        ("# HELP llamacpp:requests_deferred 9\nllamacpp:requests_deferred 5\n", {}, 1),
        ("sglang:token_usage NaN\nsglang:num_queue_reqs_total 50\nsglang:num_queue_reqs +Inf", {}, 0),
        ("mine 10\nvllm:num_requests_waiting 50", {"waiting": "mine"}, 2),
        ("<html>", {}, 0),
    ],
)
def test_an_engines_saturation(text, names, expected):
    assert saturation(text, EngineMetrics(**names)) == expected


def test_the_larger_of_the_counts_by_calls_and_by_engines_holds_within_the_bounds():
    assert (engines_wanted([0.8, 0.8], 50), engines_wanted([1.25, 1.25], 50), engines_wanted([9], 2)) == (
        2,
        4,
        2,
    )
    scales = [Scale(0, 3, 32), Scale(0, 2, 32)]
    assert [targets(scales, {}, Load(demand=40, for_engines=n)) for n in (1, 4, 9)] == [
        [2, 0],
        [3, 1],
        [3, 2],
    ]


def test_a_lone_conversation_stays_where_it_began():
    balancer, engines = Balancer(), [Engine() for _ in range(4)]
    turns = (prompt(messages=said(*["x" * 50_000] * count)).blocks() for count in range(1, 15))
    assert len({balancer.choose(engines, engines, blocks) for blocks in turns}) == 1


def test_a_popular_prefix_spills_over_and_a_full_engine_is_passed_by():
    balancer, engines = Balancer(), [Engine() for _ in range(4)]
    for _ in range(200):
        balancer.choose(engines, engines, [1, 2, 3]).busy += 1
    assert max(engine.busy for engine in engines) <= 1.25 * 50
    home = balancer.choose(engines, engines, [7, 8])
    home.saturation = 1
    assert balancer.choose(engines, engines, [7, 8]) is not home


def conversations(templates, template_blocks, seed):
    """A few popular templates, as an application's system prompts are."""
    chance, open_ones, at = random.Random(seed), [], 0
    for number in range(1500):
        if not open_ones or chance.random() < 0.4:
            template = min(int(chance.paretovariate(1)), templates)
            open_ones.append([template * 100 + index for index in range(template_blocks)])
            blocks = open_ones[-1]
        else:
            blocks = chance.choice(open_ones[-100:])
        blocks.append(10**6 + number)
        at += chance.expovariate(4)
        yield TraceCall(at, list(blocks), int(chance.expovariate(1 / 200)))


@pytest.mark.parametrize(("templates", "template_blocks"), [(1, 0), (1, 12), (20, 6)])
def test_eight_engines_hit_nearly_as_one_cache_does_and_share_the_load(templates, template_blocks):
    found = replay(list(conversations(templates, template_blocks, seed=1)), capacity=200)
    assert (found.of_one_cache >= 0.9, max(found[2:]) <= 1.25) == (True, True), found


def test_long_documents_with_short_answers_do_not_gather_on_one_engine_beside_short_chats():
    chance, trace = random.Random(1), []
    for document in range(1, 100):
        blocks = [document * 1000 + index for index in range(chance.randint(10, 100))]
        began = chance.uniform(0, 300)
        trace += [TraceCall(began + chance.uniform(0, 100), blocks, 10) for _ in range(chance.randint(1, 9))]
    trace += [TraceCall(chance.uniform(0, 400), [-chat], 400) for chat in range(1, 1000)]
    trace.sort()
    found = replay(trace, capacity=500, prompts=[call.blocks for call in trace])
    assert (found.of_one_cache >= 0.9, max(found[2:]) <= 1.25) == (True, True), found


def test_a_new_engine_gets_its_part_of_new_prompts_and_takes_no_conversation_away():
    balancer, engines = Balancer(), [Engine() for _ in range(3)]
    homes = [balancer.choose(engines, engines, [number]) for number in range(300)]
    engines.append(Engine())
    assert [balancer.choose(engines, engines, [number]) for number in range(30)] == homes[:30]
    later = [balancer.choose(engines, engines, [number]) for number in range(300, 700)]
    assert 100 <= later.count(engines[-1]) <= 125


@pytest.mark.slow
def test_on_mooncakes_trace_too_where_round_robin_does_not():
    trace = read_trace(data_file("mooncake/conversation_trace.jsonl"))
    found = replay(trace)
    assert (found.of_one_cache >= 0.9, max(found[2:]) <= 1.25) == (True, True), found
    assert replay(trace, Balancing.ROUND_ROBIN, prompts=[()] * len(trace)).of_one_cache < 0.5
