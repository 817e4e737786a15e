"""The filesystem tools as an environment, with generated, hand-written or BFCL tasks."""

from collections.abc import Iterator, Sequence

from ..base import ToolEnv
from ..rows import Row
from ..tasks import TaskSet
from ..types import Task
from .bfcl import convert_rows
from .generator import GeneratedTasks
from .tools import Filesystem


class FilesystemEnv(Filesystem, ToolEnv):
    instant = True
    system_prompt = (
        "You manage the user's files. Tools take names in the current folder, not paths. "
        "Ask if a detail is missing. When you are done, reply without a call."
    )

    def default_tasks(self, split: str | None, level: str | None) -> TaskSet:
        return GeneratedTasks(split or "train", level or "mixed")

    def parse_rows(self, rows: Sequence[Row]) -> Iterator[tuple[Row, Task]]:
        return super().parse_rows(convert_rows(rows))
