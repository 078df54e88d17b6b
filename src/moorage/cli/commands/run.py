"""`moorage run`."""

import os
import signal
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli.options import Context, Format, Kubeconfig, Namespace, Output, pairs, with_cluster
from moorage.cli.output import print_json, print_result, print_yaml, say, tell
from moorage.errors import InputError, MoorageError, quoted

if TYPE_CHECKING:
    import asyncio

    from moorage.api.crd import Manifest
    from moorage.api.k8s.jobs import Job
    from moorage.kube.client import Client
    from moorage.launch.manifests import Launch

_MOST_NODES = 8192


def run(
    image: Annotated[str, typer.Argument(metavar="IMAGE")],
    command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="COMMAND",
            help="After --. Default: the image's own, or with -i a shell.",
            show_default=False,
        ),
    ] = None,
    gpus: Annotated[
        int, typer.Option("--gpus", "--gpus-per-node", min=0, max=64, help="Cards on each node.")
    ] = 1,
    gpu_memory: Annotated[
        str, typer.Option(metavar="SIZE", help="Take this much of each card, as 16Gi. Default: whole cards.")
    ] = "",
    model: Annotated[str, typer.Option(help="Whole words of the cards' name, such as H100.")] = "",
    nodes: Annotated[
        int, typer.Option("--nodes", "-N", min=1, max=_MOST_NODES, help="Run on this many, as a gang.")
    ] = 1,
    time: Annotated[
        str,
        typer.Option(metavar="DURATION", help="The longest it may run, as 2h or 2:00:00. Waiting is free."),
    ] = "",
    cpu: Annotated[str, typer.Option(metavar="CORES", help="On each node, as 4 or 500m.")] = "",
    memory: Annotated[str, typer.Option(metavar="SIZE", help="On each node, as 64Gi.")] = "",
    name: Annotated[str, typer.Option(help="The Job's. Default: the image's, with a random end.")] = "",
    env: Annotated[
        list[str] | None,
        typer.Option("--env", "-e", metavar="NAME[=VALUE]", help="With no value, yours. May be repeated."),
    ] = None,
    volume: Annotated[
        list[str] | None,
        typer.Option(
            "--volume", "-v", metavar="CLAIM:PATH", help="A PersistentVolumeClaim. May be repeated."
        ),
    ] = None,
    workdir: Annotated[str, typer.Option(metavar="PATH", help="Where the command starts.")] = "",
    priority_class: Annotated[str, typer.Option(metavar="NAME", help="The pods' PriorityClass.")] = "",
    label: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="On the Job and its pods. May be repeated.")
    ] = None,
    annotation: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="On its pods. May be repeated.")
    ] = None,
    stdin: Annotated[bool, typer.Option("--stdin", "-i", help="Pass your input to the command.")] = False,
    tty: Annotated[bool, typer.Option("--tty", "-t", help="With -i: give it a terminal.")] = False,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Print the Job's name, and return.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the manifest. It contacts no cluster.")
    ] = False,
    output: Output = Format.TABLE,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Run a command on GPUs as a Job, follow its logs, and return its exit code.

    Ctrl-C deletes the Job. A closed terminal leaves it running, unless it has -i.
    """
    import secrets

    from moorage.launch import amounts
    from moorage.launch.manifests import Launch, claims_by_path, manifests, name_for

    if command and sys.argv[-len(command) - 1 :] != ["--", *command]:
        # Otherwise the --model in `python train.py --model gpt2` would be taken for ours.
        raise InputError("put -- before the command: moorage run IMAGE -- COMMAND")
    if detach and stdin:
        raise InputError("give -i or --detach, not both")
    if output.is_data and not (detach or dry_run):
        raise InputError(f"stdout is for the command's output, so -o {output} needs --dry-run or --detach")
    if tty and stdin and not (dry_run or sys.stdin.isatty()):
        tell("warning: your input is not a terminal, so the command gets none")
        tty = False
    launch = Launch(
        name=name or name_for(image, secrets.token_hex(3)),
        image=image,
        command=command or (),
        nodes=nodes,
        gpus=gpus,
        gpu_memory_mib=amounts.memory_mib(gpu_memory, "--gpu-memory") if gpu_memory else 0,
        model=model,
        millicores=amounts.millicores(cpu) if cpu else 0,
        memory_mib=amounts.memory_mib(memory, "--memory") if memory else 0,
        time_limit_seconds=amounts.time_limit_seconds(time) if time else 0,
        priority_class=priority_class,
        workdir=workdir,
        env=dict(map(_variable, env or ())),
        labels=pairs(label, "--label"),
        annotations=pairs(annotation, "--annotation"),
        claims_by_path=claims_by_path(volume or ()),
        stdin=stdin,
        tty=tty,
    )
    if dry_run:
        _print_manifests(manifests(launch, namespace), output)
    elif detach:
        job = with_cluster(kubeconfig, context, lambda client: _create(client, launch, namespace))
        created = {"name": job.metadata.name, "namespace": job.metadata.namespace}
        print_result(output, created, lambda _: say(f"job/{job.metadata.name}"))
    else:
        raise typer.Exit(with_cluster(kubeconfig, context, lambda client: _run(client, launch, namespace)))


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not (equals or name in os.environ):
        raise InputError(f"--env: {quoted(text)} is neither NAME=VALUE nor set in your environment")
    return name, value if equals else os.environ[name]


def _print_manifests(manifests: "list[Manifest]", output: Format) -> None:
    if output is not Format.JSON:
        print_yaml(manifests)
    elif len(manifests) == 1:
        print_json(manifests[0])
    else:
        print_json({"apiVersion": "v1", "kind": "List", "items": manifests})


async def _create(client: "Client", launch: "Launch", namespace: str | None) -> "Job":
    from moorage.launch.follow import create
    from moorage.launch.manifests import manifests

    return await create(client, manifests(launch, namespace or client.namespace))


async def _run(client: "Client", launch: "Launch", namespace: str | None) -> int:
    """The exit code."""
    import asyncio

    from moorage.launch.follow import Follower

    # A signal that comes while the Job is being made must not leave it behind.
    signalled = _first_signal([signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if launch.stdin else [])])
    job = await _create(client, launch, namespace)
    tell(f"Job {job.key} is created. Ctrl-C deletes it.")
    following = asyncio.create_task(Follower(client, launch, job, _write, tell).run())
    signalled.add_done_callback(lambda _: following.cancel())
    try:
        outcome = await following
    except asyncio.CancelledError:
        await _delete(client, job)
        return 128 + signalled.result()
    except Exception:
        if launch.stdin:
            # It would hold its cards, and wait for input that cannot come.
            await _delete(client, job)
        else:
            tell(f"Job {job.key} goes on. See: kubectl logs -f -n {job.metadata.namespace} job/{launch.name}")
        raise
    if outcome.exit_code:
        tell(f"Job {job.key} failed: {outcome.why}.")
    return outcome.exit_code


def _first_signal(numbers: list[signal.Signals]) -> "asyncio.Future[int]":
    """After it, Ctrl-C ends the process as usual."""
    import asyncio

    loop = asyncio.get_running_loop()
    first: asyncio.Future[int] = loop.create_future()

    def on_signal(number: int) -> None:
        if not first.done():
            first.set_result(number)
        loop.remove_signal_handler(signal.SIGINT)

    for number in numbers:
        loop.add_signal_handler(number, on_signal, number)
    return first


async def _delete(client: "Client", job: "Job") -> None:
    from moorage.api.k8s.jobs import JOBS

    try:
        await client.delete(JOBS, job)
    except MoorageError as error:
        raise MoorageError(f"job {job.key} may still run. Delete it with kubectl: {error}") from error
    tell(f"Job {job.key} is deleted.")


def _write(data: bytes) -> None:
    """The user's own program wrote it, so it goes out as it came, colours included."""
    try:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        # The reader has gone, as `head` does. The exit code is still worth waiting for.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def register(app: typer.Typer) -> None:
    app.command()(run)
