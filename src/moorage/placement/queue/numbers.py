"""Small numbers that stand for keys in arrays."""

from collections import Counter
from collections.abc import Hashable


class Numbers:
    """Gives equal keys the same small number, for as long as any is in use."""

    def __init__(self) -> None:
        self.of: dict[Hashable, int] = {}
        self._keys: dict[int, Hashable] = {}
        self._uses: Counter[int] = Counter()
        self._spare: list[int] = []

    def take(self, key: Hashable) -> int:
        if key not in self.of:
            self.of[key] = self._spare.pop() if self._spare else len(self.of)
            self._keys[self.of[key]] = key
        self._uses[self.of[key]] += 1
        return self.of[key]

    def give_back(self, number: int) -> None:
        self._uses[number] -= 1
        if not self._uses[number]:
            del self.of[self._keys.pop(number)]
            self._spare.append(number)
