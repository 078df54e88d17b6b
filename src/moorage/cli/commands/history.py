"""`moorage history`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup

from moorage.cli.history_access import DatabaseUrl, warn_if_stale, with_history
from moorage.cli.options import AllNamespaces, Context, Format, Kubeconfig, Namespace, with_cluster
from moorage.cli.output import print_data, tell
from moorage.errors import InputError, MoorageError, quoted

if TYPE_CHECKING:
    from moorage.history.commands.sources import Source
    from moorage.history.decisions.questions import Workloads
    from moorage.history.decisions.records import PodRecord, State
    from moorage.kube.client import Client


class RecordFormat(StrEnum):
    TABLE = "table"
    WIDE = "wide"
    JSON = "json"
    YAML = "yaml"
    CSV = "csv"


Output = Annotated[RecordFormat, typer.Option("--output", "-o", help="How to print the result.")]
Since = Annotated[
    str | None,
    typer.Option(metavar="TIME", help='Leave out what ended before: 2027-01-07, "2027-01-07 09:00" or 3d.'),
]
Until = Annotated[
    str | None, typer.Option(metavar="TIME", help="Leave out what was submitted after. A day counts whole.")
]
Zone = Annotated[str | None, typer.Option("--tz", help="For times. Default: this machine's.")]


def list_(
    namespace: Namespace = None,
    all_namespaces: AllNamespaces = False,
    user: Annotated[str, typer.Option(help="Only this user's. '(unknown)' is those with none.")] = "",
    team: Annotated[str, typer.Option(help="Only this team's.")] = "",
    model: Annotated[str, typer.Option(help="Only on this model, by words of its name: H100.")] = "",
    state: Annotated[
        str,
        typer.Option(
            help="A comma list of Pending, Running, Completed, Failed, TimedOut, Evicted, Cancelled, Unknown."
        ),
    ] = "",
    since: Since = None,
    until: Until = None,
    limit: Annotated[
        int | None, typer.Option(min=0, help="The most to show; 0 is all. Default: 100 in a table, else all.")
    ] = None,
    tz: Zone = None,
    output: Output = RecordFormat.TABLE,
    database: DatabaseUrl = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """List workloads, newest first: who ran what, on which cards, and how it ended."""
    from moorage.cli.history_output import print_workloads, write_csv
    from moorage.cli.times import zone_named
    from moorage.history.commands.sources import newest_workloads
    from moorage.history.decisions.questions import Workload, WorkloadQuestion

    zone = zone_named(tz)
    first, last = _period(since, until, tz)
    question = WorkloadQuestion(
        user=user, team=team, model=model, states=_states(state), since=first, until=last
    )
    if limit is None and output in (RecordFormat.TABLE, RecordFormat.WIDE):
        limit = 100

    async def read(source: "Source", client: "Client | None") -> "Workloads":
        question.namespace = _scope(client, namespace, all_namespaces=all_namespaces)
        return await newest_workloads(source, question, limit or None)

    found = with_history(database, kubeconfig, context, read)
    if output is RecordFormat.CSV:
        write_csv(Workload, found.items)
    elif Format(output).is_data:
        print_data(Format(output), found.items)
    elif found.items:
        print_workloads(found.items, Format(output), zone, all_namespaces=not question.namespace)
    else:
        tell(f"No such workload is recorded{_in(question.namespace)}.")
    if found.more:
        tell(f"These are the newest {limit}. --limit 0 shows all.")
    warn_if_stale(found.through)


def get(
    name: Annotated[str, typer.Argument(metavar="NAME", help="NAME, KIND/NAME, or the ID in -o wide.")],
    namespace: Namespace = None,
    all_namespaces: AllNamespaces = False,
    tz: Zone = None,
    output: Output = RecordFormat.TABLE,
    database: DatabaseUrl = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Show the newest workload of a name, with each of its pods. CSV has only the pods."""
    import msgspec

    from moorage.cli.history_output import Attempt, attempt_of, print_workload, write_csv
    from moorage.cli.times import zone_named
    from moorage.history.commands.sources import newest_workloads, pod_pages
    from moorage.history.decisions.questions import PodQuestion, WorkloadQuestion

    zone = zone_named(tz)
    kind, _, bare_name = name.rpartition("/")
    if not bare_name:
        raise InputError(f"{quoted(name)} names no workload")

    async def read(source: "Source", client: "Client | None") -> "tuple[Workloads, list[PodRecord]]":
        scope = _scope(client, namespace, all_namespaces=all_namespaces)
        found = await newest_workloads(source, WorkloadQuestion(namespace=scope, name=name), 1)
        if kind and not found.items:
            question = WorkloadQuestion(
                namespace=scope, name=bare_name, kind=kind.partition(".")[0].removesuffix("s")
            )
            found = await newest_workloads(source, question, 1)
        if not found.items:
            raise MoorageError(f"no workload {quoted(name)} is recorded{_in(scope)}")
        pages = pod_pages(source, PodQuestion(namespace=scope, workload=found.items[0].id))
        return found, [pod async for page in pages for pod in page.items]

    found, pods = with_history(database, kubeconfig, context, read)
    attempts = [attempt_of(pod) for pod in pods]
    if output is RecordFormat.CSV:
        write_csv(Attempt, attempts)
    elif Format(output).is_data:
        print_data(Format(output), msgspec.to_builtins(found.items[0]) | {"attempts": attempts})
    else:
        print_workload(found.items[0], attempts, zone)
    if found.more:
        tell("Older workloads have that name too. `moorage history -o wide` shows their IDs.")
    warn_if_stale(found.through)


