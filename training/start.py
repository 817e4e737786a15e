"""From checked options to a running trainer: a new run, a resumed one or a dry one."""

import logging
from pathlib import Path

from ..agents.loading import load_policy, revision_of
from ..agents.policy import Policy
from ..envs import InputError
from ..evals.actor import choose_defaults
from ..evals.run_folder import RunFolder
from ..rewards import Reward
from . import recipes
from .checkpoints import Checkpoints, Progress
from .config import TrainConfig
from .data import Data
from .report import print_trace
from .trainer import Trainer
from .warmup import Warmup

logger = logging.getLogger(__name__)


def start(config: TrainConfig, data: Data, reward: Reward) -> None:
    asked = config.sampling.max_new_tokens
    hardware, chat = choose_defaults(config)
    config.sampling.max_new_tokens = asked or recipes.reply_tokens(config, chat) or config.sampling.max_new_tokens
    recipes.fill_in(config, hardware)
    assert config.model and config.steps is not None
    if config.dry_run:
        print_trace(chat, Warmup(config, data, chat, config.sampling.max_episode_tokens).first())
        return

    def fresh(model: str) -> Trainer:
        policy = _load(config, model)
        provenance = {"model_revision": revision_of(model)} | data.hashes(config)
        return Trainer(config, data, reward, chat, policy, Progress(provenance))

    if not config.resume:
        trainer = fresh(config.model)
        with RunFolder.create(config, "train") as folder:
            Checkpoints(folder.path).folder.mkdir()
            _run(trainer, folder)
        return

    with RunFolder(Path(config.resume).expanduser()) as folder:
        checkpoints = Checkpoints(folder.path)
        if not (stored := checkpoints.stored()):
            logger.info("The run has no checkpoint yet, so it starts again.")
            _run(fresh(config.model), folder)
            return
        state = stored[-1]
        if not data.hashes(config).items() <= state.provenance.items():
            raise InputError(
                f"The tasks, corpus or transcripts have changed since {folder.path} began, so it cannot be continued."
            )
        if config.steps < state.step:
            raise InputError(f"{folder.path} is already at step {state.step}, past steps={config.steps}.")
        logger.info("Resuming from %s", state.name)
        trainer = Trainer(config, data, reward, chat, _load(config, checkpoints.folder / state.name), state)
        trainer.restore(checkpoints.learner_state(state))
        if state.in_rl and config.algo.kl:
            trainer.reference = _load(config, folder.path / "reference")
        _run(trainer, folder)


def _run(trainer: Trainer, folder: RunFolder) -> None:
    """Drop what the folder holds from past the trainer's state, which is about to be made again, and train."""
    logger.info("Run folder: %s", folder.path)
    trainer.config.resume = None
    folder.write_config(trainer.config)
    folder.rewind_log(trainer.state.log_size)
    for file in folder.path.glob("episodes/*-[0-9][0-9][0-9][0-9][0-9][0-9].jsonl"):
        if int(file.stem.rpartition("-")[2]) > trainer.state.step:
            file.unlink()
    trainer.run(folder)


def _load(config: TrainConfig, model: str | Path) -> Policy:
    assert config.device and config.precision
    return load_policy(str(model), config.device, config.precision, forest=config.learner.forest)
