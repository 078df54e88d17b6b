"""What `moorage explain` says of a GPU pod's team, on a fleet with quotas."""

from moorage.api.meta import moment
from moorage.ledger.allowances import MICRO
from moorage.ledger.claims import Claim
from moorage.ledger.ledger import Ledger
from moorage.placement.cycle.cycle import Cycle
from moorage.placement.cycle.team_figures import figures
from moorage.placement.preemption.evictions import inside_commitment, is_guaranteed
from moorage.placement.queue.waiting import Waiting
from moorage.placement.teams.charges import charges_by_model
from moorage.placement.teams.holdings import Holdings
from moorage.placement.teams.rights import is_inside_quota, least_share
from moorage.teams.decisions.status import quota_backing


def explain_waiting(cycle: Cycle, work: Waiting) -> list[str]:
    """The figures of each team on its line, and then which of them holds it back."""
    ledger = cycle.ledger
    line = ledger.teams.line_of(work.owner.namespace)
    charges = charges_by_model(work.requests, ledger.cards.by_type)
    if not (line and charges):
        return []
    notes = [_figures_in_words(cycle, team) for team in line]
    if problem := ledger.teams.tree.problems.get(line[0]):
        return [*notes, f"It reclaims nothing: {problem.message.removesuffix('.')}."]
    if not work.reclaims:
        return [*notes, "It reclaims nothing: its preemptionPolicy is Never."]
    notes.append(_right_in_words(cycle, line, charges))
    backing = quota_backing(line[0], ledger)
    if backing and backing.status == "False":
        notes.append(f"The quota is not backed: {backing.message}")
    return notes


def explain_running(ledger: Ledger, claim: Claim) -> list[str]:
    team = ledger.teams.find(claim.owner.namespace)
    host_state = ledger.host_state(claim.host)
    if not (team and host_state and claim.amounts.card_count) or inside_commitment(
        host_state, claim, ledger.now
    ):
        return []
    borrowed = Holdings(ledger).borrowed(team) / MICRO
    if ledger.teams.tree.is_frozen(team):
        return [f"Nothing is reclaimed from team {team} until its Team is Ready."]
    if not borrowed or is_guaranteed(ledger, claim):
        return [f"It is inside the quota of team {team}, so no other team can reclaim its cards."]
    until = claim.started + ledger.teams.tree.min_runtime_seconds(team)
    when = f" from {moment(until):%Y-%m-%d %H:%M:%S} UTC" if until > ledger.now else ""
    return [f"Team {team} borrows {borrowed:.4g} GPUs, so this pod may be reclaimed{when}."]


def _figures_in_words(cycle: Cycle, team: str) -> str:
    own = figures(cycle, team)
    quota = cycle.ledger.teams.tree.quota(team)
    return (
        f"Team {team}: quota {quota}, share {own.share:g}, held {own.held:g}, borrowed {own.borrowed:g}, "
        f"waiting {own.waiting:g}, past use {own.past_use:g}."
    )


def _right_in_words(cycle: Cycle, line: tuple[str, ...], charges: dict[str, int]) -> str:
    holdings = Holdings(cycle.ledger)
    for team in line:
        if is_inside_quota(cycle.ledger, holdings, team, charges):
            whose = "other teams" if team == line[0] else f"teams outside {team}"
            return f"It is inside the quota of team {team}, so it may reclaim what {whose} borrow."
    wanted = min(charges.values())
    shares = cycle.queue.fair_shares
    over = next((team for team in line if holdings.total(team) + wanted > least_share(shares, team)), None)
    if over is None:
        return (
            f"It would borrow, inside the share of team {line[0]}, so it may reclaim from teams above theirs."
        )
    held_back = f"It would take team {over} above its quota and its share"
    if over == line[0]:
        return f"{held_back}, so it waits for idle room, or for the team's own pods to end."
    return f"{held_back}, so it may reclaim only from other teams under {over}."
