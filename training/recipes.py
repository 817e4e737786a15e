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
    critic_lr: float
    trm_tasks: int  # For a reward model that the run builds.
    ppo_steps: int | None = None
    trm_steps: int | None = None
    temperature: float = 1.0
    trm_temperature: float | None = None  # For that model's episodes, if not the policy's own.
    contested_only: bool = False
    importance_cap: float = 0.0  # Under bf16. On a CPU its further pass would cost more than it gains.
    # Room for any reply to an easy generated task. More would only let an untrained model ramble for minutes.
    reply_tokens: int | None = None


ON_GPU = Recipe(
    100,
    32,
    8,
    16,
    2e-6,
    warmup_episodes=288,
    warmup_batch_size=4,
    warmup_lr=2e-5,
    critic_lr=1e-5,
    trm_tasks=2500,
    importance_cap=2.0,
)
ON_CPU = Recipe(
    12, 12, 4, 3, 3e-5, warmup_episodes=256, warmup_batch_size=2, warmup_lr=2e-4, critic_lr=1e-4, trm_tasks=160
)
# At temperature 1, nineteen in twenty searches are useful, which leaves a reward model nothing to tell apart.
# PPO and a reward model train on every group, so their steps cost over twice as much.
_SEARCH = replace(ON_CPU, steps=36, ppo_steps=16, trm_steps=18, warmup_episodes=24, trm_temperature=1.5)
_PYTHON = replace(ON_CPU, steps=18, warmup_episodes=40)
_ON_CPU_BY_ENV = {"ToolSearch-v0": _SEARCH, "ToolPython-v0": _PYTHON}
_EASY_ON_CPU = {
    "ToolFilesystem-v0": replace(
        ON_CPU,
        ppo_steps=32,
        tasks_per_step=20,
        groups_per_update=2,
        temperature=0.8,
        contested_only=True,
        reply_tokens=64,
    ),
    "ToolSearch-v0": replace(_SEARCH, reply_tokens=48),
    "ToolPython-v0": replace(
        _PYTHON, tasks_per_step=14, group_size=6, groups_per_update=2, contested_only=True, reply_tokens=64
    ),
}


def recipe_for(config: TrainConfig) -> Recipe:
    if config.device != "cpu":
        return ON_GPU
    is_easy = config.env.tasks is None and config.env.level == "easy"
    return (_EASY_ON_CPU if is_easy else _ON_CPU_BY_ENV).get(config.env.id, ON_CPU)


def reply_tokens(config: TrainConfig, chat: Chat) -> int | None:
    """A shorter limit than the hardware's, where the tasks and the call format are known to need no more."""
    return recipe_for(config).reply_tokens if chat.call_format.name == "python" and config.eval.tasks is None else None


def fill_in(config: TrainConfig, hardware: Hardware) -> None:
    recipe, algo, warmup = recipe_for(config), config.algo, config.warmup
    config.learner.micro_batch_tokens = config.learner.micro_batch_tokens or hardware.micro_batch_tokens
    own_steps = (
        recipe.ppo_steps if algo.name == "ppo" else recipe.trm_steps if config.reward.weights.get("trm") else None
    )
    steps = own_steps or recipe.steps
    config.steps = steps if config.steps is None else config.steps
    algo.tasks_per_step = algo.tasks_per_step or recipe.tasks_per_step
    algo.group_size = algo.group_size or recipe.group_size
    algo.groups_per_update = algo.groups_per_update or recipe.groups_per_update
    # A short run is the start of a default one, so that extending it gives the same result.
    algo.decay_steps = algo.decay_steps or max(config.steps, steps, recipe.steps)
    # Adapters move the weights far less at a given rate.
    boost = 10 if config.learner.lora_rank else 1
    algo.lr = boost * recipe.lr if algo.lr is None else algo.lr
    algo.temperature = algo.temperature or recipe.temperature
    if algo.importance_cap is None:
        algo.importance_cap = recipe.importance_cap * (config.precision == "bf16" and not config.resume)
    if algo.contested_only is None:
        # Any other reward was chosen for what it says of the groups that this would drop.
        is_plain = config.reward.name == "procedural" and not config.reward.weights.get("trm")
        algo.contested_only = recipe.contested_only and is_plain and algo.group_size > 1
    algo.critic_lr = boost * recipe.critic_lr if algo.critic_lr is None else algo.critic_lr
    config.reward.trm.tasks = config.reward.trm.tasks or recipe.trm_tasks
    config.reward.trm.temperature = config.reward.trm.temperature or recipe.trm_temperature or algo.temperature
    warmup.batch_size = warmup.batch_size or recipe.warmup_batch_size
    warmup.lr = boost * recipe.warmup_lr if warmup.lr is None else warmup.lr
    logger.info(
        "%s: %d steps of %d tasks x %d episodes, at a rate of %g",
        *(algo.name.upper(), config.steps, algo.tasks_per_step, algo.group_size, algo.lr),
    )
    if algo.contested_only:
        logger.info("Only groups with both a success and a failure are trained on.")
