"""What the terms share: user turns, and the rule for detours."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..envs import CallRecord, Info

# A term gives one number per step, or None if the task cannot feed it.
Term = Callable[[Sequence[Info]], Sequence[float] | None]


@dataclass(frozen=True)
class UserTurn:
    steps: Sequence[Info]

    @property
    def end(self) -> Info:
        return self.steps[-1]

    @property
    def calls(self) -> list[CallRecord]:
        return [call for step in self.steps for call in step["calls"]]

    @property
    def reference(self) -> Sequence[Mapping[str, Any]] | None:
        return self.end.get("reference")

    def without_detours(self, matched: Container[int]) -> list[int]:
        """The positions of the calls that count. Unmatched calls that changed nothing are free, up to a point."""
        calls = self.calls
        detours = [index for index, call in enumerate(calls) if index not in matched and not call["changed_state"]]
        free = set(detours[: len(self.reference or ()) + 2])
        return [index for index in range(len(calls)) if index not in free]


def per_turn(score: Callable[[UserTurn], float | None]) -> Term:
    """A term from a score for one user turn. It lands on the turn's last step, divided by the task's turns."""

    def term(steps: Sequence[Info]) -> list[float] | None:
        values = [0.0] * len(steps)
        start = 0
        for index, step in enumerate(steps):
            if index + 1 == len(steps) or steps[index + 1]["user_turn"] != step["user_turn"]:
                value = score(UserTurn(steps[start : index + 1]))
                if value is None:
                    return None
                values[index] = value / step["user_turns"]
                start = index + 1
        return values

    return term
