import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.api.k8s.nodes import CORDON, Taint
from moorage.ledger.amounts import CARDS_WITHOUT_IDS, Amounts, Share
from moorage.ledger.card_states import StateSplit, card_states, overbooked_cards
from moorage.ledger.claims import Claim, HostBlock, Owner, Preemptibility, Window
from moorage.ledger.hosts import Card, Handover, Host
from moorage.ledger.ledger import Ledger
from moorage.placement.model.pausable import finish
from moorage.runtime.card_statistics import CardCount, CardStatistics, count_cards, total
from moorage.runtime.holders import holders

NOW = 1000
CARD = Card("0", 0, "A10", 1000)
DOWN = Taint("node.kubernetes.io/unreachable", "NoExecute")


def claim(name, mib=0, *, without_ids=0, host="a", card="0", **fields):
    amounts = Amounts(
        {CARDS_WITHOUT_IDS: without_ids} if without_ids else {}, {card: Share(mib, 0, 1)} if mib else {}
    )
    return Claim(name, Owner("Pod", "default", name), host, amounts, **fields)


def slot(mib=1000, **fields):
    return claim(
        "slot", mib, running=False, preemptibility=Preemptibility.MOVABLE, slot_group="team", **fields
    )


def borrower(mib=0, **fields):
    return claim("borrower", mib, preemptibility=Preemptibility.EVICTABLE, **fields)


def owner(mib=0, **fields):
    return claim("owner", mib, preemptibility=Preemptibility.PROTECTED, parent="slot", **fields)


def account_with(claims, cards=(CARD,), **host):
    ledger = Ledger(NOW)
    ledger.put_host(Host("a", cards=tuple(cards), **host))
    for each in claims:
        ledger.put(each)
    return ledger.host_state("a")


MAINTAINED = claim("turn", running=False, block=HostBlock("maintenance"))
UNREADABLE = claim("odd", block=HostBlock("unreadable", cards_only=True))
SICK = {"cards": [msgspec.structs.replace(CARD, healthy=False)]}


@pytest.mark.parametrize(
    ("claims", "host", "expected"),
    [
        ([], {}, StateSplit(free=100)),
        ([claim("p", 250)], {}, StateSplit(used=25, free=75)),
        ([claim("p", 1)], {}, StateSplit(used=1, free=99)),
        ([claim("p", 800), claim("q", 800)], {}, StateSplit(used=100)),
        ([borrower(300)], {}, StateSplit(used=30, free=70)),
        ([slot()], {}, StateSplit(committed=100)),
        ([slot(lent=True)], {}, StateSplit(committed=100)),
        ([slot(window=Window(NOW + 60))], {}, StateSplit(free=100)),
        ([slot(), owner(400)], {}, StateSplit(used=40, committed=60)),
        ([slot(lent=True), owner(400), borrower(500)], {}, StateSplit(used=40, lent=50, committed=10)),
        ([slot(500), borrower(300)], {}, StateSplit(used=30, committed=50, free=20)),
        ([slot(500, lent=True), borrower(700)], {}, StateSplit(used=20, lent=50, free=30)),
        ([slot(), borrower(1000)], {}, StateSplit(lent=100)),
        ([slot(window=Window(0, NOW)), owner(400)], {}, StateSplit(used=40, free=60)),
        ([claim("p", 250), MAINTAINED], {}, StateSplit(draining=100)),
        ([MAINTAINED], {"taints": (DOWN,)}, StateSplit(draining=100)),
        ([], {"taints": (CORDON,)}, StateSplit(draining=100)),
        ([], {"cards": [msgspec.structs.replace(CARD, cordoned=True)]}, StateSplit(draining=100)),
        ([claim("p", 250), MAINTAINED], SICK, StateSplit(broken=100)),
        ([], {"taints": (CORDON, DOWN)}, StateSplit(broken=100)),
        ([], {"card_fault": "no plugin"}, StateSplit(broken=100)),
        ([UNREADABLE], {}, StateSplit(broken=100)),
    ],
)
def test_a_card_is_split_between_the_states(claims, host, expected):
    assert card_states(account_with(claims, **host), NOW) == [expected]


