"""Judging a user turn against its reference, which is replayed in the same world."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .errors import InputError
from .matching import call_key, match_exactly
from .types import Call, CallRecord, Info, Task, Turn
from .world import World

_ASKS = re.compile(r"[?\uff1f]|\b(?:please|tell me|let me know|specify|provide|need to know)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Expectation:
    """What a turn's reference does."""

    turn: Turn
    start: Any
    end: Any
    calls: list[CallRecord]
    reads: list[CallRecord]
    only_navigates: bool
    states: list[Any]  # The snapshot after each call.


def replay_references(world: World, task: Task) -> list[Expectation]:
    """One expectation per turn. The world must be in the task's first state, and stays there."""
    with world.rehearsal(world.snapshot()):
        return [_replay(world, turn, number) for number, turn in enumerate(task.turns, 1)]


def _replay(world: World, turn: Turn, number: int) -> Expectation:
    start = world.snapshot()
    calls, reads = [], []
    states: list[Any] = []
    for call in turn.reference:
        before = states[-1] if states else start
        record = world.run_call(call)
        if record["error"]:
            raise InputError(f"turn {number}: the reference call {call.name} fails with {record['output']}")
        calls.append(record)
        states.append(world.snapshot())
        if states[-1] == before and record["output"] != "null":
            reads.append(record)
    if turn.must_read is not None:
        asked = {call_key({"name": call.name, "arguments": world.bind(call)}) for call in turn.must_read}
        if not asked <= set(map(call_key, reads)):
            raise InputError(f"turn {number}: each must_read call must be one of the reference's reads")
        reads = [record for record in reads if call_key(record) in asked]
    end = world.snapshot()
    only_navigates = bool(calls) and not reads and not any(record["changed_state"] for record in calls)
    return Expectation(turn, start, end, calls, reads, only_navigates, states)


def judge_turn(world: World, expected: Expectation, calls: Sequence[CallRecord], reply: str | None) -> Info:
    """The facts that end a user turn. `reply` is None if a limit cut the turn off, which never passes."""
    if expected.turn.goal is not None:
        return {"state_ok": reply is not None and bool(world.goal_met(expected.turn.goal))}
    return {
        "reference": [{"name": call["name"], "arguments": call["arguments"]} for call in expected.calls],
        "state_ok": reply is not None and _goal_reached(world, expected, calls, reply),
        "order_ok": order_works(world, expected, calls),
    }


def mentions(text: str, words: str, flags: int = 0) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(words)}(?!\w)", text, flags))


def _goal_reached(world: World, expected: Expectation, calls: Sequence[CallRecord], reply: str) -> bool:
    if expected.turn.missing:
        named = any(mentions(reply, word, re.IGNORECASE) for word in expected.turn.missing)
        return named and bool(_ASKS.search(reply)) and not any(call["changed_state"] for call in calls)
    results = Counter(world.comparable(call) for call in calls if not call["error"])
    return _same_end(world, expected) and Counter(map(world.comparable, expected.reads)) <= results


def _same_end(world: World, expected: Expectation) -> bool:
    if expected.only_navigates:
        return bool(world.snapshot() == expected.end)
    return bool(world.goal_state(world.snapshot()) == world.goal_state(expected.end))


def order_works(world: World, expected: Expectation, calls: Sequence[CallRecord]) -> bool:
    """Whether the reference's calls were all made, in an order that gives the reference's results and state."""
    matches = match_exactly(expected.calls, calls)
    if len(matches) < len(expected.calls):
        return False
    with world.rehearsal(expected.start):
        for index in matches.values():
            wanted = expected.calls[index]
            replayed = world.run_call(Call(wanted["name"], wanted["arguments"]))
            if (replayed["error"] and not wanted["error"]) or world.comparable(replayed) != world.comparable(wanted):
                return False
        return _same_end(world, expected)


def check_task(world: World, task: Task) -> None:
    """Refuse a task whose reference or demonstration fails, or that doing nothing passes."""
    world.enter(task)
    if any(turn.reference for turn in task.turns) and world.snapshot() != world.snapshot():
        raise InputError("two copies of the state are not equal. Make it a dataclass, or write snapshot and restore")
    expectations = replay_references(world, task)
    if all(judge_turn(world, expected, [], "")["state_ok"] for expected in expectations):
        raise InputError("doing nothing passes this task")
    for number, expected in enumerate(expectations, 1):
        turn = expected.turn
        if turn.demonstration is None:
            if turn.goal is not None:
                return  # So the state in which the later turns begin is not known.
            continue
        if turn.goal is None:
            world.restore(expected.start)
        calls = [world.run_call(call) for call in turn.demonstration]
        if not judge_turn(world, expected, calls, " ".join(turn.missing) + "?")["state_ok"]:
            failed = "".join(f". {call['name']} fails with {call['output']}" for call in calls if call["error"])
            raise InputError(f"turn {number}: the demonstration does not reach the goal{failed}")
