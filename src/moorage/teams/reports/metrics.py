"""The teams' Prometheus metrics. Only the leader has them."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from moorage.placement.cycle.cycle import Cycle
from moorage.placement.cycle.team_figures import TeamFigures, figures, waiting_under_quota
from moorage.teams.decisions.status import quota_backing


class TeamCollector(Collector):
    def __init__(self, cycle: Cycle) -> None:
        self._cycle = cycle

    def collect(self) -> Iterator[Metric]:
        ledger = self._cycle.ledger
        tree = ledger.teams.tree
        gpus = GaugeMetricFamily(
            "moorage_team_gpus", "A parent's take in its children's.", labels=["team", "parent", "figure"]
        )
        owed = GaugeMetricFamily(
            "moorage_team_waiting_under_quota_gpus",
            "Of refused work that its quota has room for.",
            labels=["team"],
        )
        unsound = 0
        for team in tree.teams:
            parent = ledger.teams.allowance(team).parent
            for figure, value in zip(TeamFigures._fields, figures(self._cycle, team), strict=True):
                gpus.add_metric([team, parent, figure], value)
            owed.add_metric([team], waiting_under_quota(self._cycle, team))
            backing = quota_backing(team, ledger)
            unsound += tree.is_frozen(team) or (backing is not None and backing.status == "False")
        yield gpus
        yield owed
        yield GaugeMetricFamily(
            "moorage_teams_unsound",
            "Teams with a mistake in their line, or a quota that is not backed.",
            unsound,
        )