def test_counted_cards_show_the_holders_that_their_states_speak_of():
    cards = [Card(str(i), i, "A10", 1000, seats=1) for i in range(6)]
    claims = [slot(0, without_ids=4, lent=True), owner(without_ids=1), borrower(without_ids=2)]
    host_state = account_with(claims, cards, handover=Handover.STOCK)

    shown = [
        (split._fields[split.index(100)], sorted(held.id for held, _ in on_card))
        for split, on_card in zip(card_states(host_state, NOW), holders(host_state, claims), strict=True)
    ]

    assert shown[::-1] == [
        ("used", ["owner", "slot"]),
        *[("lent", ["borrower", "slot"])] * 2,
        ("committed", ["slot"]),
        *[("free", [])] * 2,
    ]


@pytest.mark.parametrize(
    ("claims", "count"),
    [
        ([claim("p", 500), claim("q", 500)], 0),
        ([claim("p", 500), claim("q", 501)], 1),
        ([claim("p", without_ids=1), claim("q", without_ids=1)], 1),
        ([slot(), borrower(1000)], 0),
    ],
)
def test_only_what_runs_can_overbook_a_card(claims, count):
    assert overbooked_cards(account_with(claims), NOW) == count


HOSTS = st.sampled_from("abc")
IDS = st.sampled_from(["slot", "p", "q", "r"])
CARDS = st.builds(
    Card,
    st.just(""),
    st.just(0),
    st.sampled_from(["A10", "T4"]),
    st.sampled_from([0, 999]),
    healthy=st.booleans(),
)
CHANGES = st.one_of(
    st.tuples(
        st.just("host"), HOSTS, st.lists(CARDS, max_size=3), st.sampled_from([(), (), (CORDON,), (DOWN,)])
    ),
    st.tuples(st.just("remove"), HOSTS),
    st.tuples(st.just("release"), IDS),
    st.tuples(st.just("wait")),
    st.tuples(
        st.just("claim"),
        st.builds(
            claim,
            IDS,
            st.integers(0, 1200),
            without_ids=st.integers(0, 2),
            host=HOSTS,
            card=st.sampled_from("01"),
            running=st.booleans(),
            lent=st.booleans(),
            preemptibility=st.sampled_from(Preemptibility),
            parent=st.sampled_from([None, "slot"]),
            window=st.sampled_from([Window(), Window(NOW + 1), Window(0, NOW + 2)]),
        ),
    ),
)


@settings(max_examples=60)
@given(st.lists(CHANGES, min_size=10, max_size=30))
def test_the_six_states_add_up_to_the_cards_and_the_cached_sums_equal_a_fresh_count(changes):
    ledger, now = Ledger(NOW), NOW
    card_statistics = CardStatistics(ledger)
    for change in changes:
        match change:
            case ("host", name, cards, taints):
                numbered = (msgspec.structs.replace(card, id=str(i)) for i, card in enumerate(cards))
                ledger.put_host(Host(name, cards=tuple(numbered), taints=taints))
            case ("remove", name):
                ledger.remove_host(name)
            case ("release", name):
                ledger.release(name)
            case ("wait",):
                now += 1
                ledger.advance(now)
            case ("claim", new):
                ledger.put(new)
        finish(card_statistics.refresh())

        splits = [split for host_state in ledger.host_states() for split in card_states(host_state, now)]
        assert all(min(split) >= 0 and sum(split) == 100 for split in splits)
        assert len(splits) == sum(len(host_state.host.cards) for host_state in ledger.host_states())
        assert card_statistics.fleet().split == total(map(CardCount, splits)).split
        fresh = [count for host_state in ledger.host_states() for count in count_cards(host_state, now)]
        assert card_statistics.fleet() == total(fresh)
        assert card_statistics.overbooked == sum(
            overbooked_cards(host_state, now) for host_state in ledger.host_states()
        )


def test_only_the_hosts_that_changed_are_counted_again():
    ledger = Ledger(NOW)
    for name in "abc":
        ledger.put_host(Host(name, cards=(CARD,)))
    card_statistics = CardStatistics(ledger)
    finish(card_statistics.refresh())

    ledger.put(claim("p", 500, host="b"))

    assert len(list(card_statistics.refresh())) == 1
    assert card_statistics.models() == [("A10", CardCount(StateSplit(used=50, free=250), whole_free=2))]
