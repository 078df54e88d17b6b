"""`moorage defrag`."""

import asyncio
import itertools
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from moorage.cli.options import (
    Config,
    Context,
    DryRun,
    Format,
    Kubeconfig,
    Output,
    Overrides,
    Yes,
    confirm,
    with_cluster,
)
from moorage.cli.output import complain, print_data, print_table, say, tell
from moorage.errors import InputError, MoorageError

if TYPE_CHECKING:
    from moorage.controller.defrag import Defragger
    from moorage.kube.client import Client
    from moorage.placement.preemption.defrag import DefragTarget, Proposal

_ALL = 10**6


def defrag(
    cards: Annotated[
        int | None, typer.Option(min=1, help="Free this many cards. Default: all that can be.")
    ] = None,
    nodes: Annotated[int | None, typer.Option(min=1, help="Free every card of this many nodes.")] = None,
    level: Annotated[
        str,
        typer.Option(
            metavar="LABEL", help="Free every node that has one value of this label, such as a rack."
        ),
    ] = "",
    model: Annotated[str, typer.Option(help="Only cards whose model has these whole words.")] = "",
    max_evictions: Annotated[int, typer.Option(min=1, max=1000, help="The most pods to evict.")] = 20,
    force: Annotated[
        bool,
        typer.Option("--force", help="Also evict pods that nothing makes again, or whose Job would fail."),
    ] = False,
    timeout: Annotated[int, typer.Option(min=1, max=3600, help="Seconds to wait for each target.")] = 300,
    dry_run: DryRun = False,
    yes: Yes = False,
    output: Output = Format.TABLE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Free whole cards, nodes or a rack with the fewest evictions, each of a pod that fits elsewhere."""
    from moorage.api.v1alpha1.defrag import Goal
    from moorage.controller.components import snapshot
    from moorage.controller.defrag import Defragger, Wanted, list_jobs
    from moorage.runtime.settings import Settings

    if cards and nodes:
        raise InputError("give --cards or --nodes, not both")
    if level and (cards or nodes):
        raise InputError("--level frees one whole domain, so it takes no --cards or --nodes")
    settings = Settings(config, overrides or ())
    goal = Goal.NODES if nodes or level else Goal.CARDS
    unit = "domains" if level else goal.value
    count = 1 if level else cards or nodes

    async def run(client: "Client") -> bool:
        runtime, _ = await snapshot(client, settings)
        defragger = Defragger(runtime, Wanted(goal, model, force, level), await list_jobs(client))
        proposal = defragger.propose(count or _ALL, max_evictions)
        steps = _steps(proposal)
        if not output.is_data:
            _print_plan(proposal, unit)
        freed = 0
        if proposal.targets and not dry_run:
            evictions = sum(len(target.moves) for target in proposal.targets)
            await asyncio.to_thread(confirm, f"Evict {evictions} pod{'s' * (evictions > 1)}?", yes=yes)
            freed = await _carry_out(defragger, steps, timeout)
            (tell if output.is_data else say)(f"Idle {unit} gained: {freed}.")
        if output.is_data:
            plan = {"targets": msgspec.to_builtins(proposal.targets), "obstacles": proposal.obstacles}
            print_data(output, {"goal": goal, **plan, "freed": freed})
        if count and len(steps) < count:
            complain(f"only {len(steps)} of the {count} {unit} asked for can be freed")
        return len(steps) >= (count or 0) and (dry_run or freed >= len(steps))

    if not with_cluster(kubeconfig, context, run):
        raise typer.Exit(1)


def _steps(proposal: "Proposal") -> "list[list[DefragTarget]]":
    """The targets that are freed together."""
    return [list(step) for _, step in itertools.groupby(proposal.targets, key=_named)]


async def _carry_out(defragger: "Defragger", steps: "list[list[DefragTarget]]", seconds: int) -> int:
    """Returns how many more are idle than before, as counted and not as planned."""
    async with defragger.watching():
        before = defragger.idle()
        for done, step in enumerate(steps):
            tell(f"Clearing {_named(step[0])}")
            try:
                await defragger.free(step, seconds)
            except MoorageError as error:
                complain(f"{_named(step[0])}: {error}")
                return min(defragger.idle() - before, done)
        return defragger.idle() - before


def _named(target: "DefragTarget") -> str:
    if target.domain:
        return target.domain
    return f"{target.cards[0]} on {target.node}" if len(target.cards) == 1 else target.node


def _print_plan(proposal: "Proposal", goal: str) -> None:
    moves = [(target, move) for target in proposal.targets for move in target.moves]
    if moves:
        print_table(
            ("TO FREE", "EVICT", "IT FITS ON", "CARDS"),
            (
                (_named(target), move.pod, move.to_node, ",".join(move.to_cards) or "-")
                for target, move in moves
            ),
        )
        say()
    say(f"{goal.capitalize()} to free: {len(_steps(proposal))}. Evictions: {len(moves)}.")
    for why, count in proposal.obstacles.most_common():
        say(f"{count} cannot be freed: {why}.")


def register(app: typer.Typer) -> None:
    app.command()(defrag)
