"""Making users' own environments, rewards and config folders known to Hydra."""

import argparse
import importlib
import json
import re
from pathlib import Path

from hydra.core.config_store import ConfigStore

from ..envs import InputError, plugins
from ..rewards import PRESETS, Reward
from .config import reward_node


def with_plugins(arguments: list[str]) -> list[str]:
    """The command line as Hydra is to read it. A config file comes before a plugin of the same name."""
    packages = (package for own in plugins.installed("configs").values() for package in own)
    installed = [folder for package in packages for folder in importlib.import_module(package).__path__]
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp", dest="folders", action="append", default=[])
    folders = [*installed, *parser.parse_known_args(arguments)[0].folders]
    searches_further = any(argument.startswith("hydra.searchpath") for argument in arguments)

    def known(group: str, value: str) -> str:
        is_file = any(Path(folder, group, value.removesuffix(".yaml") + ".yaml").is_file() for folder in folders)
        return value if is_file or (searches_further and value.isidentifier()) else _stored(group, value)

    changed = []
    for argument in arguments:
        group, _, values = argument.partition("=")
        if group in ("env", "reward") and values and "(" not in values:  # Hydra has functions for sweeps.
            argument = f"{group}=" + ",".join(known(group, value.strip("'\"")) for value in values.split(","))
        changed.append(argument)
    if installed:
        first = next((at for at, own in enumerate(changed) if "=" in own and own[0] != "-"), len(changed))
        paths = json.dumps([f"file://{folder}" for folder in installed], ensure_ascii=False)
        changed.insert(first, f"hydra.searchpath={paths}")
    return changed


def _stored(group: str, value: str) -> str:
    is_path = bool(re.search(r"[:.]", value))
    name = re.sub(r"\W", "_", value, flags=re.ASCII) if is_path else value
    if group == "env" and value not in plugins.OWN_NAMES:
        ConfigStore.instance().store(name, {"id": value}, group)
    elif group == "reward" and value not in PRESETS and (is_path or value in plugins.installed("rewards")):
        if not isinstance(reward := plugins.load(value, "rewards"), Reward):
            raise InputError(
                f"{value} is not a Reward. To add a term to a preset, give +reward.terms.NAME={value} and "
                "+reward.weights.NAME=1."
            )
        ConfigStore.instance().store(name, reward_node(plugins.anchored(value), reward), group)
    return name
