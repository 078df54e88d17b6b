"""`moorage simulate`."""

import contextlib
import io
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moorage import clock
from moorage.cli.options import Context, Format, Kubeconfig, Output, pairs
from moorage.cli.output import print_result, tell
from moorage.cli.simulate_output import print_comparison, print_summaries, series_of
from moorage.errors import InputError, MoorageError, quoted, some

if TYPE_CHECKING:
    from moorage.ledger.allowances import Allowance
    from moorage.placement.model.requests import NodePolicy
    from moorage.simulator.replay import Network, Run
    from moorage.simulator.summary import Curve
    from moorage.simulator.trace import TracePod
    from moorage.simulator.what_if import Comparison

_MOST_LOAD = 10
_PROGRESS_SECONDS = 5
_BACKFILL = ("on", "hold", "off")


def simulate(
    nodes: Annotated[
        Path | None, typer.Option(metavar="CSV", help="Columns: sn,cpu_milli,memory_mib,gpu,model.")
    ] = None,
    pods: Annotated[
        Path | None,
        typer.Option(
            metavar="CSV", help="Columns: name,cpu_milli,memory_mib,num_gpu,gpu_milli, and gpu_spec."
        ),
    ] = None,
    jobs: Annotated[
        Path | None,
        typer.Option(
            metavar="CSV",
            help="With --timed, in place of --pods. Columns: submission_time,duration,num_gpu, and team.",
        ),
    ] = None,
    history: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER", help="From `history export`, in place of --nodes, --pods and --teams."
        ),
    ] = None,
    add_nodes: Annotated[
        list[str] | None,
        typer.Option(metavar="LIKE=COUNT", help="What if there were more of a node or a model: H100=2."),
    ] = None,
    quota: Annotated[
        list[str] | None, typer.Option(metavar="TEAM=GPUS", help="What if a team had this quota: vision=16.")
    ] = None,
    cpus_per_gpu: Annotated[
        int, typer.Option(min=0, max=10_000, help="With --jobs: the CPUs that a pod asks for with each GPU.")
    ] = 8,
    gib_per_gpu: Annotated[
        int,
        typer.Option(min=0, max=100_000, help="With --jobs: the GiB of memory that it asks for with each."),
    ] = 64,
    policy: Annotated[
        list[str] | None, typer.Option(help="default, fgd, bestfit, binpack or spread; a comma list; or all.")
    ] = None,
    load: Annotated[
        str | None, typer.Option(help="Shuffle, and scale demand to this much of capacity: 1.3 or 130%.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="The first seed of --load. Default: 0.")] = None,
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="How many seeds to average.")] = 1,
    timed: Annotated[bool, typer.Option("--timed", help="Follow the trace's own clock.")] = False,
    teams: Annotated[
        Path | None,
        typer.Option(
            metavar="CSV", help="Columns: team, and any of weight, gpus, quota, parent, min_runtime."
        ),
    ] = None,
    backfill: Annotated[
        list[str] | None, typer.Option(help="With --timed: on, hold or off; a comma list; or all.")
    ] = None,
    save_every: Annotated[
        int | None,
        typer.Option(min=1, help="With --timed: pods save their work every so many seconds. Default: never."),
    ] = None,
    topology: Annotated[
        str,
        typer.Option(
            metavar="COLUMNS", help="The columns of --nodes that are levels, widest first: block,rack."
        ),
    ] = "",
    required_topology: Annotated[
        str, typer.Option(metavar="COLUMN", help="One of those, which every gang must stay in one value of.")
    ] = "",
    topology_wait: Annotated[
        int, typer.Option(min=0, help="Seconds that a gang waits for one domain of the last level.")
    ] = 0,
    until: Annotated[int | None, typer.Option(min=0, help="With --timed: stop at this second.")] = None,
    placements: Annotated[Path | None, typer.Option(metavar="CSV", help="Write pod,node,cards here.")] = None,
    svg: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the allocation curve, or the compared waits.")
    ] = None,
    output: Output = Format.TABLE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Replay a trace through the scheduler's own placement code. It contacts no cluster."""
    from moorage.placement.queue.backfill import BackfillOptions
    from moorage.simulator.jobs import PodSize, read_jobs
    from moorage.simulator.racks import percent_in_fewest
    from moorage.simulator.replay import Replay, packer_for, sample
    from moorage.simulator.summary import summarise
    from moorage.simulator.trace import missing_models, read_nodes, read_pods
    from moorage.simulator.what_if import compare, with_nodes, with_quotas

    if history:
        if pods or jobs:
            raise InputError("--history has its own pods. Leave out --pods and --jobs.")
        timed = True
        pods = history / "pods.csv"
        nodes = nodes or _exported_nodes(history)
        if teams is None and (history / "teams.csv").exists():
            teams = history / "teams.csv"
    if nodes is None:
        raise InputError("give --nodes, or --history")
    is_what_if = bool(add_nodes or quota)
    if is_what_if and not timed:
        raise InputError("--add-nodes and --quota compare waits, so they need --timed or --history")
    policies = _policies(policy or ["default"])
    ratio = None if load is None else _ratio(load)
    source = pods or jobs
    if source is None or (pods and jobs):
        raise InputError("give either --pods or --jobs")
    if timed and ratio:
        raise InputError("--timed follows the trace's own clock, so it cannot be combined with --load")
    if not timed and (jobs or teams or backfill or save_every or until is not None):
        raise InputError("--jobs, --teams, --backfill, --save-every and --until need --timed")
    modes = _chosen("--backfill", backfill or ["on"], _BACKFILL)
    if seeds > 1 and not ratio:
        raise InputError("--seeds needs --load: without it pods arrive in file order, the same every time")
    if placements and len(policies) * len(modes) * seeds > 1:
        raise InputError("--placements describes one run. Give one --policy, and leave --seeds out.")
    is_one_run = len(policies) * len(modes) == 1
    if is_what_if and not is_one_run:
        raise InputError("--add-nodes and --quota compare two runs. Give one --policy and one --backfill.")
    for path in filter(None, (placements, svg)):
        _check_target(path, inputs=(nodes, source, teams or source))
    network = _network(topology, required_topology, topology_wait)
    levels = network.levels

    hosts = read_nodes(nodes, levels)
    size = PodSize(max(len(host.cards) for host in hosts), 1000 * cpus_per_gpu, 1024 * gib_per_gpu)
    trace = read_jobs(source, size) if jobs else read_pods(source, timed=timed)
    missing = missing_models(hosts, trace)
    if missing:
        tell(f"{source}: gpu_spec names {some(list(map(quoted, missing)))}, which no node has")
    numbers = range(seed or 0, (seed or 0) + seeds)
    samples = [sample(hosts, trace, ratio, number) for number in numbers] if ratio else [(hosts, trace)]

    end = math.inf if until is None else until
    first_arrival = min(pod.arrives for pod in trace)
    if end < first_arrival:
        raise InputError(
            f"--until is on the trace's own clock, and nothing arrives before {first_arrival:.0f}"
        )
    allowances = _teams_for(trace, teams) if teams else {}
    more_hosts = with_nodes(hosts, pairs(add_nodes, "--add-nodes"))
    new_allowances = with_quotas(allowances, pairs(quota, "--quota"), trace)

    save_seconds = save_every or math.inf
    summaries = []
    curves = {}
    for chosen, mode in itertools.product(policies, modes):
        rules = BackfillOptions(most=0) if mode == "off" else BackfillOptions(lends=mode == "on")
        with _progress(chosen, sum(len(arrivals) for _, arrivals in samples)) as tick:
            replays = (
                Replay(
                    fleet, arrivals, packer_for(chosen, trace), tick, allowances, rules, save_seconds, network
                )
                for fleet, arrivals in samples
            )
            runs = [replay.timed(end) if timed else replay.fill() for replay in replays]
        if jobs and runs[0].first_refused:
            tell(f"Some jobs can never start. The first is {runs[0].first_refused}")
            tell(f"A pod asks for --cpus-per-gpu {cpus_per_gpu} and --gib-per-gpu {gib_per_gpu}.")
        label = f"{chosen}, backfill {mode}" if backfill else chosen.value
        summary, curves[label] = summarise(chosen, runs, timed=timed)
        summary.backfill = mode if backfill else None
        summary.gangs_in_fewest_domains = percent_in_fewest(runs[0], hosts, levels) if levels else None
        summaries.append(summary)
    if is_what_if or (history and is_one_run):
        after = None
        if is_what_if:
            with _progress("what if", len(trace)) as tick:
                packer = packer_for(chosen, trace)
                replay = Replay(more_hosts, trace, packer, tick, new_allowances, rules, save_seconds, network)
                after = replay.timed(end)
        if placements:
            _write(placements, _placements(after or runs[0]))
        _show_comparison(compare(runs[0], after), add_nodes or [], quota or [], svg, output)
        return
    if placements:
        _write(placements, _placements(runs[0]))
    if svg:
        _write(svg, _allocation_chart(source.name, curves, timed=timed))
    print_result(output, summaries, print_summaries)


