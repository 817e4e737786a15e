"""A group of stored episodes, as the page shows it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from ...envs import Episode, Message
from ...envs.matching import match_exactly, value_key
from ...envs.text import without_middle
from ...rewards import UserTurn, user_turns
from ..records import Record, episode_of

MAX_CHARS = 4000
_FORMULAS = {
    "per_step": "the standing in its group of the reward without the reward model, plus the weighted standings of its "
    "scores from this step on, each among the group's scores for the same step.",
    "pooled": "the standing in its group of the reward without the reward model, plus the weighted standings of its "
    "scores from this step on, each among all the group's scores.",
    "folded": "the standing in its group of the reward, with the mean of the reward model's scores for their sum.",
    "return_to_go": "the standing of the reward from this step on, among all the steps of the group.",
    "ppo": "the mean over its tokens of the reward to come less the critic's value, standardised over the batch.",
}


def show_group(group: Sequence[Record], config: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [_show(record, config["reward"]) | {"why": _why(record, group, config.get("algo", {}))} for record in group]


def _cut(text: Any) -> str:
    text = text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)
    return without_middle(text, MAX_CHARS, " [... {} characters ...] ")


def _written(call: Mapping[str, Any]) -> str:
    arguments = ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in call["arguments"].items())
    return _cut(f"{call['name']}({arguments})") if call["name"] else "(not readable)"


def _show(record: Record, reward: Mapping[str, Any]) -> dict[str, Any]:
    episode, score = episode_of(record), record.get("score") or {}
    before, replies = _split_messages(episode)
    steps = [
        step | {"before": [[own["role"], _cut(own["content"])] for own in asked], "text": _cut(reply["content"] or "")}
        for step, asked, reply in zip(_steps(episode, reward), before, replies, strict=False)
    ]
    for index, step in enumerate(steps):
        step["terms"] = [
            [name, values[index], reward["weights"].get(name) or 0.0]
            for name, values in score.get("by_step", {}).items()
            if values[index] or "state_ok" in episode.steps[index]
        ]
        step["reward"] = score["steps"][index] if score else None
        step["advantage"] = record["advantages"][index] if record.get("advantages") else None
    return {
        "task": episode.task_id,
        "success": episode.success,
        "failure": episode.failure and _cut(episode.failure),
        "stop": episode.steps[-1].get("stop_reason") if episode.steps else None,
        "reward": record.get("reward"),
        "terms": [[name, value, reward["weights"].get(name) or 0.0] for name, value in score.get("terms", {}).items()],
        "steps": steps,
    }


def _split_messages(episode: Episode) -> tuple[list[list[Message]], list[Message]]:
    """For each step what came before it, results aside, and its reply. A task's history may hold replies too."""
    places = [index for index, message in enumerate(episode.messages) if message["role"] == "assistant"]
    places = places[len(places) - len(episode.steps) :]
    spans = zip([0, *(place + 1 for place in places)], places, strict=False)
    before = [[own for own in episode.messages[start:end] if own["role"] != "tool"] for start, end in spans]
    return before, [episode.messages[place] for place in places]


def _steps(episode: Episode, reward: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for turn in user_turns(episode.steps):
        matched = match_exactly(turn.reference or (), turn.calls)
        marks = iter(_marks(turn, matched, reward["forgive_detours"]))
        reference = [[_written(call), index in matched.values()] for index, call in enumerate(turn.reference or ())]
        for step in turn.steps:
            scores = (
                step.get("trm", ()) if len(step.get("trm", ())) == len(step["calls"]) else [None] * len(step["calls"])
            )
            calls = [
                {"call": _written(call), "output": _cut(call["output"]), "error": call["error"], "trm": trm}
                | next(marks)
                for call, trm in zip(step["calls"], scores, strict=True)
            ]
            facts = {
                name: own for name, own in step.items() if name in ("format_ok", "state_ok", "order_ok", "changes")
            }
            if step is turn.end:
                facts |= {"reference": reference} if turn.reference is not None else {}
                facts |= {"answer": _cut(step["answer"])} if "answer" in step else {}
            yield {"calls": calls, **facts}


def _marks(turn: UserTurn, matched: Mapping[int, int], forgives: bool) -> Iterator[dict[str, str | None]]:
    """How each call stands to the reference, and the reference call that it is nearest to."""
    reference = turn.reference or ()
    counted = set(turn.without_detours(matched))
    unmade = [call for index, call in enumerate(reference) if index not in matched.values()]
    for index, call in enumerate(turn.calls):
        near = None
        if turn.reference is None:
            mark = None
        elif index in matched:
            mark = f"call {matched[index] + 1} of the reference's {len(reference)}"
        else:
            mark = "a detour, forgiven" if forgives and index not in counted else "not in the reference"
            if alike := [own for own in unmade if own["name"] == call["name"]]:
                near = min(alike, key=lambda own: len(_differing(own, call)))
                mark += f"; it differs in {', '.join(_differing(near, call))}"
        yield {"mark": mark and _cut(mark), "near": _written(near) if near else None}


def _differing(wanted: Mapping[str, Any], call: Mapping[str, Any]) -> list[str]:
    first, second = wanted["arguments"], call["arguments"]
    return [key for key in first | second if value_key(first.get(key, ...)) != value_key(second.get(key, ...))]


def _why(record: Record, group: Sequence[Record], algo: Mapping[str, Any]) -> str | None:
    if record["failure"] or not record.get("advantages"):
        return None
    played = [own for own in group if not own["failure"]]
    if algo.get("contested_only") and len({own["success"] for own in played}) < 2:
        return "No advantage: algo.contested_only leaves out a group that lacks a success or a failure."
    if not any(value for own in played for value in own["advantages"]):
        return "No advantage: the rewards of this group's episodes do not differ."
    name = "ppo" if algo.get("name") == "ppo" else algo.get("estimator") or "grpo"
    if name != "grpo":
        return f"A step's advantage is {_FORMULAS.get(name) or f'what {name} gives it.'}"
    totals = [own["reward"] for own in played]
    gap = f"{record['reward']:.3f} less the group's mean of {fmean(totals):.3f}"
    scale = f", over its deviation of {stdev(totals):.3f}" * algo.get("standardise", True)
    return f"Every step gets the episode's advantage: its reward of {gap}{scale}."
