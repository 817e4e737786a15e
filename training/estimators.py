"""Estimators are pure functions from the scores of one group to an advantage for each step."""

import statistics
from collections.abc import Sequence

from ..rewards import Score

EPSILON = 1e-6


def centre(values: Sequence[float | None], *, standardise: bool = True) -> list[float]:
    """Each value less the mean, over the sample deviation if asked. A missing value plays no part, and gets 0."""
    present = [value for value in values if value is not None]
    # Equal rewards that were summed in another order differ by rounding, which must not become a signal.
    if len(present) < 2 or max(present) - min(present) <= 1e-12 * max(1.0, *map(abs, present)):
        return [0.0] * len(values)
    mean = statistics.fmean(present)
    scale = statistics.stdev(present) + EPSILON if standardise else 1.0
    return [0.0 if value is None else (value - mean) / scale for value in values]


def grpo(group: Sequence[Score | None], *, standardise: bool = True) -> list[list[float]]:
    """Every step of an episode gets the standing of the episode's total in its group."""
    standings = centre([score.total if score else None for score in group], standardise=standardise)
    return [[value] * len(score.steps) if score else [] for score, value in zip(group, standings, strict=True)]
