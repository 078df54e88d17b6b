"""No promise is broken.

An event is read some time after it happened. Every rule here asks only whether a window is *still* open when
the event is read, so lateness can hide a breach and never invent one. The one rule about waiting counts the
leader's renewals of its lease, which a slow or absent controller does not make.
"""

import math
from collections import Counter, defaultdict

from tests.soak.stored import (
    LEADER,
    ROLE,
    condition,
    ended,
    instant,
    labels,
    name_of,
    node_of,
    notes,
    preemptible,
    running_on,
    team_of,
)

MOST_RENEWALS_WAITED = 30
_PROMISING = ("commitments", "commitmentchanges", "reservations")
_PAUSE_SECONDS = 3


def window(slot):
    return instant(slot.get("startTime"), -math.inf), instant(slot.get("endTime"))


def cards_in(slot):
    return {card["id"] for card in slot.get("cards", ())}


class Promises:
    def __init__(self, world):
        self._world, self._slots, self._promised = world, {}, {}
        self._sheltered = {}
        """The slot of each owner's pod, for as long as that slot has had all of the pod's cards."""
        self._waited = Counter()

    def broken(self, event, old):
        now, item = event.seen, event.item
        if event.kind in _PROMISING:
            self._read()
        self._slots = {name: slot for name, slot in self._slots.items() if window(slot)[1] > now}
        if event.kind in _PROMISING:
            yield from self._uncovered(now)
            for node in {slot.get("targetHost") for slot in self._slots.values()}:
                yield from self._promised_away(node, now)
        elif event.kind == "pods":
            yield from self._evicted(event, old)
            if node_of(item) and not node_of(old):
                yield from self._promised_away(node_of(item), now)
        elif event.kind == "jobs" and item and not old:
            yield from self._rebooted(item)
        elif (event.kind, event.key) == ("leases", LEADER) and item and old:
            yield from self._kept_waiting(old["spec"], item["spec"])

    def _read(self):
        """A stored CommitmentChange is what holds, however much of it has been applied."""
        world = self._world
        slots = {name: item["spec"] for name, item in world["reservations"].items()}
        promised = {name: c.get("status", {}).get("acceptedSpec") for name, c in world["commitments"].items()}
        for change in world["commitmentchanges"].values():
            for entry in change["spec"].get("entries", ()):
                slots |= entry.get("slots", {})
                slots = {name: slot for name, slot in slots.items() if name not in entry.get("released", ())}
                # A change that withdraws a promise is believed only if the user withdrew it, or it ran out.
                if entry["name"] in promised and "spec" in entry:
                    promised[entry["name"]] = entry["spec"]
        self._slots, self._promised = slots, promised
        for key, name in list(self._sheltered.items()):
            if not self._shelters(name, world["pods"][key]):
                del self._sheltered[key]

    def _uncovered(self, now):
        for name, spec in self._promised.items():
            if not spec or instant(spec.get("end")) <= now:
                continue
            start, end, held = instant(spec.get("start"), -math.inf), instant(spec.get("end")), 0
            for slot in self._slots.values():
                mine = (slot.get("commitment"), slot["team"]) == (name, spec["team"])
                if mine and window(slot)[0] <= max(start, now) and window(slot)[1] >= end:
                    cards = self._world.hardware.cards(slot.get("targetHost"))
                    model = spec["gpus"].get("model", "")
                    held += sum(card in cards and model in cards[card]["type"] for card in cards_in(slot))
            if held < spec["gpus"]["count"]:
                yield name, f"{held} of its {spec['gpus']['count']} cards are held"

    def _promised_away(self, node, now):
        """At the start of each slot, its cards must have room for it beside all that cannot be evicted."""
        world, cards = self._world, self._world.hardware.cards(node)
        slots = {name: slot for name, slot in self._slots.items() if slot.get("targetHost") == node}
        pods = running_on(world, node) if slots else ()
        for name, slot in slots.items():
            at, held = max(window(slot)[0], now), defaultdict(dict)
            live = {n: other for n, other in slots.items() if window(other)[0] <= at < window(other)[1]}
            for other_name, other in live.items():
                for card in other.get("cards", ()):
                    held[card["id"]][other_name] = card["memoryMiB"]
            for pod in (pod for pod in pods if _firm_until(pod) > at):
                own = [other for other in live.values() if other["team"] == team_of(world, pod)]
                for holder, grants in world.hardware.holdings(pod).items():
                    for card, mib, _ in grants:
                        if not any(card in cards_in(other) for other in own):
                            held[card][holder] = mib
            for card in cards_in(slot):
                if sum(held[card].values()) > cards[card]["devmem"]:
                    yield name, f"its card {card} is also promised to others: {held[card]}"

    def _shelters(self, name, pod):
        slot = self._slots.get(name)
        if slot is None or slot["team"] != team_of(self._world, pod):
            return False
        return all(card in cards_in(slot) for card, _, _ in self._world.hardware.grants(pod))

    def _evicted(self, event, old):
        pod, key = event.item, event.key
        if pod is None or ended(pod) or "deletionTimestamp" in pod["metadata"]:
            self._sheltered.pop(key, None)
        elif node_of(pod) and not node_of(old) and labels(pod).get(ROLE) == "owner":
            if self._shelters(name := notes(pod).get("moorage.dev/slot"), pod):
                self._sheltered[key] = name
        elif (why := condition(pod, "DisruptionTarget")) and self._sheltered.get(key) in self._slots:
            yield key, f"it is evicted from its own slot {self._sheltered[key]}: {why['reason']}"

    def _rebooted(self, job):
        template = job["spec"]["template"]
        if not notes(template).get("moorage.dev/interrupt", "").startswith("reboot"):
            return
        node = node_of(template)
        slots = [name for name, slot in self._slots.items() if slot.get("targetHost") == node]
        pods = [name_of(pod) for pod in running_on(self._world, node) if self._world.hardware.grants(pod)]
        if users := slots + pods:
            yield node, f"it is rebooted under {', '.join(users)}"

    def _kept_waiting(self, before, lease):
        now, waited = instant(lease["renewTime"]), Counter()
        steady = lease.get("holderIdentity") == before.get("holderIdentity")
        if steady and now - instant(before["renewTime"]) < _PAUSE_SECONDS:
            for key, pod in self._world["pods"].items():
                if labels(pod).get(ROLE) == "owner" and not node_of(pod):
                    for card in self._idle_cards(team_of(self._world, pod), now):
                        waited[key, card] = self._waited[key, card] + 1
        self._waited = waited
        for (key, card), renewals in waited.items():
            if renewals > MOST_RENEWALS_WAITED:
                yield (
                    key,
                    f"it has waited for {renewals} renewals of the lease, with {card} its team's to use",
                )

    def _idle_cards(self, team, now):
        """Whole, working cards of the team's begun slots that none of its own pods has."""
        world = self._world
        for slot in self._slots.values():
            if slot["team"] == team and window(slot)[0] <= now and cards_in(slot):
                node = slot["targetHost"]
                if not world.hardware.is_published(node):
                    continue
                cards = world.hardware.cards(node)
                own = (p for p in running_on(world, node) if team_of(world, p) == team and not preemptible(p))
                used = {card for pod in own for card, _, _ in world.hardware.grants(pod)}
                for card in slot["cards"]:
                    whole = card["memoryMiB"] == cards[card["id"]]["devmem"]
                    if whole and cards[card["id"]].get("health") and card["id"] not in used:
                        yield card["id"]


def _firm_until(pod):
    """The earliest that a pod could be made to leave. One placed in a slot is safe only inside it."""
    marks = notes(pod)
    if preemptible(pod) or marks.get("moorage.dev/borrower") or marks.get("moorage.dev/slot"):
        return -math.inf
    deadline = int(marks.get("hami.io/bind-time", 0)) + pod["spec"].get("activeDeadlineSeconds", math.inf)
    return min(deadline, float(marks.get("moorage.dev/leave-by") or math.inf))
