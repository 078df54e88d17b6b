"""When Python collects garbage. Imports make objects that all stay, so collecting among them is wasted."""

import gc

_USUAL = gc.get_threshold()
_OBJECTS_BETWEEN_RARE_COLLECTIONS = 200_000


def collect_rarely() -> None:
    """For the start of a process, and the whole of a short one."""
    gc.set_threshold(_OBJECTS_BETWEEN_RARE_COLLECTIONS)


def collect_as_usual() -> None:
    """For a process that runs on. What it has imported so far is never walked again."""
    gc.freeze()
    gc.set_threshold(*_USUAL)
