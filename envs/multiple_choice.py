"""Questions whose choices stand in columns of their own, as in MMLU, ARC and AQuA."""

import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .columns import Layout, as_text, nested
from .errors import InputError
from .rows import fields_of

_LETTERS = string.ascii_uppercase
_LETTER_COLUMNS = ("{}", "option_{}", "option {}", "choice_{}")


@dataclass(frozen=True)
class Choices:
    texts: list[str]
    labels: list[str]  # What the row's answer may call them. The model sees letters.
    answer: Any

    def listing(self) -> str:
        return "\n".join(f"{letter}. {text}" for letter, text in zip(_LETTERS, self.texts, strict=False))

    def readings(self) -> dict[str, int]:
        """The choice that the answer names, under each convention that fits it."""
        answer = str(self.answer).strip()
        names = {
            "label": [label.upper() for label in self.labels],
            "text": self.texts,
            "index from 0": list(map(str, range(len(self.texts)))),
            "index from 1": list(map(str, range(1, len(self.texts) + 1))),
        }
        wanted = dict.fromkeys(names, answer) | {"label": answer.strip("().").upper()}
        return {key: known.index(wanted[key]) for key, known in names.items() if wanted[key] in known}

    def golds(self, convention: str) -> list[str]:
        """The right choice's letter, its text unless that could be another's letter, and both together."""
        if convention not in (readings := self.readings()):
            raise InputError(f"the answer {self.answer!r} names none of the row's choices by its {convention}")
        letter, text = _LETTERS[readings[convention]], self.texts[readings[convention]]
        is_letter = len(text) == 1 and text.upper() in _LETTERS[: len(self.texts)]
        return [letter, *([] if is_letter else [text]), f"{letter}. {text}", f"{letter}) {text}", f"({letter}) {text}"]


def read_choices(fields: Mapping[str, Any], layout: Layout) -> Choices | None:
    value = nested(layout.find(fields, "choices")[1])
    if value is None:
        value = _letter_columns(fields)
    if not value:
        return None
    labels: Sequence[Any] = ()
    if isinstance(value, Mapping):
        columns = {key: nested(item) for key, item in fields_of(value, "the choices").items()}
        value, labels = (
            (columns["text"], columns.get("label", ())) if "text" in columns else ([*columns.values()], [*columns])
        )
    if not isinstance(value, list | tuple) or len(value) > len(_LETTERS) or len(labels) not in (0, len(value)):
        raise InputError(f"the choices must be a list of at most {len(_LETTERS)} texts, with a label for all or none")
    texts = [as_text(text, "choice") for text in value]
    lettered = [re.fullmatch(rf"\(?{letter}[.):] ?(.+)", text) for letter, text in zip(_LETTERS, texts, strict=False)]
    if all(lettered):
        texts = [found[1] for found in lettered if found]
    answer = nested(layout.require(fields, "answer")[1])
    answer = answer[0] if isinstance(answer, list) and len(answer) == 1 else answer
    return Choices(texts, list(map(str, labels or _LETTERS[: len(texts)])), answer)


def _letter_columns(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Columns A, B, C and so on. They may be a problem's numbers instead, unless its answer is one of the letters."""
    for form in _LETTER_COLUMNS:
        columns = {letter: fields[key] for letter in _LETTERS[:10] if (key := form.format(letter.lower())) in fields}
        answers = {str(fields.get(name)).strip().upper() for name in ("answer", "answerkey", "correct")}
        if len(columns) > 1 and "".join(columns) == _LETTERS[: len(columns)] and (form != "{}" or answers & {*columns}):
            return columns
    return {}


def convention_of(rows: Sequence[Choices]) -> str:
    """How a file's answers name their choices. One row cannot tell, since the answer 2 may be an index or a text."""
    preferred = ["label", "text", "index from 0", "index from 1"]
    if all(type(row.answer) is int for row in rows):
        preferred.append(preferred.pop(1))
    readings = [row.readings() for row in rows]
    return max(preferred, key=lambda convention: sum(convention in fitting for fitting in readings))
