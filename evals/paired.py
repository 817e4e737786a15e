"""The difference between two sides that met the same tasks, each over one or several seeds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]
_DRAWS_AT_ONCE = 250


@dataclass(frozen=True)
class Difference:
    a: float
    b: float
    difference: float  # B less A.
    interval: tuple[float, float]
    p_value: float


def paired_difference(
    a: Values,
    b: Values,
    draws: int = 10_000,
    seed: int = 0,
    *,
    same_seeds: bool = False,
    families: Sequence[str] | None = None,
) -> Difference:
    """Each side has a row for each seed and a column for each task. With `same_seeds`, the rows are paired too.

    The 95% interval is a bootstrap over tasks. The two-sided p-value is from swapping the sides of random tasks, a tie
    counting half. The noise between seeds is added to the draws of both. A family's tasks are drawn as one.
    """
    rng = np.random.default_rng(seed)
    by_task = b.mean(0) - a.mean(0)
    observed, size = float(by_task.mean()), len(by_task)
    family = np.unique(families or np.arange(size), return_inverse=True)[1]
    # Families with equal differences are counted together, so that a draw costs little however many there are.
    table = np.stack([np.bincount(family, by_task).round(12), np.bincount(family)])
    (values, sizes), counts = np.unique(table, axis=1, return_counts=True)
    resampled, swapped = [], []
    for start in range(0, draws, _DRAWS_AT_ONCE):
        batch = min(_DRAWS_AT_ONCE, draws - start)
        drawn = rng.multinomial(counts.sum(), counts / counts.sum(), batch)
        resampled.append(drawn @ values / (drawn @ sizes))
        swapped.append((2 * rng.binomial(counts, 0.5, (batch, len(counts))) - counts) @ values / size)
    noise = _seed_noise([b - a] if same_seeds else [a, b], draws, rng)
    low, high = np.quantile(np.concatenate(resampled) + noise, [0.025, 0.975])
    excess = np.abs(np.concatenate(swapped) + noise) - abs(observed)
    as_far = (excess > 1e-9).sum() + (np.abs(excess) <= 1e-9).sum() / 2
    p_value = 1.0 if abs(observed) <= 1e-9 else float((as_far + 1) / (draws + 1))
    return Difference(float(a.mean()), float(b.mean()), observed, (float(low), float(high)), p_value)


def _seed_noise(tables: list[Values], draws: int, rng: np.random.Generator) -> Values:
    """How far the difference would move with other seeds, beyond what drawing other tasks shows already.

    A few seeds tell their spread only roughly, hence Student's t. A side with one run is taken to spread as the other.
    """
    sides = [side for side in tables if len(side) > 1]
    if not sides:
        return np.zeros(draws)
    spreads = []
    for side in sides:
        residuals = side - side.mean(0) - side.mean(1, keepdims=True) + side.mean()
        chance = np.square(residuals).sum() / (len(side) - 1) / max(1, side.shape[1] - 1) / side.shape[1]
        # Taking off all of it would often leave no spread by luck, and equal policies would differ too often.
        spreads.append(side.mean(1).var(ddof=1) - chance / 2)
    variance = max(0.0, sum(spread / len(own) for spread, own in zip(spreads * 2, tables, strict=False)))
    return np.asarray(np.sqrt(variance) * rng.standard_t(sum(len(side) - 1 for side in sides), draws))
