"""From checked options to a running trainer: a new run, a resumed one or a dry one."""

import logging
from pathlib import Path

from ..agents.hardware import Hardware
from ..agents.loading import load_policy, revision_of
from ..agents.policy import Policy
from ..envs import InputError
from ..evals.actor import choose_defaults
from ..evals.run_folder import RunFolder
from ..rewards import Reward
from .checkpoints import Checkpoints, Progress
from .config import TrainConfig
from .data import Data
from .report import print_trace
from .trainer import Trainer
from .warmup import Warmup

logger = logging.getLogger(__name__)


def start(config: TrainConfig, data: Data, reward: Reward) -> None:
    reply_tokens = config.sampling.max_new_tokens
    hardware, chat = choose_defaults(config)
    if reply_tokens is None and hardware.device == "cpu" and config.env.tasks is None and not chat.template_has_tools:
        # Room for any call of a generated task. More would only let an untrained model ramble for minutes.
        config.sampling.max_new_tokens = 64
    _choose_training_defaults(config, hardware)
    assert config.model and config.steps is not None
    if config.dry_run:
        print_trace(chat, Warmup(config, data, chat, config.sampling.max_episode_tokens).example(0))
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
                f"The tasks or transcripts have changed since {folder.path} began, so it cannot be continued."
            )
        if config.steps < state.step:
            raise InputError(f"{folder.path} is already at step {state.step}, past steps={config.steps}.")
        logger.info("Resuming from %s", state.name)
        trainer = Trainer(config, data, reward, chat, _load(config, checkpoints.folder / state.name), state)
        trainer.learner.load_state_dict(checkpoints.learner_state(state))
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


def _choose_training_defaults(config: TrainConfig, hardware: Hardware) -> None:
    algo, on_cpu = config.algo, hardware.device == "cpu"
    config.learner.micro_batch_tokens = config.learner.micro_batch_tokens or hardware.micro_batch_tokens
    algo.tasks_per_step = algo.tasks_per_step or (12 if on_cpu else 32)
    algo.group_size = algo.group_size or (4 if on_cpu else 8)
    algo.groups_per_update = algo.groups_per_update or (3 if on_cpu else 16)
    default_steps = 7 if on_cpu else 100
    config.steps = default_steps if config.steps is None else config.steps
    # A short run is the start of a default one, so that extending it gives the same result.
    algo.decay_steps = algo.decay_steps or max(config.steps, default_steps)
    if algo.lr is None:
        algo.lr = 3e-5 if on_cpu else 2e-6
    if config.warmup.lr is None:
        config.warmup.lr = 4e-4 if on_cpu else 2e-5
    logger.info(
        "GRPO: %d steps of %d tasks x %d episodes, at a rate of %g",
        *(config.steps, algo.tasks_per_step, algo.group_size, algo.lr),
    )
