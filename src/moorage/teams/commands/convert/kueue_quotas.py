"""The GPUs in Kueue's resource groups, by the model that each flavor stands for."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from moorage.api.crd import Manifest
from moorage.api.meta import Wire
from moorage.errors import some
from moorage.teams.commands.convert import drafts
from moorage.teams.commands.convert.drafts import Amount

ANY_MODEL = ""

_PRODUCT = "nvidia.com/gpu.product"
_CLOUD_LABELS = ("cloud.google.com/gke-accelerator", "karpenter.k8s.aws/instance-gpu-name")
_MODEL_IN_CLOUD_LABEL = re.compile(r"\b[a-z]{1,2}[0-9]{1,3}[a-z]?\b")


class _Resource(Wire):
    name: str
    nominal_quota: Amount = 0
    borrowing_limit: Amount | None = None
    lending_limit: Amount | None = None


class _Flavor(Wire):
    name: str
    resources: tuple[_Resource, ...] = ()


class ResourceGroup(Wire):
    covered_resources: tuple[str, ...] = ()
    flavors: tuple[_Flavor, ...] = ()


class FlavorSpec(Wire):
    node_labels: dict[str, str] = {}

    @property
    def model(self) -> str:
        if product := self.node_labels.get(_PRODUCT):
            return product
        # A cloud's label has words, such as nvidia-tesla-a100, that the card's own name lacks.
        texts = (self.node_labels.get(label, "") for label in _CLOUD_LABELS)
        found = _MODEL_IN_CLOUD_LABEL.search(" ".join(texts).lower())
        return found[0].upper() if found else ANY_MODEL


class Gpus(NamedTuple):
    """By model."""

    nominal: dict[str, float]
    borrowing: dict[str, float]
    """Infinite where there is no limit."""


def read_gpus(groups: Sequence[ResourceGroup], models: Mapping[str, str]) -> Gpus:
    """`models` are by flavor."""
    gpus = Gpus({}, {})
    for flavor, resource in _resources(groups):
        if drafts.is_gpu(resource.name):
            model = models.get(flavor, ANY_MODEL)
            field = f"flavor {flavor}, {resource.name}"
            more = (
                math.inf
                if resource.borrowing_limit is None
                else drafts.number(resource.borrowing_limit, field)
            )
            gpus.nominal[model] = gpus.nominal.get(model, 0) + drafts.number(resource.nominal_quota, field)
            gpus.borrowing[model] = gpus.borrowing.get(model, 0) + more
    return gpus


def notes_on(groups: Sequence[ResourceGroup], models: Mapping[str, str]) -> Iterator[str]:
    resources = list(_resources(groups))
    of_gpus = [(flavor, resource) for flavor, resource in resources if drafts.is_gpu(resource.name)]
    if others := sorted({resource.name for _, resource in resources if not drafts.is_gpu(resource.name)}):
        yield f"the quotas of {some(others)} are left out: a Team counts only GPUs. Use a ResourceQuota"
    if unknown := sorted({flavor for flavor, _ in of_gpus if not models.get(flavor)}):
        fix = f"For a quota by model, convert it with a ResourceFlavor that has the node label {_PRODUCT}"
        yield f"the GPUs of flavor {some(unknown)} count as of any model. {fix}"
    if any(resource.lending_limit is not None for _, resource in of_gpus):
        yield "lendingLimit is left out: a quota is lent while idle. To keep cards idle, book a Commitment"


def as_quota(nominal: Mapping[str, float]) -> Manifest:
    models = {model: drafts.plain(gpus) for model, gpus in nominal.items() if model != ANY_MODEL}
    total = {} if models and ANY_MODEL not in nominal else {"gpus": drafts.plain(sum(nominal.values()))}
    return total | ({"models": models} if models else {})


def as_limit(nominal: Mapping[str, float], borrowing: Mapping[str, float]) -> Manifest:
    most = {model: gpus + borrowing.get(model, math.inf) for model, gpus in nominal.items()}
    total = sum(most.values())
    models = {model: drafts.plain(gpus) for model, gpus in most.items() if model and gpus < math.inf}
    return ({"gpus": drafts.plain(total)} if total < math.inf else {}) | (
        {"models": models} if models else {}
    )


def added(parts: Sequence[Mapping[str, float]]) -> dict[str, float]:
    total: Counter[str] = Counter()
    for part in parts:
        total.update(part)
    return dict(total)


def _resources(groups: Sequence[ResourceGroup]) -> Iterator[tuple[str, _Resource]]:
    for group in groups:
        for flavor in group.flavors:
            for resource in flavor.resources:
                yield flavor.name, resource
