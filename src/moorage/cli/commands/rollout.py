"""`moorage rollout`."""

import asyncio
import re
import secrets
import sys
from collections.abc import Callable, Mapping
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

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
    confirm_at_a_terminal,
    object_name,
    with_cluster,
)
from moorage.cli.output import print_data, print_result, print_table, say, tell
from moorage.cli.rollout_specs import (
    MAY_REBOOT,
    Name,
    create,
    delete,
    find_rollout,
    maintenance_state,
    print_preview,
    set_versions,
    undo,
)
from moorage.errors import InputError, MoorageError, quoted, some

if TYPE_CHECKING:
    from moorage.api.k8s.nodes import Node
    from moorage.kube.client import Client
    from moorage.maintenance.commands.preview import Preview
    from moorage.maintenance.commands.progress import Progress

group = typer.Typer(help="Roll packages, config and reboots across nodes.", no_args_is_help=True)

Nodes = Annotated[
    list[str] | None, typer.Option("--node", help="A name, or a regex for whole names. Default: all.")
]


class RerunStage(StrEnum):
    APPLY = "apply"
    CONFIG = "config"
    INTERRUPT = "interrupt"
    POST_INTERRUPT = "post-interrupt"


def _chosen(names: list[str], patterns: list[str] | None) -> list[str]:
    chosen = set() if patterns else set(names)
    for pattern in patterns or ():
        try:
            found = [pattern] if pattern in names else list(filter(re.compile(pattern).fullmatch, names))
        except re.error as error:
            raise InputError(f"{quoted(pattern)} is neither a node nor a regex: {error}") from error
        if not found:
            raise MoorageError(f"{quoted(pattern)} matches none of the {len(names)} nodes concerned")
        chosen.update(found)
    return sorted(chosen)


@group.command("list")
def list_rollouts(
    output: Output = Format.TABLE, kubeconfig: Kubeconfig = None, context: Context = None
) -> None:
    """List the rollouts, and how far each has got."""
    status(None, output=output, kubeconfig=kubeconfig, context=context)


@group.command()
def get(
    name: Name, output: Output = Format.TABLE, kubeconfig: Kubeconfig = None, context: Context = None
) -> None:
    """Show a rollout, with each of its nodes."""
    status(name, output=output, kubeconfig=kubeconfig, context=context)


group.command()(create)
group.command("set")(set_versions)
group.command()(undo)
group.command()(delete)


