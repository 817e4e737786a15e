"""step, any number: what the environment's own `step_reward` gave each step."""

from collections.abc import Sequence

from ..envs import Info


def term(steps: Sequence[Info]) -> list[float] | None:
    return [step["step_reward"] for step in steps] if all("step_reward" in step for step in steps) else None
