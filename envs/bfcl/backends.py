"""BFCL's eight back ends: an episode's own instances, and a dispatcher that evaluates no text."""

import copy
import decimal
import functools
import inspect
import json
import pickle
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import mpmath

from ..errors import ToolError
from ..filesystem.tree import MAX_DEPTH, MAX_ENTRIES
from .release import release

MODULES = {
    "GorillaFileSystem": "gorilla_file_system",
    "MathAPI": "math_api",
    "MessageAPI": "message_api",
    "TwitterAPI": "posting_api",
    "TicketAPI": "ticket_api",
    "TradingBot": "trading_bot",
    "TravelAPI": "travel_booking",
    "VehicleControlAPI": "vehicle_control",
}
FILES, MATHS = "GorillaFileSystem", "MathAPI"
MAX_DIGITS = 10_000
_PRECISION_LOCK = threading.Lock()


@dataclass(frozen=True)
class Method:
    api: str
    keys: list[str]
    defaults: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Pickled instances. We alone write these bytes, and they keep the links between folders as they are."""

    pickled: bytes

    @functools.cached_property
    def public(self) -> dict[str, dict[str, Any]]:
        """The attributes that BFCL compares, as plain values."""
        return {
            api: {
                name: _plain(value) if (api, name) == (FILES, "root") else value
                for name, value in vars(instance).items()
                if not name.startswith("_")
            }
            for api, instance in self.load().items()
        }

    def load(self) -> dict[str, Any]:
        return dict(pickle.loads(self.pickled))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and (self.pickled == other.pickled or self.public == other.public)


def _plain(entry: Any) -> Any:
    if hasattr(entry, "contents"):
        return {name: _plain(child) for name, child in entry.contents.items()}
    return entry.content if isinstance(entry.content, str) else [entry.content]


def _class(version: str, api: str) -> Any:
    return getattr(release(version).module(f"eval_checker.multi_turn_eval.func_source_code.{MODULES[api]}"), api)


@functools.cache
def methods_of(version: str, api: str) -> dict[str, Method]:
    found = {}
    for name, function in inspect.getmembers(_class(version, api), inspect.isfunction):
        if not name.startswith("_"):
            parameters = list(inspect.signature(function).parameters.values())[1:]
            defaults = {own.name: own.default for own in parameters if own.default is not own.empty}
            found[name] = Method(api, [own.name for own in parameters], copy.deepcopy(defaults))
    return found


def first_state(version: str, apis: Sequence[str], config: Mapping[str, Any], long_context: bool) -> Snapshot:
    """Pickling also copies the padding, which the back ends would share between all their instances."""
    instances = {api: _class(version, api)() for api in apis}
    for api in instances.keys() - {MATHS}:
        instances[api]._load_scenario(copy.deepcopy(config.get(api, {})), long_context=long_context)
    if FILES in instances:
        instances[FILES].overgrown = False
    return Snapshot(pickle.dumps(instances))


def execute(state: Snapshot, api: str, name: str, arguments: Mapping[str, Any]) -> tuple[Snapshot, str, bool]:
    """The new state, the result in BFCL's words, and whether that is an error. A failed call is not undone."""
    instances = state.load()
    try:
        with _own_precision(name, arguments) if api == MATHS else nullcontext():
            result = getattr(instances[api], name)(**copy.deepcopy(dict(arguments)))
            output, failed = _as_text(result), isinstance(result, dict) and "error" in result
    except Exception as error:  # BFCL shows the model whatever a back end raises.
        output, failed = f"Error during execution: {error}", True
    if api != FILES or not _is_overgrown(instances[FILES]):
        with suppress(RecursionError):
            return Snapshot(pickle.dumps(instances)), output, failed
    # Officially the call stands, and the state then differs from the reference's. The mark has the same effect.
    instances = state.load()
    instances[FILES].overgrown = True
    limits = f"{MAX_ENTRIES} entries and {MAX_DEPTH} levels"
    return Snapshot(pickle.dumps(instances)), f"Error during execution: the filesystem is limited to {limits}", True


def _as_text(result: Any) -> str:
    if type(result) is dict:
        with suppress(TypeError, ValueError):
            return json.dumps(result)
    return str(result)


def _own_precision(name: str, arguments: Mapping[str, Any]) -> AbstractContextManager[Any]:
    """The maths back end sets a precision for the whole process, and would work for hours if asked to."""
    digits = [arguments.get("precision", 0), arguments.get("decimal_places", 0)]
    base, exponent = arguments.get("base"), arguments.get("exponent")
    if name == "power" and isinstance(base, int) and isinstance(exponent, int) and abs(base) > 1:
        digits.append(max(0, exponent) * base.bit_length() // 4)
    for count in digits:
        with suppress(TypeError, ValueError):
            if abs(int(count)) > MAX_DIGITS:
                raise ToolError(f"a number may have at most {MAX_DIGITS} digits")
    stack = ExitStack()
    for context in (_PRECISION_LOCK, mpmath.workdps(15), decimal.localcontext()):
        stack.enter_context(context)
    return stack


def _is_overgrown(files: Any) -> bool:
    """A folder that was copied into itself has no end."""
    waiting, count = [(files.root, 0), (files._current_dir, 0)], 0
    while waiting:
        entry, depth = waiting.pop()
        if (count := count + 1) > 2 * MAX_ENTRIES or depth > MAX_DEPTH:
            return True
        waiting += [(child, depth + 1) for child in getattr(entry, "contents", {}).values()]
    return False
