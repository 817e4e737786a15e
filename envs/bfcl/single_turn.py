"""BFCL's verdict on the calls of one reply. Its own checker gives it: that compares values, and runs nothing."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from ..types import CallRecord, Task
from .release import MODEL, release


def decoded(calls: Sequence[CallRecord], any_call_counts: bool) -> list[CallRecord]:
    """One malformed call spoils a reply. But it cannot hide the others where the question is whether any was made."""
    whole = [call for call in calls if call["error"] != "syntax"]
    return whole if any_call_counts or len(whole) == len(calls) else []


def passes(task: Task, calls: Sequence[Mapping[str, Any]]) -> bool:
    """`calls` is empty for a reply that cannot be decoded."""
    setup = task.setup
    if setup["rule"] != "bfcl":
        return bool(calls) if setup["rule"] == "some_call" else not calls
    checker = release(setup["version"]).module("eval_checker.ast_eval.ast_checker")
    language = checker.Language.PYTHON if setup["version"] == "v4" else "Python"
    written = [{call["name"]: copy.deepcopy(call["arguments"])} for call in calls]
    try:
        verdict = checker.ast_checker(
            setup["functions"], written, setup["accepted"], language, setup["category"], MODEL
        )
    except (AttributeError, TypeError, ArithmeticError):  # It trips over some wrong values, such as text for an object.
        return False
    return bool(verdict["valid"])
