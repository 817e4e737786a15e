"""Our rewards for people with a training loop of their own."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium

from ..envs import Action, Episode, Info, Message
from ..envs.base import StepResult
from .reward import Reward, as_reward
from .trm import annotate
from .trm.scores import ScorerSource, scorer_for


class WithRewards(
    gymnasium.Wrapper[list[Message], Action, list[Message], Action], gymnasium.utils.RecordConstructorArgs
):
    """Replaces an environment's reward with a preset, a mapping of terms to weights, or a `Reward`.

    Rewards are paid when a user turn ends, and add up to the episode's total. The last step's `info["rewards"]`
    holds each unweighted term. The `trm` term needs `trm`: a reward model's folder or hub name, or a `CallScorer`.
    """

    def __init__(
        self,
        env: gymnasium.Env[list[Message], Action],
        reward: str | Mapping[str, float] | Reward = "procedural",
        trm: ScorerSource = None,
    ) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, reward=reward, trm=trm, _disable_deepcopy=True)
        gymnasium.Wrapper.__init__(self, env)
        self._reward = as_reward(reward)
        self._scorer = scorer_for(self._reward.weights, trm)
        self._episode = Episode("")
        self._paid = 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[list[Message], Info]:
        messages, info = self.env.reset(seed=seed, options=options)
        self._episode, self._paid = Episode(""), 0.0
        if self._scorer:
            self._episode = Episode(info["task_id"], *copy.deepcopy((info["tools"], messages)))
        return messages, info

    def step(self, action: Action) -> StepResult:
        messages, _, terminated, truncated, info = self.env.step(action)
        if self._scorer:
            reply = {"role": "assistant", "content": action if isinstance(action, str) else action.get("content")}
            self._episode.messages += [reply, *copy.deepcopy(messages)]
        steps = self._episode.steps
        steps.append(copy.deepcopy(info))
        if info["calls"] and not (terminated or truncated or "state_ok" in info):
            return messages, 0.0, False, False, info
        if info["calls"] and (terminated or truncated) and "stop_reason" not in info:
            # An inner wrapper, such as a time limit, cut the turn off before it could be judged.
            steps[-1] |= self.env.get_wrapper_attr("truncate")()[-1] | info
        if self._scorer:
            annotate([self._episode], self._scorer)
        score = self._reward(steps)
        due, self._paid = score.total - self._paid, score.total
        if terminated or truncated:
            info = info | {"rewards": score.terms}
        return messages, due, terminated, truncated, info
