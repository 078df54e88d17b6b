"""`moorage defrag`."""

import asyncio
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
from moorage.cli.output import complain, print_json, print_table, say, tell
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
    """Free whole cards or nodes with the fewest evictions, each of a pod that fits elsewhere."""
    from moorage.api.v1alpha1.defrag import Goal
    from moorage.controller.components import snapshot
    from moorage.controller.defrag import Defragger, Wanted, list_jobs
    from moorage.runtime.settings import Settings

    if cards and nodes:
        raise InputError("give --cards or --nodes, not both")
    settings, goal, count = (
        Settings(config, overrides or ()),
        Goal.NODES if nodes else Goal.CARDS,
        cards or nodes,
    )

    async def run(client: "Client") -> bool:
        runtime, _ = await snapshot(client, settings)
        defragger = Defragger(runtime, Wanted(goal, model, force), await list_jobs(client))
        proposal = defragger.propose(count or _ALL, max_evictions)
        if output is Format.TABLE:
            _print_plan(proposal, goal)
        freed = 0
        if proposal.targets and not dry_run:
            evictions = sum(len(target.moves) for target in proposal.targets)
            await asyncio.to_thread(confirm, f"Evict {evictions} pod{'s' * (evictions > 1)}?", yes=yes)
            freed = await _carry_out(defragger, proposal.targets, timeout)
            (say if output is Format.TABLE else tell)(f"Idle {goal} gained: {freed}.")
        if output is Format.JSON:
            plan = {"targets": msgspec.to_builtins(proposal.targets), "obstacles": proposal.obstacles}
            print_json({"goal": goal, **plan, "freed": freed})
        if count and len(proposal.targets) < count:
            complain(f"only {len(proposal.targets)} of the {count} {goal} asked for can be freed")
        return len(proposal.targets) >= (count or 0) and (dry_run or freed >= len(proposal.targets))

    if not with_cluster(kubeconfig, context, run):
        raise typer.Exit(1)


async def _carry_out(defragger: "Defragger", targets: "list[DefragTarget]", seconds: int) -> int:
    """Returns how many more are idle than before, as counted and not as planned."""
    async with defragger.watching():
        before = defragger.idle()
        for target in targets:
            tell(f"Clearing {_named(target)}")
            try:
                await defragger.free(target, seconds)
            except MoorageError as error:
                complain(f"{_named(target)}: {error}")
                return min(defragger.idle() - before, targets.index(target))
        return defragger.idle() - before


def _named(target: "DefragTarget") -> str:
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
    say(f"{goal.capitalize()} to free: {len(proposal.targets)}. Evictions: {len(moves)}.")
    for why, count in proposal.obstacles.most_common():
        say(f"{count} cannot be freed: {why}.")


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel="Run the fleet")(defrag)
