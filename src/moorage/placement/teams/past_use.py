"""A team's past use: what it has borrowed, as an average in which the past counts for less and less.

It is one number for each team, brought up to date from a sample every few minutes.
"""

HALF_LIFE_HOURS = 24.0

_SAMPLES_IN_A_HALF_LIFE = 288
_NEGLIGIBLE_GPUS = 0.01


def sample_seconds(half_life_seconds: float) -> float:
    """The time between two samples: five minutes, for a half-life of a day."""
    return max(half_life_seconds / _SAMPLES_IN_A_HALF_LIFE, 1)


def averaged(past_gpus: float, borrowed_gpus: float, seconds: float, half_life_seconds: float) -> float:
    """The average after `seconds` more, in which the team is taken to have borrowed what it does now."""
    kept: float = 0.5 ** (max(seconds, 0) / half_life_seconds)
    gpus = kept * past_gpus + (1 - kept) * borrowed_gpus
    return round(gpus, 6) if borrowed_gpus or gpus >= _NEGLIGIBLE_GPUS else 0.0
