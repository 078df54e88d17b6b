"""Which team a namespace belongs to, and what each team is allowed."""

from collections.abc import Iterable

from moorage.containment import Listeners
from moorage.errors import InputError
from moorage.ledger.allowances import UNLIMITED, Allowance
from moorage.ledger.team_tree import TeamTree


class Teams:
    """A namespace in no team is a team of its own, named `namespace/NAME`, which no Team can be."""

    def __init__(self) -> None:
        self._namespaces: dict[str, frozenset[str]] = {}
        self._teams: dict[str, set[str]] = {}
        self._allowances: dict[str, Allowance] = {}
        self._tree: TeamTree | None = None
        self._past_use: dict[str, int] = {}
        self.listeners = Listeners[[]]()
        """Called after a team has come, gone or changed."""
        self.past_use_listeners = Listeners[[str]]()
        """Told the name of a team whose past use has changed, which it does all the time."""

    @property
    def tree(self) -> TeamTree:
        if self._tree is None:
            with_namespaces = {team for team, namespaces in self._namespaces.items() if namespaces}
            self._tree = TeamTree(dict(self._allowances), with_namespaces)
        return self._tree

    def __contains__(self, team: str) -> bool:
        return team in self._namespaces

    def put(self, team: str, namespaces: Iterable[str], allowance: Allowance = UNLIMITED) -> None:
        members = frozenset(namespaces)
        if (self._namespaces.get(team), self._allowances.get(team)) == (members, allowance):
            return
        self._drop(team)
        self._namespaces[team], self._allowances[team] = members, allowance
        for namespace in members:
            self._teams.setdefault(namespace, set()).add(team)
        self.listeners.notify()

    def remove(self, team: str) -> None:
        self._drop(team)
        self._past_use.pop(team, None)
        self.listeners.notify()

    def past_use(self, team: str) -> int:
        """What it has borrowed on average, of late, in millionths of a GPU."""
        return self._past_use.get(team, 0)

    def set_past_use(self, team: str, micro: int) -> None:
        if micro != self.past_use(team):
            self._past_use[team] = micro
            self.past_use_listeners.notify(team)

    def allowance(self, team: str) -> Allowance:
        return self._allowances.get(team, UNLIMITED)

    def _drop(self, team: str) -> None:
        self._tree = None
        self._allowances.pop(team, None)
        for namespace in self._namespaces.pop(team, ()):
            self._teams[namespace].discard(team)
            if not self._teams[namespace]:
                del self._teams[namespace]

    def of(self, namespace: str) -> str:
        teams = self._teams.get(namespace)
        if not teams:
            return f"namespace/{namespace}"
        if len(teams) > 1:
            listed = " and ".join(sorted(teams))
            raise InputError(f"namespace {namespace} is in the teams {listed}. Keep it in one.")
        return next(iter(teams))

    def find(self, namespace: str) -> str | None:
        """As `of`, but None for a namespace in two teams, which then has the rights of neither."""
        return None if len(self._teams.get(namespace, ())) > 1 else self.of(namespace)

    def payer(self, namespace: str) -> str:
        """Whom a namespace's use is put down to: its team or, while it is in two, itself."""
        return self.find(namespace) or f"namespace/{namespace}"

    def namespaces(self, team: str) -> frozenset[str]:
        if team.startswith("namespace/"):
            name = team.removeprefix("namespace/")
            return frozenset(() if name in self._teams else (name,))
        return frozenset(name for name in self._namespaces.get(team, ()) if len(self._teams[name]) == 1)

    def line_of(self, namespace: str) -> tuple[str, ...]:
        """The teams that the namespace's pods count for: its own, and then those above."""
        team = self.find(namespace)
        return self.tree.line(team) if team else ()

    def namespaces_under(self, team: str) -> list[str]:
        """With those of all the teams below it."""
        return [name for below in self.tree.subtree(team) for name in sorted(self.namespaces(below))]

    def restricts(self, team: str, now: float) -> bool:
        """Whether it, or a team above it, has a limit or has spent its budget."""
        return any(self.allowance(one).restricts(now) for one in self.tree.line(team))