def export(
    folder: Annotated[Path, typer.Argument(help="Where nodes.csv, teams.csv and pods.csv go.")],
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="Only its pods. Default: all that you may see.")
    ] = None,
    since: Since = None,
    until: Until = None,
    tz: Zone = None,
    database: DatabaseUrl = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Write the fleet, the teams and the jobs' pods for `moorage simulate --history`."""
    from moorage.api.v1alpha1.teams import TEAMS
    from moorage.controller.components import snapshot
    from moorage.history.commands import export as exporting
    from moorage.history.commands.sources import controller_source, database_source
    from moorage.history.decisions.questions import PodQuestion
    from moorage.kube.queries import may_read_the_fleet
    from moorage.runtime.settings import Settings

    first, last = _period(since, until, tz)
    exporting.check_folder(folder)

    async def write(client: "Client") -> None:
        source = database_source(database) if database else controller_source(client)
        question = PodQuestion(namespace=namespace or "", since=first, until=last)
        if not await may_read_the_fleet(client):
            question.namespace = namespace or client.namespace
            count = await exporting.export(source, question, [], {}, folder)
            tell(f"Wrote {count} pods to {folder}. The fleet and the teams take an administrator's rights.")
            return
        runtime, _ = await snapshot(client, Settings())
        ledger = runtime.ledger
        hosts = sorted(
            (one.host for one in ledger.host_states() if one.host.name in runtime.nodes.items),
            key=lambda host: host.name,
        )
        teams = {name: ledger.teams.allowance(name) for name in runtime.informer(TEAMS).items}
        count = await exporting.export(source, question, hosts, teams, folder)
        tell(f"Wrote {len(hosts)} nodes, {len(teams)} teams and {count} pods to {folder}.")
        if ledger.has_slots:
            tell("warning: the simulator knows no commitments, so booked cards are free for all in a replay.")

    with_cluster(kubeconfig, context, write)


def _scope(client: "Client | None", namespace: str | None, *, all_namespaces: bool) -> str:
    """With --database there is no context, and so no default namespace."""
    if all_namespaces:
        return ""
    return namespace or (client.namespace if client else "")


def _in(namespace: str) -> str:
    return f" in the namespace {namespace}" if namespace else ""


def _states(text: str) -> "tuple[State, ...]":
    from moorage.history.decisions.records import State

    known = {state.lower(): state for state in State}
    words = [word.strip() for word in text.split(",") if word.strip()]
    for word in words:
        if word.lower() not in known:
            raise InputError(f"--state {quoted(word)} is not known. Use one of: {', '.join(State)}.")
    return tuple(known[word.lower()] for word in words)


def _period(since: str | None, until: str | None, tz: str | None) -> tuple[float | None, float | None]:
    from moorage import clock
    from moorage.cli.times import parse_past_time, zone_named

    now = clock.utc_now()

    def instant(option: str, text: str) -> float:
        return parse_past_time(text, option, now, zone_named(tz), is_end=option == "--until").timestamp()

    first = None if since is None else instant("--since", since)
    last = None if until is None else instant("--until", until)
    if first is not None and last is not None and last <= first:
        raise InputError(f"--until {quoted(until or '')} is before --since {quoted(since or '')}")
    return first, last


class _ListsByDefault(TyperGroup):
    """`moorage history -A` is `moorage history list -A`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        is_bare = not args or (args[0].startswith("-") and args[0] not in ctx.help_option_names)
        return super().parse_args(ctx, ["list", *args] if is_bare and not ctx.resilient_parsing else args)


def register(app: typer.Typer) -> None:
    group = typer.Typer(cls=_ListsByDefault, help="Show what has run, as sacct does. With no verb, it lists.")
    group.command("list")(list_)
    group.command()(get)
    group.command()(export)
    app.add_typer(group, name="history")
