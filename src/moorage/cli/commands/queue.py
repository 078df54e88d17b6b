"""`moorage queue`."""

from datetime import datetime, tzinfo
from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli.options import AllNamespaces, Context, Format, Kubeconfig, Namespace, Output, with_cluster
from moorage.cli.output import print_columns, print_result, say, tell

if TYPE_CHECKING:
    from moorage.kube.client import Client
    from moorage.scheduling.reports.queue_view import QueueRow, QueueView, TeamSummary

_PATIENCE_SECONDS = 10
_HEADERS = ("NAMESPACE", "POSITION", "NAME", "PODS", "EACH ASKS FOR", "WAITED", "START", "REASON", "WHY")


def queue(
    namespace: Namespace = None,
    all_namespaces: AllNamespaces = False,
    limit: Annotated[int, typer.Option(min=1, max=1000, help="The most rows to show.")] = 100,
    tz: Annotated[str | None, typer.Option("--tz", help="For start times. Default: this machine's.")] = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
) -> None:
    """Show what waits in your namespace: its place, why, when it starts, and your team's quota."""
    from moorage.api.meta import SYSTEM_NAMESPACE
    from moorage.cli.times import zone_named
    from moorage.kube.queries import NoAnswerError, ask, pods_instead
    from moorage.scheduling.reports.queue_view import QueueView, from_the_pods_alone

    zone = zone_named(tz)

    async def read(client: "Client") -> QueueView:
        scope = "" if all_namespaces else namespace or client.namespace
        try:
            where = scope or SYSTEM_NAMESPACE
            return await ask(client, where, "queue", {"limit": limit}, QueueView, seconds=_PATIENCE_SECONDS)
        except NoAnswerError as error:
            pods = await pods_instead(client, scope, error)
            tell(f"warning: {error} This is what the pods themselves say.")
            return from_the_pods_alone(pods, limit)

    view = with_cluster(kubeconfig, context, read)
    print_result(output, view, lambda _: _print_queue(view, output, zone, all_namespaces=all_namespaces))


def _print_queue(view: "QueueView", output: Format, zone: tzinfo | None, *, all_namespaces: bool) -> None:
    if view.team:
        say(_team_line(view.team))
    if view.fleet_waiting is not None:
        say(f"The fleet has {view.fleet_gpus} working GPUs, and {view.fleet_waiting} in its queue.")
    if not view.rows:
        say("Nothing waits." if all_namespaces else "Nothing waits in this namespace.")
        return
    say()
    wide = ["REASON"] if all_namespaces else ["REASON", "NAMESPACE"]
    print_columns(output, _HEADERS, (_cells(row, zone) for row in view.rows), wide=wide)
    if view.waiting > len(view.rows):
        tell(f"{view.waiting - len(view.rows)} more wait behind these. --limit shows up to 1000.")


def _team_line(team: "TeamSummary") -> str:
    facts = [f"holds {team.held:g} GPUs"]
    if team.quota is not None:
        facts += [f"borrows {team.borrowed:g}", f"quota {team.quota}", f"share {team.share:g}"]
    if team.limit is not None:
        facts.append(f"limit {team.limit:g}")
    return f"Team {team.name}: {', '.join(facts)}."


def _cells(row: "QueueRow", zone: tzinfo | None) -> tuple[object, ...]:
    from moorage.cli.times import show_time

    start = "-"
    if row.start:
        start = f"{'by' if row.room_is_kept else 'maybe'} {show_time(row.start, zone)}"
    place = (row.namespace, row.position or "-", row.name)
    return (*place, row.pods, row.asked or "-", _waited(row.since), start, row.reason, row.why)


def _waited(since: datetime | None) -> str:
    from moorage import clock

    seconds = int(max(clock.now() - since.timestamp(), 0)) if since else 0
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size}{unit}"
    return f"{seconds}s"


def register(app: typer.Typer) -> None:
    app.command()(queue)
