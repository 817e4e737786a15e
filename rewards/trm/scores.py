"""trm, for each step from the mean score of its calls. A scorer first writes those into the steps' `info`."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import fmean

from ...envs import Episode, Info, InputError
from ..turns import user_turns

# Gives the scores of each step of each episode: one for each call, as a rule.
CallScorer = Callable[[Sequence[Episode]], list[list[list[float]]]]
ScorerSource = str | Path | CallScorer | None


def scorer_for(weights: Mapping[str, float], given: ScorerSource) -> CallScorer | None:
    """`given` may be a reward model's folder or hub name."""
    if weights.get("trm") and given is None:
        raise InputError("The trm term needs a reward model: give trm=FOLDER.")
    if isinstance(given, str | Path):
        from .model import ToolCallRewardModel

        return ToolCallRewardModel.load(str(given))
    return given


def annotate(episodes: Sequence[Episode], scorer: CallScorer) -> None:
    played = [episode for episode in episodes if not episode.failure]
    for episode, scores in zip(played, scorer(played), strict=True):
        for step, own in zip(episode.steps, scores, strict=True):
            step["trm"] = own


def step_scores(steps: Sequence[Info]) -> list[float | None]:
    """None for a step that has no score."""
    return [fmean(step["trm"]) if step.get("trm") else None for step in steps]


def mean_score(steps: Sequence[Info]) -> float:
    """0 for an episode without a call."""
    return fmean([score for step in steps for score in step["trm"]] or [0.0])


def term(steps: Sequence[Info], *, charge_useless_calls: bool = True) -> list[float] | None:
    if not all("trm" in step for step in steps):
        return None
    if not charge_useless_calls:
        return [score or 0.0 for score in step_scores(steps)]
    return [value for turn in user_turns(steps) for value in _net_payments(turn.steps)]


def _net_payments(steps: Sequence[Info]) -> list[float]:
    """No learned score is 0, so plain scores would pay for any further call. One under a half is charged instead."""
    balances = accumulate((0.0 if score is None else 2 * score - 1 for score in step_scores(steps)), initial=0.0)
    # A debt is never collected, or not trying would beat trying and failing.
    return [max(0.0, after) - max(0.0, before) for before, after in pairwise(balances)]
