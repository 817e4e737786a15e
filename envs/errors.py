"""Errors that are meant to be read: by the user, or by the model."""

import difflib
from collections.abc import Iterable
from importlib.metadata import requires

from pydantic import ValidationError


class InputError(ValueError):
    """An option or a file is wrong. Commands print the message without a traceback."""


class NoLevels(InputError):
    """A level was asked of tasks that have none."""


class Changed(InputError):
    """A folder cannot be continued, because it began with other options or data."""


class BackendError(RuntimeError):
    """A back end failed, such as a server, a sandbox or a grader. The episode is counted, and never scored.

    A tool raises it for a fault that the model's call did not cause. Any other exception is the model's to read.
    """


class RunError(RuntimeError):
    """A run stopped because going on would give wrong results."""


class ToolError(Exception):
    """A tool raises this when a well-formed call cannot be carried out. The model reads the message."""


def unknown(kind: str, name: object, choices: Iterable[str]) -> InputError:
    names = list(choices)
    close = difflib.get_close_matches(str(name).lower(), names, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(names)}."
    return InputError(f"Unknown {kind} {name!r}. {hint}")


def install_command(extra: str) -> str:
    """toolgym is on no package index, so the command names the extra's own packages."""
    wanted = (own.partition(";")[0].strip() for own in requires("toolgym") or () if f'extra == "{extra}"' in own)
    return " ".join(["pip install", *(f'"{requirement}"' for requirement in wanted)])


def missing_extra(purpose: str, extra: str) -> InputError:
    return InputError(f"{purpose} needs the {extra} extra: {install_command(extra)}")


def explain(error: ValidationError) -> str:
    """Pydantic's findings on one line, each with the path of its value."""
    return "; ".join(f"{'.'.join(map(str, found['loc']))}: {found['msg']}" for found in error.errors()[:5])
