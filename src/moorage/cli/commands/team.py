"""`moorage team`."""

from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from moorage.api.v1alpha1.teams import TEAMS, Team
from moorage.cli.options import (
    Context,
    DryRun,
    Format,
    Kubeconfig,
    Output,
    Yes,
    confirm_at_a_terminal,
    object_name,
    with_cluster,
)
from moorage.cli.output import print_data, print_result, print_table, say
from moorage.cli.team_output import print_teams
from moorage.errors import InputError, MoorageError, quoted, some

if TYPE_CHECKING:
    from moorage.kube.client import Client
    from moorage.teams.commands.overview import Overview

commands = typer.Typer(
    help="Teams: their namespaces, quotas, weights, limits and budgets.", no_args_is_help=True
)

Name = Annotated[str, object_name("team")]
Namespaces = Annotated[
    list[str] | None, typer.Option("--namespace", "-n", help="One of its namespaces; may be repeated.")
]
Weight = Annotated[str | None, typer.Option(metavar="N", help="Its share among the teams that wait.")]
Limits = Annotated[
    list[str] | None,
    typer.Option(
        "--limit", metavar="[MODEL=]GPUS", help="As 64 or H100=16; none removes it. May be repeated."
    ),
]
Quotas = Annotated[
    list[str] | None,
    typer.Option("--quota", metavar="[MODEL=]GPUS", help="What it is owed on demand, written as --limit is."),
]
Budget = Annotated[
    str | None, typer.Option(metavar="HOURS/PERIOD", help="GPU-hours, as 5000/month; none removes it.")
]
Parent = Annotated[str | None, typer.Option(metavar="TEAM", help="The team above it; none removes it.")]
MinRuntime = Annotated[
    str | None,
    typer.Option(
        metavar="DURATION", help="How long its borrowers run before they can be reclaimed, or none."
    ),
]
SelfBooking = Annotated[
    str | None,
    typer.Option(metavar="DURATION", help="Let it book out of its own quota, this far ahead; or none."),
]
PreemptWithinTeam = Annotated[
    bool | None,
    typer.Option(
        "--preempt-within-team/--no-preempt-within-team",
        help="Whether its urgent work displaces its own lower work. Default: only with a quota.",
    ),
]


@commands.command("list")
def list_teams(output: Output = Format.TABLE, kubeconfig: Kubeconfig = None, context: Context = None) -> None:
    """Show the tree of teams, what each holds, and what it is owed and allowed."""
    teams = with_cluster(kubeconfig, context, _overviews)
    print_result(output, teams, print_teams)


@commands.command()
def get(
    name: Name, output: Output = Format.TABLE, kubeconfig: Kubeconfig = None, context: Context = None
) -> None:
    """Show one team, by model too."""
    teams = with_cluster(kubeconfig, context, _overviews)
    team = next((team for team in teams if team.name == name), None)
    if team is None:
        raise _missing(name)
    if output.is_data:
        print_data(output, team)
        return
    print_teams([msgspec.structs.replace(team, level=0)])
    if team.gpus_by_model:
        say()
        print_table(
            ("MODEL", "GPUS"), ((model or "?", f"{gpus:g}") for model, gpus in team.gpus_by_model.items())
        )


