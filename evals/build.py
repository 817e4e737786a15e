"""From options to environments and rewards. Nothing here loads a model, so bad input is refused quickly."""

import logging
from dataclasses import dataclass
from typing import Any

import gymnasium
from hydra.utils import get_method

from ..envs import InputError, TaskSet, ToolEnv, play_reference
from ..rewards import Reward
from .config import EnvConfig, RewardConfig

logger = logging.getLogger(__name__)


def make_env(config: EnvConfig, **changes: Any) -> ToolEnv:
    names = ("tasks", "split", "level", "call_format", "system_prompt", "max_steps")
    keywords = {name: getattr(config, name) for name in names} | config.options | changes
    try:
        env = gymnasium.make(config.id, **{name: value for name, value in keywords.items() if value is not None})
    except (gymnasium.error.Error, ModuleNotFoundError, TypeError) as error:
        raise InputError(f"Cannot make {config.id}: {str(error).partition(' was raised from')[0]}") from None
    if not isinstance(env.unwrapped, ToolEnv):
        raise InputError(f"{config.id} is not a ToolEnv.")
    return env.unwrapped


def load_tasks(config: EnvConfig, **changes: Any) -> TaskSet:
    env = make_env(config, **changes)
    env.close()
    return env.tasks


@dataclass(frozen=True)
class Suite:
    """Some tasks, and a maker of environments that share them."""

    config: EnvConfig
    tasks: TaskSet

    def make_env(self) -> ToolEnv:
        return make_env(self.config, tasks=self.tasks)


def make_reward(config: RewardConfig, suite: Suite) -> Reward:
    """The reward, tried on the suite's references."""
    terms = {}
    for name, path in config.terms.items():
        try:
            terms[name] = get_method(path)
        except (ImportError, ValueError) as error:
            raise InputError(f"reward.terms.{name}: cannot import {path}: {error.__cause__ or error}") from None
    reward = Reward(config.weights, terms, config.forgive_detours, config.any_working_order)
    with suite.make_env() as env:
        unfed = reward.unfed_terms(play_reference(env, task.id).steps for task in suite.tasks.sample())
    if unfed:
        logger.warning("Some tasks cannot feed these reward terms, which are left out there: %s", ", ".join(unfed))
    return reward
