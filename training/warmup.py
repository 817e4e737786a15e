"""Supervised warm-up. A model that makes no calls earns no reward, and so gives RL nothing to work with."""

import math
from functools import partial

from ..agents.chat import Chat
from ..agents.trace import Trace
from ..envs import InputError, TaskSet, play_reference
from ..envs.tasks import draws
from .config import TrainConfig
from .data import Data
from .learner import Learner


class Warmup:
    def __init__(self, config: TrainConfig, data: Data, chat: Chat, max_tokens: int) -> None:
        self._config, self._suite, self._chat = config, data.demonstrations, chat
        with data.train.make_env() as env:
            messages, info = env.reset(options={"task_id": data.train.tasks.ids[0]})
            tools, self._opening = info["tools"], chat.prompt(messages, info["tools"], env.tool_listing)
        self._transcripts = []
        for transcript in data.transcripts:
            with transcript.row.blamed():
                if transcript.tools is None and config.env.parts:
                    raise InputError('in a mix of environments, a transcript needs its "tools"')
                own_tools = tools if transcript.tools is None else transcript.tools
                trace = chat.transcript(transcript.messages(chat.call_format), own_tools, env.tool_listing)
                if len(trace.ids) > max_tokens:
                    raise InputError(f"this transcript has {len(trace.ids)} tokens, and the limit is {max_tokens}")
            self._transcripts.append(trace)
        self.size = len(self._transcripts or self._suite.tasks)

    def first(self) -> Trace:
        """Or only a prompt, if there is nothing to warm up on."""
        if not self.size:
            return Trace(self._opening)
        return self._transcripts[0] if self._transcripts else self._demonstrate(self._tasks().ids[0])

    def _tasks(self) -> TaskSet:
        if not self._suite.tasks:
            raise InputError(
                "No task has a reference or a demonstration to warm up on. "
                "Give warmup.transcripts=FILE, or warmup.episodes=0."
            )
        return self._suite.tasks

    def _demonstrate(self, task_id: str) -> Trace:
        with self._suite.make_env() as env:
            episode = play_reference(env, task_id, demonstrate=True)
        limit = self._config.sampling.max_result_tokens
        messages = self._chat.shorten_results(episode.messages, limit)
        return self._chat.transcript(messages, episode.tools, env.tool_listing, episode.start)

    def _draw(self, start: int, count: int) -> list[Trace]:
        seed = f"{self._config.seed}/warmup"
        if self._transcripts:
            return [self._transcripts[index] for index in draws(self.size, seed, start, count)]
        return [self._demonstrate(task_id) for task_id in self._tasks().draw(seed, start, count)]

    def step_count(self, episodes: int) -> int:
        assert self._config.warmup.batch_size
        return math.ceil(episodes / self._config.warmup.batch_size)

    def step(self, learner: Learner, step: int, episodes: int) -> dict[str, float]:
        """Update number `step`, from 0, of a warm-up on so many episodes. The rate falls in a line."""
        options = self._config.warmup
        assert options.lr is not None and options.batch_size
        start = step * options.batch_size
        traces = learner.policy.ranks.first(partial(self._draw, start, min(options.batch_size, episodes - start)))
        learner.set_lr(options.lr * (1 - step / self.step_count(episodes)))
        loss = learner.backward(traces, lambda _batch, logprobs: -logprobs)
        return ({"loss": loss} if math.isfinite(loss) else {}) | learner.step()
