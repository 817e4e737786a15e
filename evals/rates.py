"""Success with its interval, pass@k and pass^k, from the outcomes of each task's samples."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import Any

_Z = NormalDist().inv_cdf(0.975)


def rates(tasks: Sequence[Sequence[bool]], families: Sequence[str] | None = None) -> dict[str, Any]:
    """Every task weighs the same. For a k, those with fewer samples are left out."""
    most = max(map(len, tasks))
    found: dict[str, Any] = {"success": fmean(map(fmean, tasks)), "success_interval": interval(tasks, families)}
    for k in sorted({*(2**power for power in range(most.bit_length())), most}):
        counts = [(len(own), sum(own)) for own in tasks if len(own) >= k]
        found[f"pass@{k}"] = fmean(1 - math.comb(n - passed, k) / math.comb(n, k) for n, passed in counts)
        found[f"pass^{k}"] = fmean(math.comb(passed, k) / math.comb(n, k) for n, passed in counts)
    return found


def interval(tasks: Sequence[Sequence[bool]], families: Sequence[str] | None = None) -> list[float]:
    """Wilson's 95% interval. The episodes of a task, or of a family, count for as much as their spread allows."""
    share = fmean(map(fmean, tasks))
    gaps: dict[object, float] = {}
    for family, own in zip(families or range(len(tasks)), tasks, strict=True):
        gaps[family] = gaps.get(family, 0.0) + (fmean(own) - share) / len(tasks)
    size = float(len(gaps))
    if len(gaps) > 1 and (spread := math.fsum(gap**2 for gap in gaps.values()) * size / (size - 1)) > 1e-15:
        size = min(max(size, share * (1 - share) / spread), sum(map(len, tasks)))
    margin = _Z * math.sqrt(share * (1 - share) / size + (_Z / size / 2) ** 2)
    centre, scale = share + _Z**2 / size / 2, 1 + _Z**2 / size
    return [max(0.0, min(share, (centre - margin) / scale)), min(1.0, max(share, (centre + margin) / scale))]
