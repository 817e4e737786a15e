"""Tools over a state: running calls, and saving and restoring what they act on."""

import copy
import json
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from pydantic_core import to_jsonable_python

from .errors import InputError, ToolError, unknown
from .tools import BadCall, Tool, tools_of
from .types import Call, CallRecord, Task


class World:
    """The half of an environment that knows nothing of conversations. Tools keep all they change in `state`."""

    state: Any = None
    offered: dict[str, Tool]

    def initial_state(self, task: Task) -> Any:
        """A fresh state for the task. Raise `InputError` if its `setup` is wrong."""
        for key in task.setup.keys() - {"state"}:
            raise unknown("task key", key, ["id", "turns", "state", "tools", "max_steps"])
        return copy.deepcopy(task.setup.get("state"))

    def snapshot(self) -> Any:
        """The state as a value that later calls leave alone, and that `==` compares."""
        return copy.deepcopy(self.state)

    def restore(self, snapshot: Any) -> None:
        self.state = copy.deepcopy(snapshot)

    def goal_state(self, snapshot: Any) -> Any:
        """The part of a snapshot that goals are about. It leaves out such things as a working directory."""
        return snapshot

    def goal_met(self, goal: Any) -> bool:
        """Whether the state meets a turn's `goal`. Override it for goals that a file holds, which are data."""
        if not callable(goal):
            raise InputError(f"a goal must be a Python function, unless {type(self).__name__} defines goal_met")
        return bool(goal(self.snapshot()))

    def comparable(self, call: CallRecord) -> Hashable:
        """A call's result, without what may differ between two right routes."""
        return call["name"], call["output"]

    def error_result(self, error: Exception) -> Any:
        """What the model reads when its call fails."""
        return {"error": str(error)}

    def enter(self, task: Task) -> None:
        owner: type = type(self)
        tools = tools_of(owner)
        for name in set(task.tools or ()) - tools.keys():
            raise unknown("tool", name, tools)
        self.offered = {name: tool for name, tool in tools.items() if task.tools is None or name in task.tools}
        self.state = self.initial_state(task)

    @contextmanager
    def rehearsal(self, start: Any) -> Iterator[None]:
        """Calls in this block run from the snapshot `start`, and leave no mark."""
        current = self.snapshot()
        self.restore(start)
        try:
            yield
        finally:
            self.restore(current)

    def bind(self, call: Call) -> dict[str, Any]:
        tool = self.offered.get(call.name)
        return copy.deepcopy(tool.bind(call) if tool else dict(call.keywords))

    def _validated(self, call: Call) -> dict[str, Any]:
        if call.syntax_error:
            raise BadCall("syntax", f"Malformed call: {call.syntax_error}")
        if call.name not in self.offered:
            raise BadCall("name", f"No tool is named {call.name[:80]!r}. Tools: {', '.join(self.offered)}")
        return self.offered[call.name].validate(call)

    def run_call(self, call: Call) -> CallRecord:
        """Run one call. One that fails changes nothing. A tool's own bug is raised, and not blamed on the model."""
        record = CallRecord(name=call.name, arguments=self.bind(call), output="", changed_state=False, error=None)
        before = self.snapshot()
        try:
            arguments = self._validated(call)
            result = getattr(self, call.name)(**arguments)
        except (BadCall, ToolError) as error:
            self.restore(before)
            record["error"] = error.kind if isinstance(error, BadCall) else "execution"
            result = self.error_result(error)
        else:
            record["changed_state"] = bool(self.goal_state(self.snapshot()) != self.goal_state(before))
        if not isinstance(result, str):
            result = json.dumps(result, ensure_ascii=False, default=to_jsonable_python)
        record["output"] = result
        return record
