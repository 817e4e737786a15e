"""Building a run's environments and tasks from its options. No model is loaded, so bad input is refused quickly."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import gymnasium

from ..envs import InputError, TaskSet, ToolEnv, plugins
from ..envs.errors import NoLevels
from ..envs.mixture import MixedEnv, MixedTasks
from ..envs.source_code import code_hash
from ..envs.tasks.task_sets import TaskList
from ..envs.users import RUN_USER
from .config import ROWS, EnvConfig, EnvOptions, PartConfig, with_defaults
from .users import about_user, load_user

_KEYWORDS = [option.name for option in fields(EnvOptions) if option.name not in ("id", "options", "split_by")]
# What the parts of a mix take from it, unless they have their own.
_INHERITED = ("split", "split_by", "level", "call_format", "system_prompt", "max_steps")
# A part takes these too, but they are never stored with it, so that a resume can change how they are reached.
_ROLES = ("user", "judge")


def make_env(config: EnvOptions, **changes: Any) -> ToolEnv:
    try:
        return _make(config, changes)
    except NoLevels:
        if "level" in config.options:
            raise
        # The options hold a level beside a file or BFCL too: the default one, or that of a mix's other parts.
        return _make(config, changes | {"level": None})


def _make(config: EnvOptions, changes: dict[str, Any]) -> ToolEnv:
    keywords: dict[str, Any] = {name: getattr(config, name) for name in _KEYWORDS}
    keywords |= {"columns": config.columns or None} | config.options | changes
    keywords |= {name: plugins.load(rows, "envs") for name in ("tasks", "corpus") if (rows := keywords[name]) == ROWS}
    spec = plugins.env_spec(config.id)
    keywords["judge"] = load_user("env.judge", keywords["judge"])
    token = RUN_USER.set(load_user("env.user", keywords.pop("user")))
    try:
        env = gymnasium.make(spec, **{name: value for name, value in keywords.items() if value is not None})
    except (gymnasium.error.Error, ModuleNotFoundError, TypeError) as error:
        cause = str(error).partition(" was raised from")[0]
        hint = ". A factory takes no arguments, or passes them on, as functools.partial(MyEnv, tasks=rows) does"
        hint *= isinstance(config.id, plugins.NamedObject) and "argument" in cause
        raise InputError(f"Cannot make {config.id}: {cause}{hint}") from None
    finally:
        RUN_USER.reset(token)
    if not isinstance(env.unwrapped, ToolEnv):
        raise InputError(f"{config.id} is not a ToolEnv.")
    return env.unwrapped


def load_tasks(config: EnvOptions, **changes: Any) -> TaskSet:
    split, file = changes.get("split", config.split), changes.get("tasks", config.tasks)
    if split and config.split_by == "id" and (file or has_task_file(config)):
        whole = load_tasks(config, **changes | {"split": None})
        assert isinstance(whole, TaskList)
        if not (part := whole.split(split, by_id=True)):
            raise InputError(f"{len(whole)} tasks leave none for the split {split!r}.")
        return part
    env = make_env(config, **changes)
    env.close()
    return env.tasks


def has_task_file(config: EnvOptions) -> bool:
    with make_env(config, split=None) as env:
        file = env.task_file
    return bool(file)


def has_levels(config: EnvOptions) -> bool:
    try:
        _make(config, {}).close()
    except NoLevels:
        return False
    return True


@dataclass(frozen=True)
class Suite:
    """A set of tasks, with the options to make environments for them. `parts` are those of a mix."""

    config: EnvOptions
    tasks: TaskSet
    changes: Mapping[str, Any] = field(default_factory=dict)  # Keywords that differ from the options.
    parts: Mapping[str, "Suite"] = field(default_factory=dict)

    def make_env(self) -> ToolEnv:
        if isinstance(self.tasks, MixedTasks):
            return MixedEnv(self.tasks, {name: part.make_env for name, part in self.parts.items()})
        return make_env(self.config, tasks=self.tasks, **self.changes)

    def with_call_format(self, name: str | None) -> "Suite":
        parts = {key: part.with_call_format(name) for key, part in self.parts.items()}
        return replace(self, config=replace(self.config, call_format=name), parts=parts)

    def _each_env(self) -> Iterator[tuple[EnvOptions, ToolEnv]]:
        for part in self.parts.values() or [self]:
            with part.make_env() as env:
                yield part.config, env

    @cached_property
    def max_episode_tokens(self) -> int:
        return max(env.max_episode_tokens for _, env in self._each_env())

    @cached_property
    def is_replayable(self) -> bool:
        return all(env.replayable for _, env in self._each_env())

    def probe(self) -> dict[str, str]:
        """Raise if a back end does not work. Returns hashes of what else the results depend on, such as a corpus."""
        with self.make_env() as env:
            record = env.probe()
        for name, part in (self.parts or {"": self}).items():
            with part.make_env() as env:
                record |= {f"{name}/{key}".lstrip("/"): value for key, value in about_user(env.user_function).items()}
        return record

    def hashes(self) -> dict[str, str]:
        return {"tasks_hash": self.tasks.fingerprint(), **self.probe()}

    def code_hashes(self) -> dict[str, str]:
        """Empty unless the environment is the user's own."""
        definitions: list[object] = []
        for options, env in self._each_env():
            definitions += [*type(env).__mro__, getattr(plugins.env_spec(options.id), "entry_point", None)]
            definitions.append(env.user_function)
        return {"environment_code_hash": found} if (found := code_hash(definitions)) else {}


def with_inherited(config: EnvConfig) -> EnvConfig:
    """A mix whose parts have taken the options that they leave open from it."""
    if not config.parts:
        return config
    for_parts = (name for name in (*_KEYWORDS, "options") if name not in (*_INHERITED, *_ROLES))
    if misplaced := [name for name in for_parts if getattr(config, name)]:
        raise InputError(f"In a mix, {misplaced[0]} belongs to a part: env.parts.NAME.{misplaced[0]}")
    for name, part in config.parts.items():
        if "/" in name:
            raise InputError(f"The name of a part cannot hold a slash: {name!r}")
        if part.call_format not in (None, config.call_format):
            raise InputError("All the parts of a mix use one call format: set env.call_format.")
    if not any(part.weight for part in config.parts.values()):
        raise InputError("Every part of the mix has the weight 0.")
    shared = {name: getattr(config, name) for name in _INHERITED}
    return replace(config, parts={name: with_defaults(part, shared) for name, part in config.parts.items()})


def parts_of(config: EnvConfig) -> dict[str, PartConfig]:
    """The parts of a mix that have a weight, with their inherited options. Empty if it is no mix."""
    return {
        name: with_defaults(part, {"user": config.user, "judge": config.judge if part.id == plugins.TAU else None})
        for name, part in with_inherited(config).parts.items()
        if part.weight
    }


def mix(config: EnvConfig, parts: Mapping[str, Suite]) -> Suite:
    weights = {name: config.parts[name].weight for name in parts}
    return Suite(config, MixedTasks({name: part.tasks for name, part in parts.items()}, weights), parts=parts)


def load_suite(config: EnvConfig) -> Suite:
    """The tasks that the options name."""
    parts = {name: Suite(part, load_tasks(part)) for name, part in parts_of(config).items()}
    suite = mix(config, parts) if parts else Suite(config, load_tasks(config))
    if not suite.tasks:
        raise InputError(f"{config.id} has no tasks" + (f" in the split {config.split!r}." if config.split else "."))
    return suite
