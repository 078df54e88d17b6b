"""PodDisruptionBudgets, as far as planning an eviction reads them."""

import msgspec

from moorage.api.k8s.selectors import LabelSelector
from moorage.api.meta import Kind, Object, Wire


class BudgetSpec(Wire):
    selector: LabelSelector | None = None
    unhealthy_pod_eviction_policy: str = ""


class BudgetStatus(Wire):
    observed_generation: int = 0
    disruptions_allowed: int = 0
    current_healthy: int = 0
    desired_healthy: int = 0


class DisruptionBudget(Object):
    spec: BudgetSpec = msgspec.field(default_factory=BudgetSpec)
    status: BudgetStatus = msgspec.field(default_factory=BudgetStatus)

    @property
    def allowed(self) -> int:
        """The API server evicts nothing on a status that is behind its spec."""
        current = self.status.observed_generation >= self.metadata.generation
        return self.status.disruptions_allowed if current else 0

    def lets_unready_pods_go(self, ready_pods_evicted: int = 0) -> bool:
        """Whether a pod that runs and is not ready can be evicted without using up any of the budget."""
        if self.spec.unhealthy_pod_eviction_policy == "AlwaysAllow":
            return True
        return self.status.current_healthy - ready_pods_evicted >= self.status.desired_healthy > 0


DISRUPTION_BUDGETS = Kind(
    "policy/v1", "PodDisruptionBudget", "poddisruptionbudgets", DisruptionBudget, namespaced=True
)