@group.command()
def plan(
    name: Annotated[str | None, object_name("noderollout", "[ROLLOUT]", also=["rollout"])] = None,
    file: Annotated[
        Path | None, typer.Option("--filename", "-f", help="A NodeRollout not yet applied.")
    ] = None,
    output: Output = Format.TABLE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Show the batches, the pods that would be evicted and the commitments touched. It changes nothing."""
    from moorage.documents import read_documents
    from moorage.maintenance.commands.preview import preview, written_rollout
    from moorage.runtime.settings import Settings

    if (name is None) == (file is None):
        raise InputError("give a rollout's name, or -f FILE")
    documents, settings = list(read_documents(file)) if file else [], Settings(config, overrides or ())

    async def look(client: "Client") -> "Preview":
        state = await maintenance_state(client, settings)
        return preview(state, await find_rollout(client, name) if name else written_rollout(state, documents))

    print_result(output, with_cluster(kubeconfig, context, look), print_preview)


@group.command()
def status(
    name: Annotated[
        str | None,
        object_name("noderollout", "[ROLLOUT]", also=["rollout"], about="With a name, each node is shown."),
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Follow it; exit 0 once complete, 1 if it errs.")
    ] = False,
    output: Output = Format.TABLE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Show how far rollouts have got, or with --watch wait for them."""
    from moorage.maintenance.commands.progress import follow, progress

    async def look(client: "Client") -> "list[Progress]":
        if name:
            await find_rollout(client, name)
        return await (follow(client, name, tell) if watch else progress(client, name))

    found = with_cluster(kubeconfig, context, look)
    if output.is_data:
        print_data(output, found[0] if name and found else found)
    else:
        summaries = ((p.name, p.status, p.complete_nodes, p.packages, p.message) for p in found)
        print_table(("ROLLOUT", "STATUS", "COMPLETE", "PACKAGES", "MESSAGE"), summaries)
        if name and found and found[0].nodes:
            say()
            nodes = (
                (n.name, n.status, n.batch or "-", ", ".join(n.stages) or "-", n.problem)
                for n in found[0].nodes
            )
            print_table(("NODE", "STATUS", "BATCH", "STAGES", "PROBLEM"), nodes)
    if watch and any(p.status == "erroring" for p in found):
        raise typer.Exit(1)


def _switch(verb: str, annotation: str, about: str, *, on: bool) -> None:
    def switch(
        name: Name,
        dry_run: DryRun = False,
        yes: Yes = False,
        kubeconfig: Kubeconfig = None,
        context: Context = None,
    ) -> None:
        from moorage.api.v1alpha1.rollouts import ROLLOUTS

        async def act(client: "Client") -> None:
            rollout, notes = (
                await find_rollout(client, name),
                {f"moorage.dev/{annotation}": "true" if on else None},
            )
            if not (dry_run or on):
                confirm_at_a_terminal(MAY_REBOOT, yes=yes)
            if not dry_run:
                await client.patch(ROLLOUTS, rollout, {"metadata": {"annotations": notes}})

        with_cluster(kubeconfig, context, act)
        say(f"Rollout {name} {'would be' if dry_run else 'is'} {verb}d.")

    group.command(verb, help=about)(switch)


_switch("pause", "pause", "Start nothing more. Running stages end, and later rollouts still wait.", on=True)
_switch("resume", "pause", "Undo pause.", on=False)
_switch(
    "disable", "disable", "Start nothing more, release its nodes, and hold no later rollout back.", on=True
)
_switch("enable", "disable", "Undo disable.", on=False)


def _ignoring(verb: str, about: str, *, on: bool) -> None:
    def mark(
        patterns: Annotated[
            list[str], typer.Argument(metavar="NODE...", help="Names, or regexes for whole names.")
        ],
        dry_run: DryRun = False,
        yes: Yes = False,
        kubeconfig: Kubeconfig = None,
        context: Context = None,
    ) -> None:
        from moorage.api.k8s.nodes import NODES
        from moorage.api.v1alpha1.rollouts import IGNORE
        from moorage.maintenance.decisions.node_status import IGNORE_LABELS

        async def act(client: "Client") -> None:
            nodes = {node.key: node for node in await client.list(NODES)}
            labels: Mapping[str, str | None] = {IGNORE: "true"} if on else dict.fromkeys(IGNORE_LABELS)
            chosen = _chosen(list(nodes), patterns)
            if not (dry_run or on):
                confirm_at_a_terminal(f"Rollouts may then drain and reboot {some(chosen)}. Go on?", yes=yes)
            for name in chosen:
                if not dry_run:
                    await client.patch(NODES, nodes[name], {"metadata": {"labels": labels}})
                say(f"Node {name} {'would be' if dry_run else 'is'} {verb}d.")

        with_cluster(kubeconfig, context, act)

    group.command(verb, help=about)(mark)


_ignoring("ignore", "Keep every rollout off these nodes.", on=True)
_ignoring("unignore", "Undo ignore.", on=False)


async def _edit_nodes(
    client: "Client",
    name: str,
    patterns: list[str] | None,
    edit: "Callable[[Node], Mapping[str, str | None]]",
    *,
    dry_run: bool,
    yes: bool,
) -> None:
    from moorage.api.k8s.nodes import NODES
    from moorage.maintenance.commands.edits import apply_edit, has_record

    nodes = {node.key: node for node in await client.list(NODES) if has_record(node, name)}
    affected = [nodes[key] for key in _chosen(list(nodes), patterns) if edit(nodes[key])]
    listed = ", ".join(node.key for node in affected) or "no node"
    say(f"Stages of {name} {'would' if dry_run else 'will'} run again on: {listed}")
    if affected and not dry_run:
        confirm("They may be drained and rebooted. Go on?", yes=yes)
        for node in affected:
            await apply_edit(client, node, edit)


@group.command()
def reset(
    name: Name,
    node: Nodes = None,
    batches_only: Annotated[
        bool, typer.Option("--batches-only", help="Only clear a stop, and start at batch 1.")
    ] = False,
    skip_batch_reset: Annotated[
        bool, typer.Option("--skip-batch-reset", help="Keep batches and node order.")
    ] = False,
    dry_run: DryRun = False,
    yes: Yes = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Forget what has run, so that all runs again from batch 1. With --node, batches are kept."""
    from moorage.api.v1alpha1.rollouts import RESET_BATCHES, ROLLOUTS
    from moorage.maintenance.commands import edits

    if batches_only and (node or skip_batch_reset):
        raise InputError("--batches-only cannot be combined with --node or --skip-batch-reset")

    async def act(client: "Client") -> None:
        rollout = await find_rollout(client, name)
        if not batches_only:
            await _edit_nodes(client, name, node, lambda n: edits.reset(n, name), dry_run=dry_run, yes=yes)
        elif not dry_run:
            confirm(f"Rollout {name} will go on to more nodes. Go on?", yes=yes)
        if not (node or skip_batch_reset):
            if not dry_run:
                await client.patch(
                    ROLLOUTS, rollout, {"metadata": {"annotations": {RESET_BATCHES: secrets.token_hex(4)}}}
                )
            say(f"Its batches {'would' if dry_run else 'will'} start afresh.")

    with_cluster(kubeconfig, context, act)


@group.command()
def rerun(
    name: Name,
    package: Annotated[
        str | None, typer.Argument(metavar="[PACKAGE]", help="Default: whatever has failed.")
    ] = None,
    stage: Annotated[RerunStage | None, typer.Option(help="Start there, and not from the beginning.")] = None,
    node: Nodes = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Run a package again, or retry what has failed. Flags on the host stay, so steps may be skipped."""
    from moorage.maintenance.commands import edits
    from moorage.maintenance.decisions.node_state import Stage

    if stage and not package:
        raise InputError("--stage needs a package")

    async def act(client: "Client") -> None:
        packages = (await find_rollout(client, name)).spec.packages
        if package and package not in packages:
            raise InputError(
                f"rollout {name} has no package {quoted(package)}. It has: {', '.join(packages)}."
            )
        if package and stage is RerunStage.INTERRUPT and not packages[package].interrupt:
            raise InputError(f"package {package} has no interrupt")
        start = Stage(stage.value) if stage else None
        await _edit_nodes(
            client, name, node, lambda n: edits.rerun(n, name, package, start), dry_run=dry_run, yes=yes
        )

    with_cluster(kubeconfig, context, act)


@group.command()
def logs(
    name: Name,
    package: Annotated[str | None, typer.Argument(metavar="[PACKAGE]")] = None,
    node: Nodes = None,
    stage: Annotated[str | None, typer.Option(help="Default: the latest on each node.")] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing until each run ends.")
    ] = False,
    tail: Annotated[int | None, typer.Option(min=0, help="Only the last lines of each container.")] = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Print the output of each package's latest run on each node."""
    from moorage.maintenance.commands.logs import NoLogError, latest_pods, pod_lines

    async def show(client: "Client") -> None:
        await find_rollout(client, name)
        pods = await latest_pods(client, name, package, stage)
        if not pods:
            raise MoorageError(
                "no such run is kept. Each node has its own copy under maintenance.logDirRoot."
            )
        chosen = _chosen(sorted({pod.spec.node_name for pod in pods}), node)

        unread = []

        async def print_pod(index: int) -> None:
            try:
                async for line in pod_lines(client, pods[index], follow=follow, tail=tail):
                    say(line)
                    sys.stdout.flush()
            except NoLogError as error:
                unread.append(str(error))

        wanted = [index for index, pod in enumerate(pods) if pod.spec.node_name in chosen]
        for together in [wanted] if follow else [[index] for index in wanted]:
            await asyncio.gather(*map(print_pod, together))
        if unread:
            more = f" ({len(unread) - 1} more could not be read)" if len(unread) > 1 else ""
            raise MoorageError(unread[0] + more)

    with_cluster(kubeconfig, context, show)


def register(app: typer.Typer) -> None:
    app.add_typer(group, name="rollout")
