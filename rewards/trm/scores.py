"""trm, 0 to 1 for each step, from the scores of its calls. A scorer first writes those into the steps' `info`."""

from collections.abc import Callable, Mapping, Sequence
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


def term(steps: Sequence[Info], *, discount_padding: bool) -> list[float] | None:
    """No learned score is 0, so their plain sum would pay for every further call, however useless."""
    if not all("trm" in step for step in steps):
        return None
    values = []
    for turn in user_turns(steps):
        share = mean_score(turn.steps) if discount_padding else 1.0
        values += [share * (score or 0.0) for score in step_scores(turn.steps)]
    return values
