"""Which of an episode's calls a stateful world needed, found by replaying the episode without them."""

import dataclasses
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from .grading import Expectation
from .types import Call, CallRecord, Info
from .world import World

LONGEST_RUN = 16
_VALUE, _ABSENT = object(), object()

Place = tuple[Hashable, ...]


@dataclass(frozen=True)
class Shortfall:
    """What is wrong at the end of a user turn."""

    places: set[Place]  # Where the state differs from the goal.
    leftovers: set[Place]  # Those of them at which the goal has nothing.
    reads: Counter[Hashable]


def necessary_calls(world: World, expectations: Sequence[Expectation], steps: Sequence[Info]) -> list[bool]:
    """One verdict for each call. The world must be in the task's first state, and stays there."""
    calls = [(step["user_turn"], call) for step in steps for call in step["calls"]]
    expectations = expectations[: steps[-1]["user_turn"] + 1]
    # A call that failed changed nothing, and might succeed once others are gone.
    turns = [
        {index: call for index, (own, call) in enumerate(calls) if own == turn and not call["error"]}
        for turn in range(len(expectations))
    ]
    with world.rehearsal(world.snapshot()):
        start, revealing = world.snapshot(), set(_revealing(world, expectations, turns))
        # A call that only undid an earlier one is needed until that one is gone.
        while (kept := _survivors(world, expectations, turns)) != {index for own in turns for index in own}:
            turns = [{index: call for index, call in own.items() if index in kept} for own in turns]
            world.restore(start)
    return [index in kept or index in revealing for index in range(len(calls))]


def _survivors(world: World, expectations: Sequence[Expectation], turns: list[dict[int, CallRecord]]) -> set[int]:
    """From last to first, drop each call or run of calls without which no turn ends further from its goal."""
    before: dict[int, tuple[Any, Counter[Hashable]]] = {}
    for expected, calls in zip(expectations, turns, strict=True):
        reads: Counter[Hashable] = Counter()
        for index, call in calls.items():
            before[index] = world.snapshot(), reads
            reads = reads + _run(world, expected, [call])
    kept: list[list[int]] = [[] for _ in turns]

    def replay(turn: int, start: int, own: Sequence[int]) -> list[Shortfall]:
        """The episode as it was up to the call `start`, then the calls `own`, then what is kept of later turns."""
        state, reads = before[start]
        world.restore(state)
        found = []
        for number, indices in enumerate([own, *kept[turn + 1 :]], turn):
            reads = reads + _run(world, expectations[number], [turns[number][index] for index in indices])
            found.append(_shortfall(world, expectations[number], reads))
            reads = Counter()
        return found

    for turn in reversed(range(len(turns))):
        undecided = list(turns[turn])
        while undecided:
            reached = replay(turn, undecided[-1], [undecided[-1], *kept[turn]])
            for length in range(1, min(LONGEST_RUN, len(undecided)) + 1):
                pairs = zip(replay(turn, undecided[-length], kept[turn]), reached, strict=True)
                if all(_no_worse(new, old, alone=length == 1) for new, old in pairs):
                    del undecided[-length:]
                    break
            else:
                kept[turn].insert(0, undecided.pop())
    return {index for indices in kept for index in indices}


def _run(world: World, expected: Expectation, calls: Sequence[CallRecord]) -> Counter[Hashable]:
    """Run the calls again. Returns those of their results that the user asked for."""
    records = [world.run_call(Call(call["name"], call["arguments"])) for call in calls]
    wanted = set(map(world.comparable, expected.reads))
    results = (world.comparable(record) for record in records if not record["error"])
    return Counter(result for result in results if result in wanted)


def _shortfall(world: World, expected: Expectation, reads: Counter[Hashable]) -> Shortfall:
    if expected.turn.goal is not None:
        return Shortfall(set() if expected.turn.goal(world.snapshot()) else {()}, set(), Counter())
    found, goal = (
        dict(_facts(state if expected.only_navigates else world.goal_state(state)))
        for state in (world.snapshot(), expected.end)
    )
    places = {place for place in found.keys() | goal.keys() if found.get(place, _ABSENT) != goal.get(place, _ABSENT)}
    return Shortfall(places, places - goal.keys(), Counter(map(world.comparable, expected.reads)) - reads)


def _no_worse(new: Shortfall, old: Shortfall, *, alone: bool) -> bool:
    lost = new.places - old.places
    # Moving a file to a wrong name does clear its old place, but that is no progress.
    was_misplaced = alone and lost <= new.leftovers and bool(old.leftovers - new.leftovers)
    return new.reads <= old.reads and (not lost or was_misplaced)


def _facts(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """A state taken apart, so that it can be partly right. That an entry exists is a fact apart from its value."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, list | tuple):
        value = dict(enumerate(value))
    elif isinstance(value, Set):
        value = dict.fromkeys(value)
    yield place, isinstance(value, Mapping)
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _facts(item, (*place, key))
    else:
        yield (*place, _VALUE), value


def _revealing(world: World, expectations: Sequence[Expectation], turns: list[dict[int, CallRecord]]) -> Iterator[int]:
    """The first read to show each argument of the reference that the user had not given."""
    known = ""
    for expected, calls in zip(expectations, turns, strict=True):
        known += f"\n{expected.turn.user}"
        hidden = {
            value
            for call in expected.calls
            for key, value in call["arguments"].items()
            if isinstance(value, str) and re.search(r"\w", value) and value != world.bind(Call(call["name"])).get(key)
            if not _mentions(known, value)
        }
        for index, call in calls.items():
            # Results are JSON, in which a line break is spelled out.
            output = call["output"].replace("\\n", "\n")
            known += f"\n{output}"
            hidden = {value for value in hidden if value not in call["arguments"].values()}
            shown = {value for value in hidden if _mentions(output, value)}
            hidden -= shown
            if shown and not call["changed_state"]:
                yield index


def _mentions(text: str, value: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(value)}(?!\w)", text))
