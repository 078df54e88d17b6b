"""How long to wait after failures."""

import random


def backoff_seconds(failures: int, first: float = 0.1, longest: float = 30.0) -> float:
    """Doubles with each failure. The jitter keeps many callers from returning at once."""
    return min(first * 2.0 ** min(failures - 1, 30), longest) * random.uniform(0.75, 1.0)
