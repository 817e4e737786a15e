"""The one value that a call shows. A list of guesses has one chance, and what the code only echoes is no result."""

import ast
import re
import warnings
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TypeVar

from .numerals import printed_values

_Item = TypeVar("_Item")
_TOKEN = re.compile(r"[^\W\d]++|\d++")
_LABEL = re.compile(r"\A[a-zA-Z ]++: ")
_ONLY_FORMATS = {"print", "pprint", "str", "repr", "format", "join", "int", "float"}
_FILE_NAME = "<a call's code>"
warnings.filterwarnings("ignore", module=_FILE_NAME)  # Such as for "\sqrt". They are the model's, not the user's.


class Shown:
    """`value` and `line` are the last number and the last line of the output that are no literals of the code."""

    def __init__(self, code: str, output: str) -> None:
        try:
            nodes = list(ast.walk(ast.parse(code, _FILE_NAME)))
            literals = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
        except (SyntaxError, ValueError, RecursionError, MemoryError):  # A container may run another Python.
            nodes, literals = [], code
        self._computes = any(map(_computes, nodes))
        sizes, tokens = set(map(abs, printed_values(literals))), set(_TOKEN.findall(literals))
        lines = [_LABEL.sub("", line.strip()) for line in output.strip().splitlines()]
        self.value: Fraction | None = self._last(printed_values(output), lambda value: abs(value) in sizes)
        self.line: str | None = self._last(lines, lambda line: tokens.issuperset(_TOKEN.findall(line)))

    def _last(self, items: Sequence[_Item], is_literal: Callable[[_Item], bool]) -> _Item | None:
        # A result may equal a literal by chance, as that of 4/2 does.
        by_chance = items[-1] if items and self._computes else None
        return next((item for item in reversed(items) if not is_literal(item)), by_chance)


def _computes(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            return name not in _ONLY_FORMATS
        case ast.BinOp(left=ast.Constant(value=str()) | ast.JoinedStr()):
            return False
    return isinstance(node, ast.BinOp | ast.AugAssign)
