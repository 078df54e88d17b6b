"""No card is over-booked, and no team holds more cards than its limit."""

from collections import Counter

from tests.soak.stored import asked, cards_of, ended, grants, name_of, node_of, running_on, team_of
from tests.support.dra_inventory import results_of


def overbooked(world, event):
    node = event.key if event.kind == "nodes" else node_of(event.item) if event.kind == "pods" else ""
    if not (cards := cards_of(world["nodes"].get(node))):
        return
    held, pods = Counter(), running_on(world, node)
    for pod in pods:
        given = [grant for grant in grants(pod) if grant[0] in cards]
        # Otherwise a pod could hide from the sums by having less written down than it will use.
        if len({card for card, _, _ in given}) != asked(pod, "nvidia.com/gpu") or any(
            mib < (asked(pod, "nvidia.com/gpumem") or cards[card]["devmem"])
            or cores < asked(pod, "nvidia.com/gpucores")
            for card, mib, cores in given
        ):
            yield name_of(pod), f"it was given {grants(pod)} on {node}, which is not what it asked for"
        for card, mib, cores in given:
            held.update({(card, "devmem"): mib, (card, "devcore"): cores, (card, "count"): 1})
    for (card, what), amount in held.items():
        if amount > cards[card][what]:
            holders = ", ".join(name_of(p) for p in pods if any(grant[0] == card for grant in grants(p)))
            yield card, f"{amount} of its {what} of {cards[card][what]} is held, by {holders}"


def over_limit(world, event, old):
    """A share counts as its part of the card's memory. The soak gives no bookings to a team with a limit.

    A claim counts for as long as it is allocated, whatever its pods do.
    """
    if not _takes_cards(event, old):
        return
    team = team_of(world, event.item)
    if limit := world["teams"].get(team, {"spec": {}})["spec"].get("limit"):
        pods = (pod for pod in world["pods"].values() if node_of(pod) and not ended(pod))
        taken = [grant for pod in pods if team_of(world, pod) == team for grant in grants(pod)]
        for claim in world["resourceclaims"].values():
            if team_of(world, claim) == team:
                taken += world.hardware.claim_grants(claim)
        cards = {card: facts for node in world["nodes"] for card, facts in world.hardware.cards(node).items()}
        held = sum(mib / cards[card]["devmem"] for card, mib, _ in taken)
        if round(held, 4) > limit["gpus"]:
            yield f"team {team}", f"it holds {held:.2f} GPUs, and its limit is {limit['gpus']}"


def _takes_cards(event, old):
    if event.kind == "resourceclaims":
        return bool(results_of(event.item or {})) and not results_of(old or {})
    return event.kind == "pods" and bool(node_of(event.item)) and not node_of(old)
