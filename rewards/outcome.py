"""outcome, 0 or 1: the episode succeeded."""

from collections.abc import Sequence

from ..envs import Info


def term(steps: Sequence[Info]) -> list[float]:
    return [float(step.get("success", False)) for step in steps]
