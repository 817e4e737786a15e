"""Evaluate a model, or the references, on an environment's tasks."""

import logging
from typing import Any

from toolgym.envs import InputError
from toolgym.envs.tasks import fingerprint
from toolgym.evals.best_of import choose_best, summarise_candidates
from toolgym.evals.build import load_suite, make_reward
from toolgym.evals.config import RULES, EvalConfig
from toolgym.evals.launch import anchor_paths, launch
from toolgym.evals.metrics import headline, score_all
from toolgym.evals.players import evaluation_jobs, make_player
from toolgym.evals.run_folder import RunFolder, refuse_if_used
from toolgym.evals.scorers import load_scorer
from toolgym.rewards.trm import annotate

logger = logging.getLogger("toolgym.evals")


def evaluate(config: EvalConfig) -> None:
    refuse_if_used(config.out)
    anchor_paths(config)
    suite = load_suite(config.env, generated_split="test")
    reward = make_reward(config.reward, suite)
    _settle_options(config)
    assert config.temperature is not None
    task_ids = suite.tasks.ids[: config.limit]
    about: dict[str, Any] = {"tasks_hash": fingerprint(suite.tasks[i] for i in task_ids), **suite.probe()}
    play, player = make_player(config)
    scorer = load_scorer(config, suite) if config.reward.trm.model else None

    with RunFolder.create(config, "eval") as folder:
        folder.write_config(config)
        folder.pin(suite.hashes())
        rollouts = play(suite, evaluation_jobs(task_ids, config.seed, config.best_of), config.temperature, "Evaluating")
        episodes = [rollout.episode for rollout in rollouts]
        if scorer:
            annotate(episodes, scorer)
        if config.best_of > 1:
            folder.write_episodes("candidates", rollouts, score_all(reward, episodes))
            about |= summarise_candidates(episodes, config.best_of)
            rollouts = choose_best(rollouts, config.best_of)
            logger.info("A random sample: %.1f%%. Any: %.1f%%", 100 * about["success_mean"], 100 * about["success_any"])
        metrics = folder.record_evaluation("eval", 0, rollouts, reward)
        folder.write_summary(metrics | about | player)
    logger.info("Success: %s. Results are in %s", headline(metrics), folder.path)


def _settle_options(config: EvalConfig) -> None:
    several, verifier = config.best_of > 1, config.reward.trm.model
    if (several or config.reward.weights.get("trm")) and not verifier:
        raise InputError("best_of and the trm term need reward.trm.model=FOLDER, which `toolgym trm train` makes.")
    if several and verifier == RULES:
        raise InputError("Rule labels know the answers, so they cannot choose among samples. Give a trained model.")
    if several and config.temperature == 0:
        raise InputError("At temperature=0 all of best_of's samples would be the same.")
    config.temperature = float(several) if config.temperature is None else config.temperature


def main() -> None:
    launch("eval", EvalConfig, evaluate)


if __name__ == "__main__":
    main()
