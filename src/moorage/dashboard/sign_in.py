"""Which view a token opens. The API server decides, in one TokenReview and at most two access reviews."""

from moorage.api.meta import GROUP
from moorage.dashboard.scope import Scope
from moorage.kube.authentication import Access, AccessError, Action, User
from moorage.runtime.runtime import Runtime

VIEW = Action("get", GROUP, "dashboard")
_SERVICE_ACCOUNT = "system:serviceaccount:"


class SignIn:
    def __init__(self, runtime: Runtime, access: Access) -> None:
        self._runtime = runtime
        self._access = access

    async def scope(self, token: str, team: str, namespace: str) -> Scope:
        """Only an administrator may choose a `team`. Anybody else is judged by their rights in `namespace`.

        No answer depends on whether another team or its namespace exists.
        """
        user = await self._access.authenticate(token)
        if await self._may(user, VIEW):
            if namespace and not team:
                team = self._runtime.ledger.teams.payer(namespace)
            return Scope.chosen_by_administrator(self._runtime, team)

        namespace = namespace or _own_namespace(user)
        if not namespace:
            advice = "To see your team, name a namespace in which you may list pods."
            raise AccessError(403, f"{user.username} may not {VIEW}. {advice}")
        listing = Action("list", "", "pods", namespace)
        if not await self._may(user, listing):
            raise AccessError(403, f"{user.username} may neither {VIEW} nor {listing}")
        return Scope.of_namespace(self._runtime, namespace)

    async def _may(self, user: User, action: Action) -> bool:
        try:
            await self._access.authorize(user, action)
        except AccessError:
            return False
        return True


def _own_namespace(user: User) -> str:
    """Only a service account has one."""
    if not user.username.startswith(_SERVICE_ACCOUNT):
        return ""
    return user.username.removeprefix(_SERVICE_ACCOUNT).partition(":")[0]
