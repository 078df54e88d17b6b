"""One call, from when it is accepted until it has ended."""

from collections.abc import Sequence
from dataclasses import dataclass

from multidict import CIMultiDict

from moorage.api.v1alpha1.functions import Function, FunctionVersion
from moorage.functions.decisions.prompts import Prompt
from moorage.functions.gateway.auth import Caller
from moorage.functions.gateway.rates import Reservation


@dataclass(slots=True)
class Call:
    id: str
    caller: Caller
    authorization: str
    function: Function
    version: FunctionVersion
    pinned: bool
    method: str
    target: str | None
    """The path and query. None for the version's inference path."""
    headers: CIMultiDict[str]
    began: float
    deadline: float
    forwarded: bool = False
    accepted: bool = False
    body: bytes = b""
    prompt: Prompt | None = None
    """For a language model."""
    blocks: Sequence[int] = ()
    reservation: Reservation | None = None

    @property
    def path(self) -> str:
        """Without the query, which may hold what the caller would not have logged."""
        return (self.target or self.version.spec.template.inference.path).partition("?")[0]
