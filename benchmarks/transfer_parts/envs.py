"""The environments that the experiment trains and tests in."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from toolgym.envs import CallRecord, Info, Turn
from toolgym.envs.bfcl import BFCLEnv
from toolgym.envs.tasks.task_sets import TaskList
from toolgym.envs.toolcall import ToolCallEnv


class OrderedTasks(TaskList):
    """Tasks that training takes in their order, so that those which share their tools stay in one batch."""

    def draw(self, seed: str, start: int, count: int) -> list[str]:
        return [self.ids[index % len(self)] for index in range(start, start + count)]


class PreparedCalls(ToolCallEnv):
    """Trains on the task file `train`, and holds out the task file `validation`."""

    system_prompt = ""  # BFCL's tasks have none either.

    def __init__(self, *args: Any, train: str, validation: str, **keywords: Any) -> None:
        self._train_file, self._validation_file = Path(train), Path(validation)
        super().__init__(*args, **keywords)

    def default_tasks(self, split: str | None, level: str | None) -> OrderedTasks:
        file = self._train_file if split in (None, "train") else self._validation_file
        return OrderedTasks(ToolCallEnv(file).tasks)

    def judge(self, turn: int, calls: Sequence[CallRecord], reply: str | None) -> Info:
        """Ignore the letter case of values, which the sources choose at random."""
        wanted = [value for call in self.task.turns[0].reference for value in call.keywords.values()]
        spellings = {value.casefold(): value for value in wanted if isinstance(value, str)}

        def respelled(value: Any) -> Any:
            # A reference may spell one value in two ways, so each of its own spellings is kept.
            return spellings.get(value.casefold(), value) if isinstance(value, str) and value not in wanted else value

        calls = [call | {"arguments": {k: respelled(v) for k, v in call["arguments"].items()}} for call in calls]
        return super().judge(turn, calls, reply)

    def closing_reply(self, turn: Turn) -> str:
        # The first token decides between a call and a refusal. Chat models already begin their refusals this way.
        return "I'm sorry, but I don't have a tool for that."


class FilesystemBFCL(BFCLEnv):
    """The tasks of BFCL's four multi-turn categories that need only the filesystem."""

    def default_tasks(self, split: str | None, level: str | None) -> TaskList:
        tasks = super().default_tasks(split, level)
        return TaskList(task for task in tasks if task.setup["apis"] == ["GorillaFileSystem"])
