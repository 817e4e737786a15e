"""The defaults of a run's size and rates, which depend on the hardware and the environment."""

import logging
from dataclasses import dataclass, replace

from ..agents.chat import Chat
from ..agents.hardware import Hardware
from .config import TrainConfig

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recipe:
    steps: int
    tasks_per_step: int
    group_size: int
    groups_per_update: int
    lr: float
    warmup_episodes: int
    warmup_batch_size: int
    warmup_lr: float
    # Room for any reply to an easy generated task. More would only let an untrained model ramble for minutes.
    easy_reply_tokens: int | None = None


ON_GPU = Recipe(100, 32, 8, 16, 2e-6, warmup_episodes=288, warmup_batch_size=4, warmup_lr=2e-5)
ON_CPU = Recipe(12, 12, 4, 3, 3e-5, warmup_episodes=128, warmup_batch_size=2, warmup_lr=2e-4)
_ON_CPU_BY_ENV = {
    "ToolFilesystem-v0": replace(ON_CPU, easy_reply_tokens=64),
    "ToolSearch-v0": replace(ON_CPU, warmup_episodes=24, easy_reply_tokens=48),
    "ToolPython-v0": replace(ON_CPU, warmup_episodes=24, easy_reply_tokens=64),
}


def recipe_for(config: TrainConfig) -> Recipe:
    return _ON_CPU_BY_ENV.get(config.env.id, ON_CPU) if config.device == "cpu" else ON_GPU


def reply_tokens(config: TrainConfig, chat: Chat) -> int | None:
    """A shorter limit than the hardware's, where the tasks and the call format are known to need no more."""
    is_brief = config.env.tasks is None and config.env.level == "easy" and chat.call_format.name == "python"
    return recipe_for(config).easy_reply_tokens if is_brief and config.eval.tasks is None else None


def fill_in(config: TrainConfig, hardware: Hardware) -> None:
    recipe, algo, warmup = recipe_for(config), config.algo, config.warmup
    config.learner.micro_batch_tokens = config.learner.micro_batch_tokens or hardware.micro_batch_tokens
    config.steps = recipe.steps if config.steps is None else config.steps
    algo.tasks_per_step = algo.tasks_per_step or recipe.tasks_per_step
    algo.group_size = algo.group_size or recipe.group_size
    algo.groups_per_update = algo.groups_per_update or recipe.groups_per_update
    # A short run is the start of a default one, so that extending it gives the same result.
    algo.decay_steps = algo.decay_steps or max(config.steps, recipe.steps)
    algo.lr = recipe.lr if algo.lr is None else algo.lr
    warmup.batch_size = warmup.batch_size or recipe.warmup_batch_size
    warmup.lr = recipe.warmup_lr if warmup.lr is None else warmup.lr
    logger.info(
        "GRPO: %d steps of %d tasks x %d episodes, at a rate of %g",
        *(config.steps, algo.tasks_per_step, algo.group_size, algo.lr),
    )
