"""A training run from its first evaluation to its last."""

import gc
import logging
import time
from collections.abc import Callable
from typing import Any

from ..agents.chat import Chat
from ..agents.policy import Policy
from ..agents.trace import Rollout
from ..envs import InputError
from ..envs.errors import BackendError
from ..evals.actor import Actor
from ..evals.build import Suite
from ..evals.display import conversation, progress
from ..evals.metrics import Outage, headline, own_metrics
from ..evals.run_folder import RunFolder
from ..rewards import Reward
from .checkpoints import Checkpoints, Progress, new_folder, save_adapters, save_model
from .config import TrainConfig
from .data import Data
from .interrupts import stopping_together, uninterrupted
from .learner import Learner, make_trainable
from .recipes import recipe_for
from .reinforce import Reinforcer
from .report import print_results
from .trm.during_rl import CallRewards
from .warmup import Warmup

logger = logging.getLogger(__name__)


class Trainer:
    """Each stage does nothing if `state` says that it is done, so that resuming is running again."""

    folder: RunFolder
    _stop_if_asked: Callable[[], None]

    def __init__(
        self, config: TrainConfig, data: Data, reward: Reward, chat: Chat, policy: Policy, state: Progress
    ) -> None:
        self.config, self.data, self.reward, self.chat, self.policy = config, data, reward, chat, policy
        self.state, self.ranks = state, policy.ranks
        self.actor = Actor(config, chat, policy, shares_gpu=True)
        self.warmup = Warmup(config, data, chat, self.actor.agent.limits.max_episode_tokens)
        self.learner = Learner(self.policy, self.config.learner)
        self.reference: Policy | None = None
        self.calls = CallRewards(config, data.train, state.provenance, self.ranks)
        self._loop: Reinforcer | None = None
        self._restored: dict[str, Any] = {}

    def restore(self, saved: dict[str, Any]) -> None:
        self.learner.load_state_dict(saved)
        self.actor.follow(self.policy)
        self._restored = {name: saved[name] for name in ("critic", "trm") if name in saved}

    def keep_reference(self, stored: Policy | None = None) -> None:
        """The model as it was before RL, which is now unless that is `stored`."""
        if self.config.algo.kl and self.policy.adapters:
            self.reference = self.policy.without_adapters()
        elif self.config.algo.kl:
            self.reference = stored or self.policy.frozen_copy()
            self.reference.model.requires_grad_(False)
            self.reference.shard(self.ranks)

    def run(self, folder: RunFolder) -> None:
        self.folder = folder
        try:
            with stopping_together(self.ranks) as self._stop_if_asked:
                self._evaluate_base()
                self._warm_up()
                self._enter_rl()
                self._reinforce()
                self._finish()
        except (KeyboardInterrupt, Outage, InputError, BackendError):
            # None of these leaves an update half done.
            logger.info("Saving. Continue with resume=%s", folder.path)
            self._save()
            raise

    def _evaluate_base(self) -> None:
        if self.state.warmup_episodes is not None:
            return
        episodes = self._warmup_size()
        rollouts = self._evaluate(self.data.test, self.config.eval.limit, "Testing the base model")
        with uninterrupted():
            self.state.results["success_base"] = self._record("base", rollouts)
            self.state.warmup_episodes = episodes

    def _warmup_size(self) -> int:
        if self.config.warmup.episodes is not None:
            return self.config.warmup.episodes
        if self.data.transcripts or not self.warmup.size:
            return self.warmup.size
        trials = self._evaluate(self.data.train, 8, "Trying the model's calls")
        working = sum(any(not call["error"] for call in trial.episode.calls) for trial in trials)
        needed = working <= len(trials) / 2
        episodes = recipe_for(self.config).warmup_episodes
        verdict = f"it is warmed up on {episodes} references" if needed else "it needs no warm-up"
        logger.info("The model made a working call on %d of %d training tasks, so %s.", working, len(trials), verdict)
        return episodes if needed else 0

    def _warm_up(self) -> None:
        state, episodes = self.state, self.state.warmup_episodes or 0
        total = self.warmup.step_count(episodes)
        if state.warmup_step < total:
            self.actor.follow(self.policy)
        with progress("Warming up", total, state.warmup_step) as advance:
            while state.warmup_step < total:
                self._stop_if_asked()
                with uninterrupted():
                    started = time.perf_counter()
                    metrics = self.warmup.step(self.learner, state.warmup_step, episodes)
                    state.warmup_step += 1
                    self.folder.log("warmup", state.warmup_step, metrics | {"time/step": time.perf_counter() - started})
                left = advance()
                if state.warmup_step % max(1, total // 4) == 0:
                    logger.info("Warm-up %d/%d  loss %.3f  %s", state.warmup_step, total, metrics.get("loss", 0), left)
                if state.warmup_step % (10 * self.config.save_every) == 0:
                    self._save()

    def _enter_rl(self) -> None:
        if self.state.in_rl:
            return
        warmed = self.state.warmup_step > 0
        rollouts = self._evaluate(self.data.test, self.config.eval.limit, "Testing the warmed model") if warmed else []
        with uninterrupted():
            results = self.state.results
            results["success_before_rl"] = self._record("before_rl", rollouts) if warmed else results["success_base"]
            with new_folder(self.folder.path / "reference", self.ranks) as partial:
                save_model(partial, self.policy, self.chat.tokenizer)
            if self.policy.adapters:  # Those of the warm-up become part of the base, which is the reference.
                self.policy = make_trainable(
                    self.policy.frozen_copy(), self.config.learner, self.ranks, self.config.seed
                )
            self.keep_reference()
            self.state.in_rl = True
            self.learner = Learner(self.policy, self.config.learner)
            self.actor.follow(self.policy)
            gc.unfreeze()  # vLLM freezes the heap, which would keep a replaced model for good.
            gc.collect()
            self._save()

    def _reinforce(self) -> None:
        state, config = self.state, self.config
        assert config.steps is not None
        if state.step < config.steps:
            self.calls.prepare(self.folder.path, self.actor.play)
            self._loop = Reinforcer(
                config, self.data.train, self.reward, self.actor, self.learner, self.reference, self.calls
            )
            self._loop.load_state_dict(self._restored)
            self._restored = {}
        with progress(config.algo.name.upper(), config.steps, state.step) as advance:
            while True:
                due = state.step % config.save_every == 0 or state.step == config.steps
                if state.step == config.steps:
                    self.calls.save(self.folder.path)
                if due and state.validated_step < state.step:
                    self._validate_and_save()
                if state.step >= config.steps:
                    return
                assert self._loop
                self._stop_if_asked()
                metrics = self._step(self._loop)
                logger.info(
                    "Step %d/%d  success %3.0f%%  reward %.2f  calls %.1f  entropy %.3f  %.0f s  %s",
                    *(state.step, config.steps, 100 * metrics["success"], metrics["reward"], metrics["calls"]),
                    *(metrics["entropy"], metrics["time/step"], advance()),
                )
                if not metrics["calls"]:
                    logger.warning("The model made no call. Look at dry_run=true, or raise warmup.episodes.")
                if not metrics["groups_with_signal"]:
                    logger.warning("This step gave no gradient: no group's episodes differ enough to learn from.")

    def _step(self, loop: Reinforcer) -> dict[str, float]:
        batch = loop.gather(self.state.step)
        with uninterrupted():
            metrics = loop.learn(self.state.step, batch)
            self.state.step += 1
            self.folder.write_episodes(f"train-{self.state.step:06d}", batch.rollouts, batch.scores, batch.extras)
            self.folder.log("train", self.state.step, metrics, conversation(batch.rollouts[0].episode.messages))
        return metrics

    def _validate_and_save(self) -> None:
        rollouts = self._evaluate(self.data.validation, self.config.eval.validation_limit, "Validating")
        with uninterrupted():
            self.state.validation_success = self._record("validation", rollouts, f"-{self.state.step:06d}")
            self.state.validated_step = self.state.step
            self._save()

    def _finish(self) -> None:
        trained = self.state.step > 0
        rollouts = (
            self._evaluate(self.data.test, self.config.eval.limit, "Testing the trained model") if trained else []
        )
        with uninterrupted():
            success = self._record("final", rollouts) if trained else self.state.results["success_before_rl"]
            results: dict[str, Any] = {**self.state.results, "success": success}
            with new_folder(self.folder.path / "model", self.ranks) as partial:
                save_model(partial, self.policy, self.chat.tokenizer)
            save_adapters(self.folder.path, self.policy)
            best = Checkpoints(self.folder.path).best()
            results |= {
                "test_tasks": min(len(self.data.test.tasks), self.config.eval.limit),
                "steps": self.state.step,
                "warmup_episodes": self.state.warmup_episodes,
                "best_checkpoint": best and best.name,
                "model": self.config.model,
                "sampler": self.actor.engine,
                **self.state.provenance,
            }
            self.folder.write_summary(results)
        if not self.ranks.index:
            print_results(self.folder, results)

    def _evaluate(self, suite: Suite, limit: int, label: str) -> list[Rollout]:
        return self.actor.evaluate(suite, limit, label) if limit and suite.tasks else []

    def _record(self, phase: str, rollouts: list[Rollout], suffix: str = "") -> float | None:
        """Store an evaluation, and return its success."""
        if not rollouts:
            return None
        metrics = self.folder.record_evaluation(phase, self.state.step, rollouts, self.reward, suffix)
        if phase != "validation":
            self.state.results[f"failures_{phase}"] = metrics["failures"]
            self.state.results |= {f"{name}_{phase}": value for name, value in own_metrics(metrics).items()}
        logger.info("Held-out success, %s: %s", phase, headline(metrics))
        return metrics["success"]

    def _save(self) -> None:
        with uninterrupted():
            self.state.log_size = self.folder.log_size()
            saved = self.learner.state_dict() | (self._loop.state_dict() if self._loop else {})
            Checkpoints(self.folder.path).save(self.state, self.policy, self.chat.tokenizer, saved)
