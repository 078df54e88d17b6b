"""Every parser of an annotation either gives a value or raises InputError, and reads back what is written."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.api import hami
from moorage.api.hami import mig
from moorage.api.hami.vendors import VENDORS
from moorage.api.v1alpha1 import handover
from moorage.errors import InputError
from moorage.placement.sources.card_requests import read_policy, read_rules

ALLOCATION = ((hami.Grant("GPU-a", 9728, 15),),)
POD_KEYS = (hami.USE_MODELS, hami.USE_CARDS, hami.NUMA_BIND, hami.MODES, hami.CARD_POLICY, hami.CARD_WEIGHTS)
PARSERS = {
    "registration": (
        hami.decode_registration,
        '[{"id":"GPU-a","count":7,"devmem":9,"mode":"mig","migProfiles":[{"name":"1g","placements":[{"size":1}]}]}]',
    ),
    "legacy registration": (hami.decode_registration, "GPU-a,10,24576,100,NVIDIA A10,0,true,0,hami-core:"),
    "links": (hami.decode_links, '[{"uuid":"GPU-a","score":{"GPU-b":220}}]'),
    "allocation": (hami.decode_allocation, ";GPU-a,NVIDIA,2000,10:GPU-b,NVIDIA,5,0:;,,0,0:;"),
    "lock": (hami.decode_lock, "2026-03-01T10:15:00Z,team-a,trainer-0"),
    "MIG record": (
        lambda text: hami.with_instances(ALLOCATION, text),
        '[{"containerIndex":0,"deviceIndex":0,"gpuUUID":"GPU-a","profile":"1g","placement":{"start":6,"size":1}}]',
    ),
    "node policy": (lambda text: read_policy({hami.NODE_POLICY: text}), "spread"),
    "weights": (lambda text: read_rules({hami.CARD_WEIGHTS: text}), "slot=1,core=1,memory=3"),
    "pod lists": (lambda text: [read_rules({key: text}) for key in POD_KEYS[:-1]], ""),
}
PIECES = st.sampled_from(
    ["", "-", ",", ":", ";", "0", "9" * 5000, "[" * 5000, "null", "\x00", "٣", "1e999", '"']
)
IDS = st.from_regex(r"[A-Za-z0-9-]{1,12}", fullmatch=True)
AMOUNTS = st.integers(0, hami.INT32_MAX)
QUICK = settings(max_examples=40)


@pytest.mark.slow
@pytest.mark.parametrize("name", PARSERS)
@QUICK
@given(
    edits=st.lists(
        st.tuples(st.integers(0, 120), st.integers(0, 6), PIECES | st.text(max_size=4)), max_size=3
    )
)
def test_damaged_text_is_read_or_refused_in_one_short_line(name, edits):
    parse, text = PARSERS[name]
    parse(text)
    for place, length, piece in edits:
        place %= len(text) + 1
        text = text[:place] + piece + text[place + length :]

    try:
        parse(text)
    except InputError as error:
        assert len(str(error)) < 400
        assert "\n" not in str(error)


@QUICK
@given(
    st.lists(
        st.lists(st.builds(hami.Grant, IDS, AMOUNTS, AMOUNTS, st.none()), max_size=3).map(tuple), max_size=4
    ),
    st.sampled_from(VENDORS),
)
def test_an_allocation_is_read_back_with_every_container_in_its_place(entries, vendor):
    assert hami.decode_allocation(hami.encode_allocation(tuple(entries), vendor), vendor) == tuple(entries)


@QUICK
@given(
    st.lists(
        st.tuples(IDS, AMOUNTS, AMOUNTS, st.booleans()), min_size=1, max_size=4, unique_by=lambda row: row[0]
    )
)
def test_json_and_csv_registrations_say_the_same(rows):
    cards = tuple(
        hami.RegisteredCard(card, index, count, mib, 100, "NVIDIA A10", 1, "hami-core", health)
        for index, (card, count, mib, health) in enumerate(rows)
    )
    csv = "".join(f"{c.id},{c.count},{c.devmem},100,{c.type},1,{c.health},{c.index},{c.mode}:" for c in cards)

    assert hami.decode_registration(csv) == hami.decode_registration(hami.encode_registration(cards)) == cards


@QUICK
@given(st.integers(0, 2**32), IDS.map(lambda name: f"n{name.lower()}"))
def test_a_lock_is_read_back(since, name):
    lock = hami.Lock(since, f"team-a/{name}")

    assert hami.decode_lock(hami.encode_lock(lock)) == lock


@QUICK
@given(st.integers(0, 7), st.integers(1, 8))
def test_a_mig_record_is_read_back(start, size):
    allocation = ((), (hami.Grant("GPU-a", 1, 1, ("1g.10gb", mig.Span(start, size))),))
    plain = hami.decode_allocation(hami.encode_allocation(allocation))

    assert hami.with_instances(plain, mig.encode_instances(hami.instances_in(allocation))) == allocation


@pytest.mark.parametrize(
    "change",
    [{"placement": {"start": 0}}, {"migUUID": "MIG-1"}, {"gpuUUID": "GPU-b"}, {"deviceIndex": 1}, {}],
)
def test_a_mig_record_that_is_empty_partial_mismatched_or_repeated_is_refused(change):
    (entry,) = json.loads(PARSERS["MIG record"][1])

    with pytest.raises(InputError, match=mig.ALLOCATIONS):
        hami.with_instances(ALLOCATION, json.dumps([entry | change] if change else [entry, entry]))


@QUICK
@given(st.from_regex(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?", fullmatch=True))
def test_the_env_points_at_valid_annotations_that_the_binding_fills(name):
    notes = handover.container_annotations(name, [hami.Grant("GPU-a", 1, 1)] * 64)
    paths = {v["valueFrom"]["fieldRef"]["fieldPath"] for v in handover.container_env(name, 64)[:-1]}

    assert paths == {f"metadata.annotations['{key}']" for key in notes}
    assert all(re.fullmatch(r"moorage\.dev/[\w.-]{1,63}", key) for key in notes)
