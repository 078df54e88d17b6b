"""The Jobs that reset a card, reboot a node and validate either."""

from moorage.api.crd import Manifest
from moorage.api.k8s.pods import VISIBLE_DEVICES
from moorage.api.meta import GROUP, SYSTEM_NAMESPACE, Kind, owned_by
from moorage.api.v1alpha1.faults import FAULTS, Action, Fault, FaultPhase
from moorage.api.v1alpha1.handover import CARDS
from moorage.api.v1alpha1.rollouts import Interrupt, InterruptType
from moorage.disruption.host_jobs import (
    HOST,
    INTERRUPT_LABEL,
    NODE_LABEL,
    STAGE_LABEL,
    HostJob,
    RunnerOptions,
    digest,
    host_container,
    host_pod,
    label_value,
    payload,
    unique_name,
)
from moorage.disruption.runner_variables import ATTEMPT_VARIABLE, BOOT_VARIABLE
from moorage.repair.settings import RepairSettings

FAULT_LABEL = f"{GROUP}/fault"

_STAGES = {FaultPhase.RESETTING: "reset", FaultPhase.REBOOTING: "reboot", FaultPhase.VALIDATING: "validate"}
_KEEP_SECONDS = 86400
_HOST_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_ALL_CARDS = "all"

# The arguments of both are the command that runs nvidia-smi. Persistence mode holds a card open, and so may a
# paused daemon that has not quite gone.
_RESET = f"""\
card="--id=${CARDS}"
if [ "$("$@" "$card" --query-gpu=persistence_mode --format=csv,noheader)" = Enabled ]; then
  trap '"$@" "$card" --persistence-mode=1' EXIT
  "$@" "$card" --persistence-mode=0
fi
for pause in 0 10 30; do
  sleep $pause
  "$@" "$card" --gpu-reset && exit 0
done
exit 1
"""
_QUERY = f"""\
[ "${CARDS}" = {_ALL_CARDS} ] || set -- "$@" "--id=${CARDS}"
"$@" --query-gpu=uuid,name,memory.total,temperature.gpu --format=csv
"""


class RepairJob(HostJob):
    """The Job of a Fault."""


REPAIR_JOBS = Kind("batch/v1", "Job", "jobs", RepairJob, namespaced=True)


def job_name(fault: Fault) -> str:
    """Of its present phase, or empty. Each attempt has names of its own."""
    stage = _STAGES.get(fault.status.phase or FaultPhase.REPORTED)
    return unique_name(f"{stage}-{fault.key}", _attempt_id(fault), stage) if stage else ""


def _attempt_id(fault: Fault) -> str:
    return digest(fault.metadata.uid, str(len(fault.status.attempts)))


def job_manifest(fault: Fault, settings: RepairSettings, runner: RunnerOptions) -> Manifest:
    assert fault.status.phase is not None
    stage = _STAGES[fault.status.phase]
    labels = {
        FAULT_LABEL: label_value(fault.key),
        STAGE_LABEL: stage,
        NODE_LABEL: label_value(fault.spec.node),
    }
    pod_notes = {}
    if fault.status.phase is FaultPhase.REBOOTING:
        pod = _reboot(fault, runner)
        pod_notes[INTERRUPT_LABEL] = f"{InterruptType.REBOOT} {_attempt_id(fault)}"
    elif fault.status.phase is FaultPhase.RESETTING:
        pod = _on_host(fault, ["/bin/sh", "-c", _RESET, stage, *settings.nvidia_smi], runner)
    else:
        pod = _validation(fault, settings, runner)
    pod["tolerations"] = [{"operator": "Exists"}]
    return {
        "metadata": {
            "name": job_name(fault),
            "namespace": SYSTEM_NAMESPACE,
            "labels": labels,
            "annotations": {NODE_LABEL: fault.spec.node},
            "ownerReferences": [owned_by(FAULTS, fault, controller=True)],
        },
        "spec": {
            # A card that passes only at the second try has not passed.
            "backoffLimit": 0,
            "ttlSecondsAfterFinished": _KEEP_SECONDS,
            "template": {"metadata": {"labels": labels, "annotations": pod_notes}, "spec": pod},
        },
    }


def _env(variables: dict[str, str]) -> list[Manifest]:
    # The kubelet would expand $(NAME).
    return [{"name": name, "value": value.replace("$", "$$")} for name, value in variables.items()]


def _cards(fault: Fault) -> str:
    """A reboot has touched them all."""
    was_rebooted = any(attempt.remedy is Action.REBOOT for attempt in fault.status.attempts)
    return _ALL_CARDS if was_rebooted else fault.spec.signal.card or _ALL_CARDS


def _on_host(fault: Fault, command: list[str], runner: RunnerOptions) -> Manifest:
    container = host_container("main") | {
        "image": runner.image,
        "command": ["chroot", HOST, *command],
        "env": _env({CARDS: _cards(fault), "PATH": _HOST_PATH}),
    }
    return host_pod(fault.spec.node, runner) | {"containers": [container]}


def _reboot(fault: Fault, runner: RunnerOptions) -> Manifest:
    """The runner reboots once for each attempt, and not at all if the boot is no longer the one named."""
    home = f"{runner.copy_dir_root}/_repair"
    variables = {
        "SKYHOOK_ROOT_DIR": home,
        "SKYHOOK_LOG_DIR": f"{runner.log_dir_root}/_repair",
        "COPY_RESOLV": "false",
        ATTEMPT_VARIABLE: _attempt_id(fault),
        BOOT_VARIABLE: fault.status.attempts[-1].boot_id,
    }
    container = host_container("main") | {
        "image": runner.image,
        "command": [
            "moorage",
            "run-stage",
            "interrupt",
            HOST,
            home,
            payload(Interrupt(InterruptType.REBOOT)),
        ],
        "env": _env(variables),
    }
    return host_pod(fault.spec.node, runner) | {"containers": [container]}


def _validation(fault: Fault, settings: RepairSettings, runner: RunnerOptions) -> Manifest:
    wanted = settings.validation
    if not wanted.image:
        command = list(wanted.command) or ["/bin/sh", "-c", _QUERY, "validate", *settings.nvidia_smi]
        return _on_host(fault, command, runner)
    container = {
        "name": "main",
        "image": wanted.image,
        "command": list(wanted.command) or None,
        "env": _env(dict.fromkeys((CARDS, VISIBLE_DEVICES), _cards(fault))),
        "securityContext": {"privileged": wanted.privileged},
    }
    apart = {"hostPID": False, "hostNetwork": False, "volumes": None}
    own = {"containers": [container], "runtimeClassName": wanted.runtime_class_name or None}
    return host_pod(fault.spec.node, runner) | apart | own
