"""`moorage explain` advises changes to a pod. This says where those go in a Function or a Task. Pure."""

from moorage.api import hami
from moorage.api.k8s.pods import Pod
from moorage.api.models import GPU_MODEL
from moorage.api.v1alpha1.instances import INSTANCE, RECORDS, TASK_PREFIX

_FIELDS = (
    ("toleration", "template.spec.tolerations"),
    ("nodeSelector", "template.spec.nodeSelector"),
    ("ffinity", "template.spec.affinity"),
    ("topologySpread", "template.spec.topologySpreadConstraints"),
    ("hostPort", "template.spec.containers"),
    (hami.USE_MODELS, "template.metadata.annotations"),
    (hami.MODES, "template.metadata.annotations"),
    ("uuid", "template.metadata.annotations"),
    ("ask for", "resources"),
)
"""Words of a piece of advice, and the field that they are about."""


def in_own_fields(pod: Pod, fix: str) -> str:
    meta = pod.metadata
    # A chart's pods have other owners, and their author did write a pod.
    if INSTANCE not in meta.labels or all(owner.kind != RECORDS.name for owner in meta.owner_references):
        return fix
    is_task = meta.name.startswith(TASK_PREFIX)
    spec = "the Task's spec.work" if is_task else "the Function's spec"
    if GPU_MODEL in fix and GPU_MODEL in meta.annotations:
        return f"change {spec}.{'gpu' if is_task else 'scale.gpu'}"
    field = next((field for words, field in _FIELDS if words in fix), "")
    return f"in {spec}.{field}, {fix}" if field else fix
