"""What each call of a user turn achieved, and how much of the turn's goal has been reached."""

import dataclasses
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

from .changes import compared_fields
from .grading import Expectation
from .matching import call_key, match_exactly
from .shortfall import ABSENT, VALUE, Place, facts_of
from .types import CallRecord, Info
from .world import World


class Tracker(ABC):
    """Follows one user turn. `share` is the part of its goal that has been reached, less any damage: -1 to 1."""

    share = 0.0

    @abstractmethod
    def add(self, call: CallRecord) -> None:
        """Take note of a call that has just run."""

    def achievements(self, verdict: Info) -> Info:
        """Facts for the turn's last step, given those of `judge`.

        `needed` is the number of things that the calls had to achieve. `achieved` lists, for each call, the indices of
        those that it was the first to achieve.
        """
        return {}


class GoalTracker(Tracker):
    """For a turn whose goal is a predicate, which is met wholly or not at all."""

    def __init__(self, world: World, goal: Any) -> None:
        self._world, self._goal = world, goal
        self._was_met = bool(world.goal_met(goal))

    def add(self, call: CallRecord) -> None:
        if not call["error"]:
            self.share = float(bool(self._world.goal_met(self._goal)) - self._was_met)


class ReferenceTracker(Tracker):
    """For a turn with a reference. The goal is the facts that the reference changes, and the reads that were asked for.

    A call achieves a call of the reference if it has the same effect, however it is worded.
    """

    def __init__(self, world: World, expected: Expectation) -> None:
        self._world, self._expected = world, expected
        self._goal = self._since_start(expected.end)
        self._route = [self._since_start(state) for state in expected.states]
        self._reads = Counter(self._result(call) for call in expected.reads if not call["changed_state"])
        self._state = world.snapshot()
        # What an earlier turn got wrong is neither charged again, nor paid for when it is mended.
        self._inherited = self._since_start(self._state)
        self._held_at_start = self._count(self._inherited, Counter())[0]
        self._results: Counter[Hashable] = Counter()
        self._calls: list[CallRecord] = []
        self._effects: list[object] = []
        self._held = 0
        # Before each call and after the last: the highest share so far, and the most facts of the goal that held.
        self._peaks = [(0.0, 0)]

    def add(self, call: CallRecord) -> None:
        before, self._state = self._state, self._world.snapshot()
        self._calls.append(call)
        self._effects.append(self._effect(call, before, self._state))
        self._results[self._result(call)] += 1
        held, damaged = self._count(self._since_start(self._state), self._results)
        self._held = held - self._held_at_start
        self.share = max(-1.0, (self._held - damaged) / max(1, len(self._goal) + self._reads.total()))
        self._peaks.append((max(self._peaks[-1][0], self.share), max(self._peaks[-1][1], self._held)))

    def achievements(self, verdict: Info) -> Info:
        wanted = dict(enumerate(self._needed_effects()))
        needed = len(wanted)
        # Where the state numbers its entries, the same change has other facts in another order that also works.
        same_text = match_exactly(self._expected.calls, self._calls) if verdict.get("order_ok") else {}
        achieved = []
        for position, (call, effect) in enumerate(zip(self._calls, self._effects, strict=True)):
            index = next((index for index, other in wanted.items() if other == effect), None)
            if index is None and call["changed_state"]:
                index = same_text.get(position)
            # A `cd` or a look-up that led nowhere, or a change that was undone, achieved nothing.
            share, held = self._peaks[position]
            led_on = self._peaks[-1][0] > share and self._held > held
            helped = led_on or (verdict["state_ok"] and call["changed_state"])
            achieved.append([index] if helped and index is not None and wanted.pop(index, None) else [])
        return {"needed": needed, "achieved": achieved}

    def _needed_effects(self) -> list[object]:
        """Those of the reference's calls, up to the last one that brings the goal nearer."""
        expected, unread, count = self._expected, self._reads.copy(), 0
        for number, call in enumerate(expected.calls, 1):
            if call["changed_state"] or expected.only_navigates or unread[self._result(call)] > 0:
                count = number
            unread[self._result(call)] -= 1
        steps = zip(expected.calls[:count], [expected.start, *expected.states], expected.states, strict=False)
        return [self._effect(*step) for step in steps]

    def _effect(self, call: CallRecord, before: Any, after: Any) -> object:
        if call["changed_state"]:
            before, after = self._world.goal_state(before), self._world.goal_state(after)
        if changes := changed_facts(before, after):
            return {place: new for place, (_, new) in changes.items()}
        return (call_key(call) if call["output"] == "null" else self._result(call),)

    def _result(self, call: CallRecord) -> Hashable:
        return (call["error"], call["output"]) if call["error"] else self._world.comparable(call)

    def _since_start(self, state: Any) -> dict[Place, tuple[Any, Any]]:
        if self._expected.only_navigates:
            return changed_facts(self._expected.start, state)
        return changed_facts(self._world.goal_state(self._expected.start), self._world.goal_state(state))

    def _count(self, changes: Mapping[Place, tuple[Any, Any]], results: Counter[Hashable]) -> tuple[int, int]:
        """The number of the goal's facts that hold, and the number of facts that are damaged."""
        goal = self._goal
        present = [new for _, new in changes.values()]
        lacking = [new for place, (_, new) in goal.items() if place[-1:] == (VALUE,) and new and new not in present]
        # Deleting what was to be moved is no part of moving it.
        gone = (place for place, (old, new) in changes.items() if new is ABSENT and old in lacking)
        lost = {place[:-1] for place in gone if place[-1:] == (VALUE,)}
        held, damaged = (self._reads & results).total(), 0
        for place, change in changes.items():
            is_lost = place in lost or (place[-1:] == (VALUE,) and place[:-1] in lost)
            if goal.get(place) == change and not is_lost:
                held += 1
            elif place not in self._inherited:
                is_stray = all(passed.get(place) != change for passed in self._route)
                # A wrong value does no harm where it replaces one that was to go.
                damaged += is_lost or (is_stray and (place not in goal or change[0] is ABSENT))
        return held, damaged


def changed_facts(before: Any, after: Any, place: Place = ()) -> dict[Place, tuple[Any, Any]]:
    """The old and the new value of each fact that differs. Parts that are equal are not taken apart."""
    if before is after or before == after:
        return {}
    before, after = (compared_fields(side) if dataclasses.is_dataclass(side) else side for side in (before, after))
    if isinstance(before, Mapping) and isinstance(after, Mapping):
        parts = (changed_facts(before.get(k, ABSENT), after.get(k, ABSENT), (*place, k)) for k in {**before, **after})
        return {where: change for part in parts for where, change in part.items()}
    old, new = ({} if side is ABSENT else dict(facts_of(side, place)) for side in (before, after))
    pairs = ((where, (old.get(where, ABSENT), new.get(where, ABSENT))) for where in old | new)
    return {where: pair for where, pair in pairs if pair[0] != pair[1]}
