"""Supervised warm-up. A model that makes no calls earns no reward, and so gives RL nothing to work with."""

import math

from ..agents.chat import Chat
from ..agents.trace import Trace
from ..envs import InputError, play_reference
from .config import TrainConfig
from .data import Data, draws
from .learner import Learner

DEFAULT_EPISODES = 288


class Warmup:
    def __init__(self, config: TrainConfig, data: Data, chat: Chat, max_tokens: int) -> None:
        self._config, self._suite, self._chat = config, data.train, chat
        with data.train.make_env() as env:
            tools = env.reset(options={"task_id": data.train.tasks.ids[0]})[1]["tools"]
        self._transcripts = []
        for transcript in data.transcripts:
            with transcript.row.blamed():
                own_tools = tools if transcript.tools is None else transcript.tools
                trace = chat.transcript(transcript.messages(chat.call_format), own_tools)
                if len(trace.ids) > max_tokens:
                    raise InputError(f"this transcript has {len(trace.ids)} tokens, and the limit is {max_tokens}")
            self._transcripts.append(trace)
        # A task with a goal function has no route to show.
        hidden = {task.id for task in data.train.tasks.sample() if task.turns[0].goal}
        self._task_ids = [task_id for task_id in data.train.tasks.ids if task_id not in hidden]
        self.size = len(self._transcripts or self._task_ids)

    def example(self, index: int) -> Trace:
        if self._transcripts:
            return self._transcripts[index]
        if not self._task_ids:
            raise InputError("No task has a reference to warm up on. Give warmup.transcripts=FILE.")
        with self._suite.make_env() as env:
            episode = play_reference(env, self._task_ids[index], demonstrate=True)
        limit = self._config.sampling.max_result_tokens
        return self._chat.transcript(self._chat.shorten_results(episode.messages, limit), episode.tools)

    def step_count(self, episodes: int) -> int:
        return math.ceil(episodes / self._config.warmup.batch_size)

    def step(self, learner: Learner, step: int, episodes: int) -> dict[str, float]:
        """Update number `step`, from 0, of a warm-up on so many episodes. The rate falls in a line."""
        options = self._config.warmup
        assert options.lr is not None
        start = step * options.batch_size
        count = min(options.batch_size, episodes - start)
        traces = [self.example(i) for i in draws(max(1, self.size), f"{self._config.seed}/warmup", start, count)]
        learner.set_lr(options.lr * (1 - step / self.step_count(episodes)))
        loss = learner.backward(traces, lambda _batch, logprobs: -logprobs)
        return ({"loss": loss} if math.isfinite(loss) else {}) | learner.step()
