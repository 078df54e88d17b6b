"""The stage machine of one rollout on one node: what each package needs next, and how a stage begins.

    install    apply, config, [interrupt, post-interrupt]
    upgrade    upgrade, config, [interrupt, post-interrupt]
    new config config, [interrupt, post-interrupt]
    uninstall  uninstall, [uninstall-interrupt]

A package is done only when the config that last succeeded is the one in the spec. So an edit cannot be lost:
nothing has to notice it happening.
"""

from enum import Enum, auto

from msgspec.structs import replace

from moorage.maintenance.decisions.node_state import Entries, Entry, InterruptAttempt, Stage, StageState
from moorage.maintenance.decisions.packages import OWN_INTERRUPT, Package, merged, version_order
from moorage.maintenance.decisions.rollout import Rollout


class StageWait(Enum):
    DONE = auto()
    RUNNING = auto()
    FAILED = auto()
    OWES_INTERRUPT = auto()


Need = Stage | StageWait
Needs = dict[str, Need]


def needs_of(rollout: Rollout, entries: Entries) -> Needs:
    return {name: _need(rollout, package, entries) for name, package in rollout.packages.items()}


def _versions(package: Package, entries: Entries) -> list[Entry]:
    return [entry for entry in entries.values() if entry.name == package.name]


def _current(package: Package, entries: Entries) -> Entry | None:
    entry = entries.get(package.key)
    return None if entry is None or entry.superseded else entry


def _need(rollout: Rollout, package: Package, entries: Entries) -> Need:
    versions, own = _versions(package, entries), _current(package, entries)
    if any(entry.interrupting for entry in versions):
        stuck = any(entry.interrupting and entry.state is StageState.ERRORING for entry in entries.values())
        return StageWait.FAILED if stuck else StageWait.RUNNING
    if own and own.stage is Stage.UNINSTALL and own.state is StageState.COMPLETE:
        return StageWait.OWES_INTERRUPT
    if rollout.removes(package):
        if own and own.stage is Stage.UNINSTALL:
            return _unfinished(package, own)
        if own and own.running and not own.failing and _unfinished(package, own) is StageWait.RUNNING:
            return StageWait.RUNNING
        return Stage.UNINSTALL if versions else StageWait.DONE
    if rollout.deleting:
        return StageWait.DONE
    if package.spec.uninstall.enabled and rollout.undoing:
        if own and own.stage is Stage.UNINSTALL:
            return _unfinished(package, own)
        if downgrades(package, versions):
            return Stage.UNINSTALL
    if own is None:
        return Stage.UPGRADE if _upgrades(package, versions) else Stage.APPLY
    if own.stage is Stage.UNINSTALL:
        return Stage.APPLY
    if own.state is not StageState.COMPLETE:
        return _unfinished(package, own)
    if own.stage is Stage.INTERRUPT:
        return Stage.POST_INTERRUPT
    if own.stage in (Stage.APPLY, Stage.UPGRADE) or own.config_hash != package.config_hash:
        return Stage.CONFIG
    if package.interrupt_for(own.owes):
        return StageWait.OWES_INTERRUPT
    return Stage.POST_INTERRUPT if own.unverified else StageWait.DONE


def _unfinished(package: Package, own: Entry) -> Need:
    """New config replaces a config run or a failing one. Any other run may end first, and config follows."""
    new_config = own.mounted != package.config_hash and (own.stage is Stage.CONFIG or own.failing)
    if own.run and own.fingerprint == package.fingerprint and not new_config:
        return StageWait.FAILED if own.state is StageState.ERRORING else StageWait.RUNNING
    behind = own.stage is Stage.POST_INTERRUPT and own.config_hash != package.config_hash
    return Stage.CONFIG if behind else own.stage


def _upgrades(package: Package, versions: list[Entry]) -> bool:
    wanted = version_order(package.spec.version)
    if downgrades(package, versions):
        return False
    applied = (e for e in versions if e.stage is not Stage.APPLY or e.state is StageState.COMPLETE)
    return any(e.stage is not Stage.UNINSTALL and version_order(e.version) < wanted for e in applied)


def downgrades(package: Package, entries: list[Entry]) -> bool:
    wanted = version_order(package.spec.version)
    return any(
        e.name == package.name and not e.superseded and version_order(e.version) > wanted for e in entries
    )


