"""No card is over-booked, and no team holds more cards than its limit."""

from collections import Counter

from tests.soak.stored import asked, cards_of, ended, grants, name_of, node_of, running_on, team_of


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


def over_limit(world, event):
    """A share counts as its part of the card's memory. The soak gives no bookings to a team with a limit."""
    if event.kind != "pods" or not node_of(event.item):
        return
    team = team_of(world, event.item)
    if limit := world["teams"].get(team, {"spec": {}})["spec"].get("limit"):
        held = sum(
            mib / cards_of(world["nodes"][node_of(pod)])[card]["devmem"]
            for pod in world["pods"].values()
            if team_of(world, pod) == team and node_of(pod) and not ended(pod)
            for card, mib, _ in grants(pod)
        )
        if round(held, 4) > limit["gpus"]:
            yield f"team {team}", f"it holds {held:.2f} GPUs, and its limit is {limit['gpus']}"
