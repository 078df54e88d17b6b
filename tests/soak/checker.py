"""Takes the history one write at a time, and judges the state after each. It imports nothing of Moorage's."""

from tests.soak.cards import over_limit, overbooked
from tests.soak.devices import held_by_nobody, misallocated
from tests.soak.history import World
from tests.soak.money import Money
from tests.soak.promises import Promises

CHECKS = ("cards", "devices", "promises", "budget", "leaks")


class Checker:
    def __init__(self):
        self.world = World()
        self.breaches = {check: {} for check in CHECKS}
        """For each check, the first thing that was wrong with each subject."""
        self._promises, self.money = Promises(self.world), Money(self.world)

    def take(self, event):
        """Returns the object as it was before. Raises GapError."""
        old = self.world.apply(event)
        if event.kind:
            when = f" (revision {event.revision})"
            self._note("cards", overbooked(self.world, event), when)
            self._note("devices", misallocated(self.world, event, old), when)
            self._note("promises", self._promises.broken(event, old), when)
            self._note("budget", over_limit(self.world, event, old), when)
            self.money.follow(event, old)
        return old

    def judge_rest(self):
        """Call it once users and faults have stopped, and Moorage has had time to tidy up."""
        self._note("devices", held_by_nobody(self.world), " (at rest)")

    def read_bill(self, rentals, *, final=False):
        self._note("budget", self.money.overspent(rentals))
        self._note("leaks", self.money.leaked(rentals, final=final))

    def _note(self, check, found, when=""):
        for subject, problem in found:
            self.breaches[check].setdefault(subject, problem + when)