def _exported_nodes(folder: Path) -> Path:
    nodes = folder / "nodes.csv"
    if (folder / "pods.csv").exists() and not nodes.exists():
        raise InputError(
            f"{folder} has no nodes.csv, which only an administrator's export writes. Give --nodes."
        )
    return nodes


def _network(topology: str, required: str, wait_seconds: int) -> "Network":
    from moorage.simulator.replay import Network

    columns = [column.strip() for column in topology.lower().split(",") if column.strip()]
    level = required.strip().lower()
    if level and level not in columns:
        raise InputError(f"--required-topology {quoted(required)} is not one of --topology")
    return Network(tuple(dict.fromkeys(columns)), level, 0 if required else wait_seconds)


def _teams_for(trace: "list[TracePod]", path: Path) -> "dict[str, Allowance]":
    from moorage.simulator.trace import read_teams

    with_pods = {pod.team for pod in trace}
    allowances = read_teams(path, with_pods)
    parents = {allowance.parent for allowance in allowances.values() if allowance.parent}
    mixed = parents & with_pods
    if mixed:
        raise InputError(f"{path}: the team {quoted(min(mixed))} has both pods and children")
    idle = allowances.keys() - with_pods - parents
    if idle:
        tell(f"{path}: no pod is in the team {quoted(min(idle))}")
    return allowances


