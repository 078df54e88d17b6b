"""The parts of a Job that runs as root on one node: a rollout's stage, or a step of a repair."""

import base64
import hashlib
import re
from typing import NamedTuple

import msgspec

from moorage.api.crd import Manifest
from moorage.api.k8s.jobs import Job
from moorage.api.meta import GROUP
from moorage.api.v1alpha1.rollouts import Interrupt, InterruptType
from moorage.disruption.settings import COPY_DIR_ROOT, LOG_DIR_ROOT, MaintenanceSettings

STAGE_LABEL = f"{GROUP}/stage"
NODE_LABEL = f"{GROUP}/node"
INTERRUPT_LABEL = f"{GROUP}/interrupt"
"""The node and the interrupt are annotations too, where no length limit cuts them."""
HOST = "/root"
"""Where the host's root is mounted."""

_WIRE_TYPES = {
    InterruptType.REBOOT: "node_restart",
    InterruptType.SERVICE: "service_restart",
    InterruptType.RESTART_ALL_SERVICES: "restart_all_services",
    InterruptType.NOOP: "no_op",
}


class HostJob(Job):
    @property
    def node(self) -> str:
        return self.metadata.annotations.get(NODE_LABEL, "")


class RunnerOptions(NamedTuple):
    image: str
    pull_secrets: list[dict[str, str]]
    backoff_limit: int
    copy_dir_root: str = COPY_DIR_ROOT
    log_dir_root: str = LOG_DIR_ROOT

    @classmethod
    def of(
        cls, settings: MaintenanceSettings, image: str, pull_secrets: list[dict[str, str]]
    ) -> "RunnerOptions":
        """`image` is the install's."""
        folders = (settings.copy_dir_root, settings.log_dir_root)
        return cls(settings.agent_image or image, pull_secrets, settings.backoff_limit, *folders)


def digest(*parts: str, length: int = 16) -> str:
    """Each part is preceded by its length, so that no two lists of parts run together alike."""
    data = b"".join(b"%d:%s" % (len(raw), raw) for raw in (part.encode() for part in parts))
    return hashlib.sha256(data).hexdigest()[:length]


def unique_name(readable: str, *identity: str) -> str:
    """A name of at most 63 characters, which differs whenever `identity` does."""
    return f"{re.sub('[^a-z0-9]+', '-', readable.lower())[:54].strip('-')}-{digest(*identity, length=8)}"


def label_value(text: str) -> str:
    is_valid = re.fullmatch(r"[A-Za-z0-9]([-.\w]{0,61}[A-Za-z0-9])?", text)
    return text if is_valid else unique_name(text, text)


def payload(interrupt: Interrupt) -> str:
    """The last argument of `moorage run-stage interrupt`."""
    services = {"services": interrupt.services} if interrupt.services else {}
    return base64.b64encode(msgspec.json.encode({"type": _WIRE_TYPES[interrupt.type], **services})).decode()


def host_pod(node: str, runner: RunnerOptions) -> Manifest:
    """A pod's spec, without its containers and tolerations."""
    return {
        "nodeName": node,
        "hostPID": True,
        "hostNetwork": True,
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "imagePullSecrets": runner.pull_secrets,
        "volumes": [{"name": "host", "hostPath": {"path": "/"}}],
    }


def host_container(name: str) -> Manifest:
    return {
        "name": name,
        "securityContext": {"privileged": True, "runAsUser": 0, "runAsGroup": 0},
        "volumeMounts": [{"name": "host", "mountPath": HOST, "mountPropagation": "HostToContainer"}],
    }