@commands.command()
def create(
    name: Name,
    namespaces: Namespaces = None,
    no_namespaces: Annotated[
        bool, typer.Option("--no-namespaces", help="For a parent of other teams.")
    ] = False,
    parent: Parent = None,
    quotas: Quotas = None,
    weight: Weight = None,
    limits: Limits = None,
    budget: Budget = None,
    min_runtime: MinRuntime = None,
    preempt_within_team: PreemptWithinTeam = None,
    self_booking: SelfBooking = None,
    dry_run: DryRun = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Make a team. With no --namespace it has the namespace of its own name."""
    from moorage.teams.commands import edits

    if namespaces and no_namespaces:
        raise InputError("give --namespace or --no-namespaces, not both")
    spec = edits.TeamFlags(
        weight, limits, budget, parent, quotas, min_runtime, preempt_within_team, self_booking
    ).as_patch()
    spec["namespaces"] = [] if no_namespaces else edits.listed(namespaces or [name])

    async def write(client: "Client") -> None:
        teams = await client.list(TEAMS)
        if any(team.key == name for team in teams):
            raise MoorageError(f"team {name} exists already. Change it with: moorage team set {name}")
        edits.refuse_clashes(name, spec, teams)
        body = {"apiVersion": TEAMS.api_version, "kind": TEAMS.name, "metadata": {"name": name}, "spec": spec}
        await client.call("POST", TEAMS.path(), body, params=_trial(dry_run))

    with_cluster(kubeconfig, context, write)
    say(f"Team {name} {'would be' if dry_run else 'is'} created.")


@commands.command("set")
def set_team(
    name: Name,
    namespaces: Annotated[
        list[str] | None, typer.Option("--namespace", "-n", help="Replaces its namespaces; may be repeated.")
    ] = None,
    add_namespace: Annotated[
        list[str] | None, typer.Option(help="One more namespace; may be repeated.")
    ] = None,
    remove_namespace: Annotated[list[str] | None, typer.Option(help="One fewer; may be repeated.")] = None,
    parent: Parent = None,
    quotas: Quotas = None,
    weight: Weight = None,
    limits: Limits = None,
    budget: Budget = None,
    min_runtime: MinRuntime = None,
    preempt_within_team: PreemptWithinTeam = None,
    self_booking: SelfBooking = None,
    dry_run: DryRun = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Change what is given, keep the rest, and show the difference. Pods above a quota may be reclaimed."""
    from moorage.kube.client import MERGE
    from moorage.teams.commands import edits

    spec = edits.TeamFlags(
        weight, limits, budget, parent, quotas, min_runtime, preempt_within_team, self_booking
    ).as_patch()
    lists = [edits.listed(texts) for texts in (namespaces, add_namespace, remove_namespace)]
    if not (spec or any(lists)):
        raise InputError("give at least one thing to change. See: moorage team set --help")

    async def write(client: "Client") -> list[str]:
        before, teams = await _one_and_all(client, name)
        if any(lists):
            spec["namespaces"] = edits.edited_namespaces(before, *lists)
        edits.refuse_clashes(name, spec, teams)
        reply = await client.call(
            "PATCH", TEAMS.path("", name), {"spec": spec}, content_type=MERGE, params=_trial(dry_run)
        )
        return list(edits.changes(before.spec, msgspec.json.decode(reply, type=Team).spec))

    changes = with_cluster(kubeconfig, context, write)
    if not changes:
        say(f"Team {name} is as given already.")
        return
    say(f"Team {name} {'would be' if dry_run else 'is'} changed.")
    for change in changes:
        say(f"  {change}")


@commands.command()
def delete(
    name: Name,
    dry_run: DryRun = False,
    yes: Yes = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Delete a team. Its pods run on, and each of its namespaces becomes a team of its own."""
    from moorage.teams.commands.edits import children_of

    async def check(client: "Client") -> Team:
        team, teams = await _one_and_all(client, name)
        if children := children_of(name, teams):
            raise InputError(f"team {name} is the parent of {some(children)}. Change their --parent first.")
        return team

    team = with_cluster(kubeconfig, context, check)
    if not dry_run:
        confirm_at_a_terminal(f"Delete team {name}, with its quota, limit and budget?", yes=yes)
    options = {"preconditions": {"uid": team.metadata.uid}, "dryRun": ["All"] if dry_run else []}
    with_cluster(kubeconfig, context, lambda client: client.call("DELETE", TEAMS.path("", name), options))
    say(f"Team {name} {'would be' if dry_run else 'is'} deleted.")


def _trial(dry_run: bool) -> dict[str, str]:
    return {"dryRun": "All"} if dry_run else {}


def _missing(name: str) -> MoorageError:
    return MoorageError(f"there is no team {quoted(name)}. See: moorage team list")


async def _one_and_all(client: "Client", name: str) -> tuple[Team, list[Team]]:
    teams = await client.list(TEAMS)
    for team in teams:
        if team.key == name:
            return team, teams
    raise _missing(name)


async def _overviews(client: "Client") -> "list[Overview]":
    """A user with rights in one namespace gets that one's team."""
    from moorage.kube.queries import ask, may_read_the_fleet
    from moorage.teams.commands.overview import Overview

    if await may_read_the_fleet(client, TEAMS):
        return await _all_overviews(client)
    return await ask(client, client.namespace, "team", {}, list[Overview])


async def _all_overviews(client: "Client") -> "list[Overview]":
    from moorage.controller.components import snapshot
    from moorage.runtime.settings import Settings
    from moorage.scheduling.reports.forecast import queue_waiting_pods
    from moorage.teams.commands.overview import overviews

    runtime, _ = await snapshot(client, Settings())
    queue_waiting_pods(runtime)
    return overviews(runtime)


def register(app: typer.Typer) -> None:
    app.add_typer(commands, name="team")