def disrupts(rollout: Rollout, entries: Entries, needs: Needs) -> bool:
    """Whether the work that is left leads to an interrupt, so that the node must be drained first."""
    for name, need in needs.items():
        package = rollout.packages[name]
        if isinstance(need, Stage):
            own: Entry | None = _begun(package, entries, need, "")
        else:
            own = None if need is StageWait.DONE else _current(package, entries)
        if own and package.interrupt_for(own.owes):
            return True
    return any(entry.interrupting for entry in entries.values())


def startable(rollout: Rollout, entries: Entries, needs: Needs) -> dict[str, Stage]:
    """The stages that may begin now, by package."""
    if any(entry.interrupting for entry in entries.values()):
        return {}
    packages = rollout.packages
    going = {name for name, package in packages.items() if rollout.removes(package)}
    unremoved = {name for name in going if needs[name] is not StageWait.DONE}

    def free(name: str) -> bool:
        if name in going:
            return not any(name in packages[other].spec.depends_on for other in unremoved)
        deps = packages[name].spec.depends_on
        return not unremoved and all(
            needs.get(other) is StageWait.DONE and other not in going for other in deps
        )

    ready = {name: need for name, need in needs.items() if isinstance(need, Stage) and free(name)}
    if not rollout.spec.serial or not ready:
        return ready
    if StageWait.RUNNING in needs.values():
        return {}
    # A stale run is replaced before anything else starts, or its Job would go on beside the new one.
    first = min(ready, key=lambda name: not any(e.running for e in _versions(packages[name], entries)))
    return {first: ready[first]}


def may_interrupt(entries: Entries, needs: Needs) -> bool:
    """Packages that are ready together share one interrupt, so it waits for all that can still get there."""
    waits = set(needs.values())
    idle = not waits & {StageWait.RUNNING, StageWait.FAILED} and not any(
        e.interrupting for e in entries.values()
    )
    return idle and StageWait.OWES_INTERRUPT in waits


def begin(rollout: Rollout, entries: Entries, stages: dict[str, Stage], run: str) -> Entries:
    entries = dict(entries)
    for name, stage in stages.items():
        package = rollout.packages[name]
        own = _begun(package, entries, stage, run)
        entries |= {entry.key: replace(entry, superseded=True) for entry in _versions(package, entries)}
        entries[own.key] = own
    return entries


def _begun(package: Package, entries: Entries, stage: Stage, run: str) -> Entry:
    spec, own = package.spec, _current(package, entries)
    if own is None or stage in (Stage.APPLY, Stage.UPGRADE, Stage.UNINSTALL):
        own = Entry(package.name, spec.version, "", stage, StageState.IN_PROGRESS, owes=(OWN_INTERRUPT,))
    elif stage is Stage.CONFIG:
        # Owed from the start of the run: one that is cut short may have changed the host all the same.
        changed = set() if own.keys is None else package.changed_keys(own.keys)
        own = replace(own, owes=tuple(sorted(changed.union(own.owes))), keys=package.key_hashes)
    return replace(
        own,
        image=package.repository,
        container_sha=spec.container_sha,
        stage=stage,
        state=StageState.IN_PROGRESS,
        restarts=0,
        run=run,
        fingerprint=package.fingerprint,
        mounted=package.config_hash,
    )


def begin_interrupt(
    rollout: Rollout, entries: Entries, needs: Needs, run: str, boot_id: str, now: float
) -> Entries:
    """The first package by name with the strongest interrupt runs it. The others are marked as skipped."""
    owing = [rollout.packages[name] for name, need in needs.items() if need is StageWait.OWES_INTERRUPT]
    due = {p.name: interrupt for p in owing if (interrupt := p.interrupt_for(entries[p.key].owes))}
    interrupt, entries = merged(due.values()), dict(entries)
    runner = next(name for name, its_own in due.items() if its_own.type is interrupt.type)
    for package in map(rollout.packages.__getitem__, due):
        own = entries[package.key]
        stage = Stage.UNINSTALL_INTERRUPT if own.stage is Stage.UNINSTALL else Stage.INTERRUPT
        own = replace(own, stage=stage, state=StageState.SKIPPED, run="", restarts=0)
        own = replace(own, fingerprint=package.fingerprint, mounted=package.config_hash)
        if package.name == runner:
            own = replace(
                own,
                state=StageState.IN_PROGRESS,
                run=run,
                attempt=InterruptAttempt(run, interrupt, boot_id, int(now)),
            )
        entries[own.key] = own
    return entries
