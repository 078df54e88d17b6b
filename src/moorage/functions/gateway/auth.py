"""Who calls, and which functions exist as far as they can tell."""

import hmac
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from moorage import clock
from moorage.api.meta import GROUP, Object
from moorage.api.v1alpha1.api_keys import API_KEYS, KeyScope
from moorage.api.v1alpha1.functions import Function, FunctionVersion
from moorage.api.v1alpha1.lasting_ids import ID
from moorage.api.v1alpha1.teams import TEAMS, Team
from moorage.errors import quoted, some
from moorage.functions import keys
from moorage.functions.gateway.problems import ProblemError
from moorage.functions.state import FunctionsState
from moorage.kube.authentication import Access, AccessError, Action, bearer_token
from moorage.kube.client import Client
from moorage.kube.informer import Informer
from moorage.ledger.teams import Teams

T = TypeVar("T", bound=Object)

_ADMINISTER = Action("*", GROUP, "functions")
_ALL_SCOPES = tuple(KeyScope)


class Caller(NamedTuple):
    subject: str
    account: str
    """A team. Empty for an administrator, who acts as whichever team owns the function."""
    namespace: str
    scopes: tuple[KeyScope, ...]
    functions: tuple[str, ...] = ()

    def need(self, *any_of: KeyScope) -> None:
        for scope in any_of:
            if scope in self.scopes:
                return
        raise ProblemError(403, f"the key lacks the scope {any_of[0]}")


class Authenticator:
    def __init__(self, client: Client, state: FunctionsState) -> None:
        self._state, self._access, self._teams = state, Access(client), Teams()
        self.keys, self.teams = Informer(client, API_KEYS), Informer(client, TEAMS)
        self.teams.subscribe(self._on_team)

    def _on_team(self, old: Team | None, new: Team | None) -> None:
        if new:
            self._teams.put(new.key, new.spec.namespaces)
        elif old:
            self._teams.remove(old.key)

    def account(self, namespace: str) -> str:
        return self._teams.payer(namespace)

    async def caller(self, authorization: str) -> Caller:
        token = bearer_token(authorization)
        if not token.startswith(keys.PREFIX):
            try:
                user = await self._access.check(token, _ADMINISTER)
            except AccessError as error:
                raise ProblemError(error.status, str(error)) from None
            return Caller(user.username, "", "default", _ALL_SCOPES)
        key = self.keys.get(name := keys.object_key(token))
        if key is None or key.metadata.deletion_timestamp or name in self.keys.unreadable:
            raise ProblemError(401, "the key is not valid")
        if not hmac.compare_digest(keys.digest(token), key.spec.sha256):
            raise ProblemError(401, "the key is not valid")
        if key.spec.expires_at.timestamp() <= clock.now():
            raise ProblemError(401, "the key has expired")
        namespace = key.metadata.namespace
        return Caller(name, self.account(namespace), namespace, key.spec.scopes, key.spec.functions)

    def owns(self, caller: Caller, namespace: str) -> bool:
        return (
            not caller.account or caller.namespace == namespace or caller.account == self.account(namespace)
        )

    def sees(self, caller: Caller, function: Function) -> bool:
        allowed = not caller.functions or function.id in caller.functions
        return allowed and self.owns(caller, function.metadata.namespace)

    def function(self, caller: Caller, name: str) -> Function:
        """By id, or by `namespace/name`. Another team's function is as unknown as one that does not exist."""
        state = self._state
        found = state.function_by_uid.one(name) or state.functions.get(name)
        found = found or self.restored(caller, state.functions_by_id.all(name))
        if found is None or not self.owns(caller, found.metadata.namespace):
            raise ProblemError(404, f"there is no function {quoted(name)}")
        if caller.functions and found.id not in caller.functions:
            raise ProblemError(403, "the key is not for this function")
        return found

    def restored(self, caller: Caller, claimants: Sequence[T]) -> T | None:
        """The caller's own among the objects that claim one id, which is the UID of none of them."""
        own = [item for item in claimants if self.owns(caller, item.metadata.namespace)]
        if len(own) > 1:
            names = some(sorted(item.key for item in own))
            raise ProblemError(
                409, f"{names} all claim that id. Remove the annotation {ID} from the wrong ones."
            )
        return own[0] if own else None

    def version(self, function: Function, version_id: str) -> FunctionVersion:
        """By id, or by name."""
        found = self._state.version_by_uid.one(version_id) or self._state.versions.get(
            f"{function.metadata.namespace}/{version_id}"
        )
        found = found or next((v for v in self._state.versions_of(function) if v.id == version_id), None)
        if found is None or self._state.function_of(found) is not function:
            raise ProblemError(404, f"the function has no version {quoted(version_id)}")
        return found
