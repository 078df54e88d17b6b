"""The `history` section of the settings. The database's URL holds a password, so it is not among them."""

from typing import Annotated

from msgspec import Meta

from moorage.runtime.settings import ComponentSection

URL_VARIABLE = "MOORAGE_HISTORY_URL"
URL_SECRET = "moorage-history"
"""The install puts its key `url` in that variable."""

_CONTROLLER_NAMESPACES = (
    "kube-system",
    "moorage-system",
    "jobset-system",
    "lws-system",
    "kubeflow",
    "kubeflow-system",
    "mpi-operator",
    "ray-system",
    "volcano-system",
)
_Names = Annotated[tuple[str, ...], Meta(min_length=1)]


class HistorySettings(ComponentSection, kw_only=True):
    enabled: bool = False
    save_seconds: Annotated[float, Meta(ge=0.1, le=60)] = 2
    buffer_pods: Annotated[int, Meta(ge=1, le=10_000_000)] = 100_000
    """How many pods' news may wait for the database."""
    controllers: tuple[str, ...] = (
        "system:kube-controller-manager",
        *(f"system:serviceaccount:{namespace}:*" for namespace in _CONTROLLER_NAMESPACES),
    )
    """Users who make pods for others. What one of them makes belongs to the user of its owner."""
    owner_groups: _Names = (
        "jobset.x-k8s.io",
        "leaderworkerset.x-k8s.io",
        "kubeflow.org",
        "trainer.kubeflow.org",
        "ray.io",
        "batch.volcano.sh",
    )
    owner_resources: _Names = (
        "jobsets",
        "leaderworkersets",
        "pytorchjobs",
        "tfjobs",
        "mpijobs",
        "trainjobs",
        "notebooks",
        "rayclusters",
        "rayjobs",
        "rayservices",
        "jobs",
    )
    """With `owner_groups`: the operators' kinds whose users are noted."""
