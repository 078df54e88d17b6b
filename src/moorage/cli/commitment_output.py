"""How `moorage commit` prints."""

from collections.abc import Sequence
from datetime import tzinfo

from moorage import clock
from moorage.api.v1alpha1.commitments import CommitmentSpec
from moorage.cli.output import print_table, say, tell
from moorage.cli.timeline import Axis, level
from moorage.cli.times import show_time
from moorage.commitments.commands.bookings import CommitmentView, SlotView
from moorage.commitments.reports.availability import Availability, Step

_MOST_STEPS = 200


def amount(spec: CommitmentSpec) -> str:
    gpus = spec.gpus
    if gpus is None:
        return f"{spec.amount} {spec.resource_type} of {spec.flavor_group_name}"
    share = f" shares of {gpus.memory_mib} MiB" if gpus.memory_mib else ""
    together = f", {gpus.per_node} per node" if gpus.per_node else ""
    return f"{gpus.count} {gpus.model or 'GPU'}{share}{together}"


def _timeline(views: Sequence[CommitmentView], zone: tzinfo | None) -> None:
    now = clock.now()
    windows = {v.name: spec.window for v in views if (spec := v.accepted_spec) and spec.holds(now)}
    if windows:
        axis = Axis.around(now, list(windows.values()))
        say()
        print_table(("", axis.scale(zone)), ((name, axis.bar(*window)) for name, window in windows.items()))


def print_list(views: Sequence[CommitmentView], zone: tzinfo | None) -> None:
    if not views:
        say("There are no commitments.")
        return

    def row(view: CommitmentView) -> tuple[str, ...]:
        spec = view.accepted_spec or view.spec
        state = f"{view.state} (short by {view.short})" if view.short else view.state
        window = (show_time(spec.start, zone, "now"), show_time(spec.end, zone, "open"))
        return (
            view.name,
            spec.owner,
            amount(spec),
            *window,
            state,
            view.used.get("gpus", view.used.get("memory", "0")),
        )

    print_table(("NAME", "TEAM", "AMOUNT", "START", "END", "STATE", "USED"), map(row, views))
    _timeline(views, zone)


def print_view(view: CommitmentView, zone: tzinfo | None) -> None:
    spec = view.spec
    window = f"from {show_time(spec.start, zone, 'now')} to {show_time(spec.end, zone, 'an open end')}"
    lent = ", lent while idle" if spec.lend else ""
    state = f"would be {view.state}" if view.dry_run else view.state
    say(f"{view.name}: {state}. {amount(spec)} for {spec.owner}, {window}{lent}.")
    if view.message:
        say(view.message)
    if start := view.earliest_start:
        length = spec.end.timestamp() - max(spec.window[0], clock.now()) if spec.end else None
        end = start.fromtimestamp(int(start.timestamp() + length), start.tzinfo) if length else None
        say(f"Earliest window that fits: {show_time(start, zone)} to {show_time(end, zone, 'an open end')}.")
    if view.largest_count:
        say(f"Most that fits the window asked for: {view.largest_count}.")
    if view.caveat and view.caveat != view.message:
        say(f"Not guaranteed: {view.caveat}")
    if view.users:
        say(f"In use by: {', '.join(view.users)}")
    if view.slots:
        say()
        print_table(
            ("SLOT", "HOST", "GPUS", "CPU", "MEMORY", "STATE", "CARDS"),
            (
                (
                    *(slot.name, slot.host or "-", slot.gpus),
                    *(slot.resources.get(name, "-") for name in ("cpu", "memory")),
                    *(slot.state or "-", ",".join(slot.cards) or "-"),
                )
                for slot in view.slots
            ),
        )
        _timeline([view], zone)


def print_decisions(slots: Sequence[SlotView], zone: tzinfo | None) -> None:
    for slot in slots:
        if not slot.decisions:
            say(f"{slot.name}: no decision is recorded.")
        for decision in slot.decisions:
            outcome = f"chose {decision.target_host}" if decision.target_host else "found no host with room"
            outcome += f". It moved because {decision.cause}" if decision.cause else ""
            say(f"{slot.name}: at {show_time(decision.time, zone)}, pipeline {decision.pipeline} {outcome}.")
            for step in decision.step_results:
                scores = ", ".join(f"{host} {score:+.3f}" for host, score in step.scores.items())
                if scores:
                    say(f"  {step.step_name}: {scores}")
                elif step.hosts_left is not None:
                    say(f"  {step.step_name}: {step.hosts_left} hosts left")


def print_availability(found: Availability, model: str, zone: tzinfo | None) -> None:
    most = max(step.available for step in found.steps)

    def row(step: Step) -> tuple[object, ...]:
        times = (show_time(step.start, zone), show_time(step.end, zone, "open"))
        return (*times, step.available, level(step.available, most))

    print_table(("FROM", "TO", "AVAILABLE", ""), map(row, found.steps[:_MOST_STEPS]))
    if len(found.steps) > _MOST_STEPS:
        tell(f"{len(found.steps) - _MOST_STEPS} more steps follow. Use -o json, or a later --start.")
    say()
    say(f"{found.throughout} {model or 'GPU'} can be promised for all of that time.")
