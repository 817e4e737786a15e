"""Evaluate a model, or the references, on an environment's tasks."""

import logging
from functools import partial
from typing import Any

from toolgym.agents.trace import Rollout
from toolgym.envs import play_reference
from toolgym.envs.tasks import fingerprint
from toolgym.evals.build import Suite, load_held_out, make_reward
from toolgym.evals.config import EvalConfig
from toolgym.evals.launch import launch
from toolgym.evals.metrics import headline
from toolgym.evals.run_folder import RunFolder, refuse_if_used

logger = logging.getLogger("toolgym.evals")


def evaluate(config: EvalConfig) -> None:
    refuse_if_used(config.out)
    suite = load_held_out(config.env)
    reward = make_reward(config.reward, suite)
    task_ids = suite.tasks.ids[: config.limit]

    about: dict[str, Any] = {"agent": config.agent, "tasks_hash": fingerprint(suite.tasks[i] for i in task_ids)}
    about |= suite.probe()
    if config.agent == "reference":
        play = partial(_play_references, suite, task_ids)
    else:
        # torch takes seconds to import, so bad input is refused before it.
        from toolgym.agents.loading import load_policy, revision_of
        from toolgym.evals.actor import Actor, choose_defaults

        hardware, chat = choose_defaults(config)
        assert config.model and config.precision
        policy = load_policy(config.model, hardware.device, config.precision)
        about |= {"model": config.model, "model_revision": revision_of(config.model)}
        play = partial(Actor(config, chat, policy).evaluate, suite, config.limit, "Evaluating", config.temperature)

    with RunFolder.create(config, "eval") as folder:
        folder.write_config(config)
        metrics = folder.record_evaluation("eval", 0, play(), reward)
        folder.write_summary(metrics | about)
    logger.info("Success: %s. Results are in %s", headline(metrics), folder.path)


def _play_references(suite: Suite, task_ids: list[str]) -> list[Rollout]:
    with suite.make_env() as env:
        episodes = [play_reference(env, task_id) for task_id in task_ids]
    return [Rollout(episode) for episode in episodes]


def main() -> None:
    launch("eval", EvalConfig, evaluate)


if __name__ == "__main__":
    main()
