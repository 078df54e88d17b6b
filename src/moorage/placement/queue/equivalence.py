"""Which pods are equal as far as a decision goes.

The pods of an indexed Job or a StatefulSet differ in a label, which matters only if something reads it. The
pod's own constraints are known when it arrives. Other pods' anti-affinity comes and goes, so a class is
checked again before a refusal that rests on it is given to all the members.
"""

from collections.abc import Hashable

from msgspec.structs import replace

from moorage.ledger.claims import TermKind
from moorage.ledger.ledger import Ledger
from moorage.placement.engine.engine import Engine
from moorage.placement.framework.pipeline import Pipeline
from moorage.placement.model.reasons import Reason, Refusal
from moorage.placement.model.requests import Request
from moorage.placement.plugins.default_pipeline import DEFAULT
from moorage.placement.queue.waiting import Waiting


class Equivalence:
    def __init__(self, ledger: Ledger, engine: Engine) -> None:
        self._repelling = ledger.terms[TermKind.REPELS].index
        self._engine = engine
        self._judged: tuple[Pipeline, bool] = (DEFAULT, False)

    def key(self, waiting: Waiting) -> Hashable:
        request = _without_unread_labels(waiting.request)
        rights = (waiting.priority, waiting.preempts, waiting.reclaims)
        return request, self.labels_read(waiting), waiting.owner.namespace, rights

    def labels_read(self, waiting: Waiting) -> Hashable:
        """What other pods and the pipeline may see of its labels now."""
        pod_info = waiting.request.pod_info
        if pod_info is None:
            return ()
        return pod_info.labels if self._has_plugins() else self._repelling.names_read(pod_info)

    @property
    def readers(self) -> Hashable:
        """Changes whenever `labels_read` may have come to tell more pods apart."""
        return self._repelling.names_added, self._has_plugins()

    def rests_on_labels(self, refusal: Refusal) -> bool:
        return Reason.POD_ANTI_AFFINITY in refusal.reasons or self._has_plugins()

    def _has_plugins(self) -> bool:
        """A step that is not built in may read any label."""
        pipeline = self._engine.pipeline
        if self._judged[0] is not pipeline:
            built_in = {step.weigh for step in DEFAULT.weighers}
            has_filter = any(step not in DEFAULT.filters for step in pipeline.filters)
            has_weigher = any(step.weigh not in built_in for step in pipeline.weighers)
            self._judged = (pipeline, has_filter or has_weigher)
        return self._judged[1]


def _without_unread_labels(request: Request) -> Request:
    """Affinity and spread ask whether the pod matches its own terms."""
    pod_info = request.pod_info
    if pod_info is None or not pod_info.labels:
        return request
    terms = (*request.needs, *(spread.term for spread in request.spreads))
    keys = {requirement.key for term in terms for requirement in term.selector}
    labels = tuple(label for label in pod_info.labels if label[0] in keys)
    return replace(request, pod_info=replace(pod_info, labels=labels))
