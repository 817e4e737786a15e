"""BFCL's categories, their fixed split, and the figures that it sums them into."""

import hashlib
from collections.abc import Mapping, Sequence
from statistics import fmean

from ..errors import InputError, unknown
from ..types import Task

MULTI_TURN = ("multi_turn_base", "multi_turn_miss_func", "multi_turn_miss_param", "multi_turn_long_context")
NON_LIVE = ("simple_python", "multiple", "parallel", "parallel_multiple", "irrelevance")
_LIVE_CALLS = ("live_simple", "live_multiple", "live_parallel", "live_parallel_multiple")
LIVE = (*_LIVE_CALLS, "live_irrelevance", "live_relevance")
SINGLE_TURN = (*NON_LIVE, *LIVE)
_GROUPS = {"multi_turn": MULTI_TURN, "single_turn": SINGLE_TURN, "non_live": NON_LIVE, "live": LIVE}
_ALIASES = {"simple": "simple_python", "relevance": "live_relevance"} | {
    name.removeprefix("multi_turn_"): name for name in MULTI_TURN
}
_SHARES = {"test": range(2), "validation": range(2, 3), "train": range(3, 10), "all": range(10)}


def named(category: str, within: Sequence[str]) -> Sequence[str]:
    """The categories that a name stands for. They must be among those that the environment plays."""
    name = _ALIASES.get(category.lower(), category.lower())
    found = _GROUPS.get(name, (name,))
    if not set(found) <= {*MULTI_TURN, *SINGLE_TURN}:
        raise unknown("category", category, [*within, *(key for key, own in _GROUPS.items() if own[0] in within)])
    if found[0] not in within:
        other = "ToolBFCL-v0 (env=bfcl)" if found[0] in MULTI_TURN else "ToolCall-v0 (env=toolcall)"
        raise InputError(f"The category {category} belongs to {other}.")
    return found


def category_of(task_id: str) -> str:
    name = task_id.rpartition("_")[0]
    return "simple_python" if name == "simple" else name


def file_name(category: str, version: str) -> str:
    return "simple" if (category, version) == ("simple_python", "v3") else category


def family_of(task_id: str) -> str:
    """The four variants of a multi-turn task are one family. Any other task is its own."""
    own = task_id.rpartition("/")[2]
    return own.rpartition("_")[2] + "/multi_turn" if category_of(own) in MULTI_TURN else task_id


def in_split(tasks: Sequence[Task], split: str | None) -> list[Task]:
    """Of one category's tasks, a fifth for `test`, a tenth for `validation` and the rest for `train`.

    Tasks that are alike stay on one side, in both releases: a family, or single turns with the same request.
    """
    if (split := split or "all") not in _SHARES:
        raise unknown("split", split, _SHARES)

    def digest(text: str) -> int:
        return int.from_bytes(hashlib.sha256(text.encode()).digest())

    if tasks[0].setup["category"] not in MULTI_TURN:
        return [task for task in tasks if digest(task.turns[0].user.strip().lower()) % 10 in _SHARES[split]]
    ranked = sorted((task.id for task in tasks), key=lambda task_id: digest(family_of(task_id)))
    chosen = {task_id for rank, task_id in enumerate(ranked) if rank * 10 // len(ranked) in _SHARES[split]}
    return [task for task in tasks if task.id in chosen]


def overall(scored: Mapping[str, tuple[float, int]], version: str) -> dict[str, float]:
    """The leaderboard's figures for which every category is at hand, from each one's accuracy and size.

    Its non-live and total figures need Java and JavaScript, so they never are.
    """
    live = LIVE if version == "v3" else _LIVE_CALLS
    sums = {"multi_turn": MULTI_TURN, "live": live, "irrelevance": ("irrelevance", "live_irrelevance")}
    return {
        name: fmean([scored[part][0] for part in parts], [scored[part][1] if name == "live" else 1 for part in parts])
        for name, parts in sums.items()
        if scored.keys() >= set(parts)
    }