def _allocation_chart(title: str, curves: "dict[str, Curve]", *, timed: bool) -> str:
    from moorage.simulator.chart import draw

    if not timed:
        return draw(title, "GPU asked for, % of capacity", curves)
    by_day = {
        name: [(seconds / 86400, percent) for seconds, percent in curve] for name, curve in curves.items()
    }
    return draw(title, "Days", by_day)


def _show_comparison(
    comparison: "Comparison", add_nodes: list[str], quotas: list[str], svg: Path | None, output: Format
) -> None:
    from moorage.simulator.chart import draw_waits

    if svg:
        changes = [*(f"more nodes {one}" for one in add_nodes), *(f"quota {one}" for one in quotas)]
        seconds = {
            team.team: {name: waits.mean_seconds for name, waits in series_of(team).items()}
            for team in comparison.teams
        }
        _write(svg, draw_waits(f"Waits with {', '.join(changes)}" if changes else "Waits", seconds))
    print_result(output, comparison, print_comparison)


def _policies(texts: list[str]) -> "list[NodePolicy]":
    from moorage.placement.model.requests import NodePolicy

    return [NodePolicy(name) for name in _chosen("--policy", texts, tuple(NodePolicy))]


def _chosen(option: str, texts: list[str], known: tuple[str, ...]) -> list[str]:
    names = [name.strip().lower() for text in texts for name in text.split(",")]
    for name in names:
        if name not in (*known, "all"):
            raise InputError(f"{option} {quoted(name)} is not known. Use one of: {', '.join(known)}, all.")
    return list(known if "all" in names else dict.fromkeys(names))


def _ratio(text: str) -> float:
    try:
        ratio = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        ratio = math.nan
    if not 0 < ratio <= _MOST_LOAD:
        raise InputError(f"--load {quoted(text)} is not above 0 and at most {_MOST_LOAD}. Write 1.3 or 130%.")
    return ratio


@contextlib.contextmanager
def _progress(policy: str, total: int) -> Iterator[Callable[[], None]]:
    if not sys.stderr.isatty():
        tell(f"{policy}: placing {total} pods")
        yield _progress_in_lines(policy, total)
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(policy, total=total)
        yield lambda: bar.advance(task)


def _progress_in_lines(policy: str, total: int) -> Callable[[], None]:
    arrivals = itertools.count(1)
    told_at = clock.monotonic()

    def tick() -> None:
        nonlocal told_at
        arrived = next(arrivals)
        if clock.monotonic() - told_at >= _PROGRESS_SECONDS:
            told_at = clock.monotonic()
            tell(f"{policy}: {arrived} of {total} pods have arrived")

    return tick


def _check_target(path: Path, inputs: tuple[Path, ...]) -> None:
    """Before the run, so that a mistyped path costs neither the wait nor an input."""
    if path.is_file() and any(other.exists() and path.samefile(other) for other in inputs):
        raise InputError(f"{path} is an input, and would be overwritten")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"{path} cannot be written. Name a file in a folder that exists.")


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise MoorageError(f"{path}: {error.strerror}") from error


def _placements(run: "Run") -> str:
    from moorage.simulator.replay import PlacedPod
    from moorage.tables import write_table

    seats = ((pod, run.seats.get(position, PlacedPod("", ()))) for position, pod in enumerate(run.arrivals))
    text = io.StringIO()
    write_table(
        text, ("pod", "node", "cards"), ((pod.name, seat.node, "|".join(seat.cards)) for pod, seat in seats)
    )
    return text.getvalue()


def register(app: typer.Typer) -> None:
    app.command()(simulate)
