"""A NodeRollout with its policy, checked and made ready for the decisions that are taken many times over."""

import math
from dataclasses import dataclass
from functools import cached_property

from moorage.api.k8s.nodes import Node, Taint
from moorage.api.k8s.pods import Toleration
from moorage.api.k8s.selectors import Requirement, Selector, equal_to, matches
from moorage.api.v1alpha1.rollouts import (
    DISABLE,
    LONGEST_NAME,
    PAUSE,
    UNDO,
    DeploymentPolicy,
    NodeRollout,
    RolloutSpec,
    Selection,
)
from moorage.disruption.drain import DrainRules
from moorage.disruption.windows import check_windows
from moorage.errors import InputError
from moorage.maintenance.decisions.packages import Package, check_packages
from moorage.maintenance.decisions.revisions import revision_of

_ALWAYS_TOLERATED = tuple(
    Toleration(f"node.kubernetes.io/{name}", "Exists")
    for name in ("unschedulable", "not-ready", "unreachable")
)


def selector_of(selection: Selection) -> Selector:
    expressions = (Requirement(e.key, e.operator, e.values) for e in selection.match_expressions)
    return (*equal_to(selection.match_labels), *expressions)


def check_rollout(stored: NodeRollout) -> None:
    spec, budget = stored.spec, stored.spec.interruption_budget
    if len(stored.key) > LONGEST_NAME:
        raise InputError(f"metadata.name may have {LONGEST_NAME} characters")
    given = [limit for limit in (budget.count, budget.percent) if limit is not None] if budget else []
    if len(given) + bool(spec.deployment_policy) > 1:
        raise InputError(
            "give one of interruptionBudget.count, interruptionBudget.percent and deploymentPolicy"
        )
    check_packages(spec.packages)
    check_windows(spec.maintenance_windows)


@dataclass(eq=False)
class Rollout:
    """It is replaced, not changed, when anything but the status of `stored` is."""

    stored: NodeRollout
    policy: DeploymentPolicy | None
    required_taint: Taint

    @property
    def name(self) -> str:
        return self.stored.metadata.name

    @property
    def spec(self) -> RolloutSpec:
        return self.stored.spec

    @property
    def generation(self) -> int:
        return self.stored.metadata.generation

    @property
    def paused(self) -> bool:
        return self.stored.metadata.annotations.get(PAUSE) == "true"

    @property
    def disabled(self) -> bool:
        return self.stored.metadata.annotations.get(DISABLE) == "true"

    @property
    def deleting(self) -> bool:
        return self.stored.metadata.deletion_timestamp is not None

    @property
    def lacks_policy(self) -> bool:
        return bool(self.spec.deployment_policy) and self.policy is None

    @cached_property
    def problem(self) -> str:
        """Why nothing of it may run as it is written, if so."""
        try:
            check_rollout(self.stored)
        except InputError as error:
            return str(error)
        return ""

    @property
    def halted(self) -> bool:
        return self.paused or self.disabled or self.lacks_policy or bool(self.problem)

    @cached_property
    def packages(self) -> dict[str, Package]:
        return {name: Package.of(name, spec) for name, spec in sorted(self.spec.packages.items())}

    @cached_property
    def revision(self) -> str:
        return revision_of(self.spec.packages)

    @property
    def undoing(self) -> bool:
        return self.stored.metadata.annotations.get(UNDO) == self.revision

    @cached_property
    def protected(self) -> Selector:
        return selector_of(self.spec.pod_non_interrupt_labels)

    @cached_property
    def tolerations(self) -> tuple[Toleration, ...]:
        taint = self.required_taint
        own = Toleration(taint.key, "Equal", taint.value, taint.effect)
        return (*_ALWAYS_TOLERATED, own, *self.spec.additional_tolerations)

    @cached_property
    def _selector(self) -> Selector:
        return selector_of(self.spec.node_selectors)

    def drain_rules(self, cordoned_at: float = math.inf) -> DrainRules:
        return DrainRules(self.spec.drain, self.protected, cordoned_at)

    def selects(self, node: Node) -> bool:
        return not node.virtual and matches(self._selector, node.metadata.labels)

    def removes(self, package: Package) -> bool:
        return package.spec.uninstall.enabled and (package.spec.uninstall.apply or self.deleting)
