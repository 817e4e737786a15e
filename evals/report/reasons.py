"""Why a user turn failed, from the facts that its steps hold."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...envs import CallRecord, Info
from ...rewards import UserTurn
from .matches import Match, differing, nearest


def why_failed(turn: UserTurn, match: Match) -> str:
    """The environment's own reason, or else what the facts show."""
    end = turn.end
    if end.get("why"):
        return str(end["why"])
    if end.get("stop_reason") == "max_tokens":
        return "The model ran out of tokens before it had finished."
    if end.get("stop_reason") == "max_steps" and end["calls"]:
        return "The model was still making calls at the step limit."
    return _wrong_answer(end) if "answer" in end else _wrong_calls(turn, match)


def _wrong_answer(end: Info) -> str:
    if end["answer"] in ("", None):
        return "No answer could be read from the reply."
    if "gold" not in end:
        return "The answer was not accepted. The run did not store the gold."
    if end.get("answer_marked") is False:
        return "The reply does not mark its answer, and what was read from it does not match the gold."
    return "The answer does not match the gold."


def _wrong_calls(turn: UserTurn, match: Match) -> str:
    reference, calls = turn.reference, turn.calls
    errors = [f"{call['name'] or 'a call'} ({call['error']} error)" for call in calls if call["error"]]
    failed = f" Failed: {', '.join(dict.fromkeys(errors))}." if errors else ""
    if reference is None:
        return "The environment's check of the goal did not pass." + failed
    if not calls:
        return "The model made no call." if reference else "No call was needed, but the reply was not accepted."
    if not reference:
        return "The reference makes no call, and the model made some." + failed
    if match.unmade:
        spare = [call for position, call in enumerate(calls) if not match.accounts_for(position)]
        return " ".join(dict.fromkeys(_not_made(reference[index], spare) for index in match.unmade)) + failed
    if len(calls) > len(reference):
        return f"The model made {len(calls)} calls, where the reference makes {len(reference)}." + failed
    if turn.end.get("order_ok") is False:
        return "The reference's calls gave other results in this order, or from this state." + failed
    return "The reference's calls were made, but the outcome was not accepted." + failed


def _not_made(wanted: Mapping[str, Any], spare: Sequence[CallRecord]) -> str:
    if near := nearest(wanted, spare):
        return f"The call of {wanted['name']} differs from the reference's in {', '.join(differing(wanted, near))}."
    return f"A call of {wanted['name']} is missing."
