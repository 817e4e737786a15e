"""The Python tool as an environment."""

import re
import time
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from ..answers import extract_answer
from ..errors import ToolError
from ..question_env import QuestionEnv
from ..question_rows import QUESTION_COLUMNS
from ..tasks import TaskSet
from ..tools import tool
from ..types import CallRecord, Info, Task
from . import maths
from .generator import GeneratedProblems
from .sandboxes import open_sandbox
from .session import CORES, Limits, Result, Session

_MARKED_LINE = re.compile(r"(?:^Answer:|####)[ \t]*+(?=\S)", re.MULTILINE)
# A call that prints a long list would hit any value by chance, so only its last lines can hold a finding.
_LINES_READ = 5
_LAST_NUMBER = re.compile(r"(?<![\w.])-?\d[\d,]*(?:\.\d+)?(?=[.\s]*\Z)")


class PythonEnv(QuestionEnv):
    """The state is the code that has run without an error. An interpreter is rebuilt from it when need be.

    Args:
        sandbox: `local` or `docker`. Without it, the first that works.
        timeout: Seconds for each call.
        memory_mb: The interpreter's address space, libraries included.
        disk_mb: What an episode may write.
        image: For `docker`, an image with `python3` in place of ours.
    """

    system_prompt = "Use Python to solve the problem. Then give the answer in \\boxed{}."
    answer_form = "\\boxed{{{}}}"
    known_columns = QUESTION_COLUMNS | {"context": ("context",)}
    state: tuple[str, ...] = ()

    def __init__(
        self,
        *args: Any,
        sandbox: str | None = None,
        timeout: float = Limits.timeout,
        memory_mb: int = Limits.memory_mb,
        disk_mb: int = Limits.disk_mb,
        image: str | None = None,
        **keywords: Any,
    ) -> None:
        self._session: Session | None = None
        self._limits = Limits(timeout, memory_mb, disk_mb)
        super().__init__(*args, **keywords)
        self._sandbox = open_sandbox(sandbox, self._limits, image)

    @tool
    def python(self, code: str) -> str:
        """Run Python, and see what it prints. Variables are kept, but a call that fails is undone.

        numpy, scipy and sympy can be imported. There is no network.

        Args:
            code: The program. The value of its last expression is printed too.
        """
        try:
            result = self._run(code)
        except BaseException:
            self.close()
            raise
        if not result.succeeded:
            self.close()
            raise ToolError(result.output)
        self.state += (code,)
        return result.output or "(nothing was printed)"

    def _run(self, code: str) -> Result:
        earlier = () if self._session else self.state
        self._session = self._session or self._sandbox.open()
        with CORES:
            deadline = time.monotonic() + 2 * self._limits.timeout
            if all(self._session.run(cell, max(0.01, deadline - time.monotonic())).succeeded for cell in earlier):
                return self._session.run(code, self._limits.timeout)
        self.close()
        self.state = ()
        result = self._run(code)
        return replace(
            result, output=f"(The earlier calls could not be restored: their variables are lost.)\n{result.output}"
        )

    def error_result(self, error: Exception) -> Any:
        return str(error) if isinstance(error, ToolError) else super().error_result(error)

    def initial_state(self, task: Task) -> Any:
        self.close()
        return ()

    def restore(self, snapshot: Any) -> None:
        if snapshot != self.state:
            self.close()
            self.state = snapshot

    def goal_state(self, snapshot: Any) -> Any:
        """Only the answer counts, so no call changes what a goal is about."""
        return None

    def close(self) -> None:
        if self._session:
            self._session.close()
            self._session = None

    def default_tasks(self, split: str | None, level: str | None) -> TaskSet:
        return GeneratedProblems(split or "train", level or "mixed")

    def probe(self) -> dict[str, str]:
        maths.probe()
        return {}

    def read_answer(self, reply: str) -> str:
        """Without a box, a last line may be marked as the prompts in verl's and DAPO's files ask."""
        answer = extract_answer(reply)
        *before, marked = _MARKED_LINE.split(answer.rpartition("\n")[2])
        return marked if before else answer

    def grade(self, answer: str) -> bool:
        return any(maths.is_equal(answer, gold) for gold in self.task.setup["answers"])

    def necessary_calls(self, steps: Sequence[Info]) -> list[bool]:
        # What the reference prints before its last call is an intermediate value.
        self._intermediates = [self.run_call(call)["output"] for call in self.task.turns[0].reference[:-1]]
        self.restore(())
        return super().necessary_calls(steps)

    def findings(self, call: CallRecord) -> set[Hashable]:
        lines = call["output"].strip().splitlines()[-_LINES_READ:]
        values = {*lines, *(number for line in lines for number in _LAST_NUMBER.findall(line))}
        found: set[Hashable] = {known for known in self._intermediates if any(maths.is_equal(v, known) for v in values)}
        return found | ({"answer"} if any(map(self.grade, values)) else set())

    def judge(self, turn: int, calls: Sequence[CallRecord], reply: str | None) -> Info:
        self.close()  # The episode is over, and the environment may lie idle for long.
        return super().judge(turn, calls, reply)
