"""Which evictions the API server would allow, so that a plan asks for no other."""

from collections import Counter
from collections.abc import Iterable, Mapping

from moorage.api.k8s.disruptions import DisruptionBudget
from moorage.api.k8s.pods import Pod
from moorage.api.k8s.selectors import Selector, compiled, matches
from moorage.api.meta import find_condition
from moorage.ledger.claims import Claim


class Disruptions:
    """A pod that is not among `pods` is taken to be running and ready."""

    def __init__(self, pods: Mapping[str, Pod] | None = None) -> None:
        self._pods = {} if pods is None else pods
        self._budgets: dict[str, dict[str, tuple[Selector, DisruptionBudget]]] = {}
        self.spared: set[str] = set()
        """Pods whose eviction has just been refused."""

    @property
    def has_budgets(self) -> bool:
        return bool(self._budgets)

    def put(self, budget: DisruptionBudget) -> None:
        entry = (compiled(budget.spec.selector), budget)
        self._budgets.setdefault(budget.metadata.namespace, {})[budget.key] = entry

    def remove(self, budget: DisruptionBudget) -> None:
        namespace = budget.metadata.namespace
        self._budgets[namespace].pop(budget.key)
        if not self._budgets[namespace]:
            del self._budgets[namespace]

    def refused(self, victims: Iterable[Claim], spent: Counter[str]) -> Claim | None:
        """The first of `victims` that could not be evicted. `spent` is counted on, by budget."""
        first = None
        for victim in victims:
            is_running = victim.running and victim.pod_info and not victim.pod_info.terminating
            if is_running and not (self._spend(victim, spent) and victim.id not in self.spared):
                first = first or victim
        return first

    def _spend(self, victim: Claim, spent: Counter[str]) -> bool:
        """Whether the budgets allow it, judged in the Eviction API's own order."""
        in_namespace = self._budgets.get(victim.owner.namespace)
        if not in_namespace or victim.pod_info is None:
            return True
        pod = self._pods.get(victim.pod_key)
        if pod and pod.status.phase == "Pending":
            return True
        labels = dict(victim.pod_info.labels)
        budgets = [budget for selector, budget in in_namespace.values() if matches(selector, labels)]
        if len(budgets) != 1:
            # The API server evicts no pod that is under two budgets.
            return not budgets
        (budget,) = budgets
        if pod and not _is_ready(pod) and budget.lets_unready_pods_go(spent[budget.key]):
            return True
        spent[budget.key] += 1
        return spent[budget.key] <= budget.allowed


def _is_ready(pod: Pod) -> bool:
    ready = find_condition(pod.status.conditions, "Ready")
    return ready is not None and ready.status == "True"
