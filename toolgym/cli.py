"""The `toolgym` command."""

import argparse
import importlib
import sys

COMMANDS = {
    "train": "toolgym.training.run",
    "eval": "toolgym.evals.run",
    "index": "toolgym.envs.search.command",
    "trm": "toolgym.training.trm.command",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="toolgym", description="Train and evaluate models that use tools.")
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("options", nargs=argparse.REMAINDER, help="`toolgym COMMAND --help` lists them")
    arguments = parser.parse_args()
    sys.argv = [f"toolgym {arguments.command}", *arguments.options]
    importlib.import_module(COMMANDS[arguments.command]).main()
