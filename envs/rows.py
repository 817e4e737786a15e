"""Reading rows of JSON, each with the place that an error should name."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from .errors import InputError, explain
from .literals import unique_keys

_SEPARATORS = re.compile(r"[\s,\ufeff]*")


@dataclass(frozen=True)
class Row:
    value: Any
    place: str
    file: Path | None = None

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Bad input that is found in this block is reported with the row's place."""
        try:
            yield
        except ValidationError as error:
            raise InputError(f"{self.place}: {explain(error)}") from None
        except InputError as error:
            raise InputError(f"{self.place}: {error}") from None


def fields_of(value: Any, what: str) -> dict[str, Any]:
    """An object's fields, whatever the case of their names. A null counts as absent, as tables export it."""
    if not isinstance(value, Mapping):
        raise InputError(f"{what} must be a JSON object, not {type(value).__name__}")
    try:
        return unique_keys([(str(key).strip().lower(), item) for key, item in value.items() if item is not None])
    except ValueError as error:
        raise InputError(str(error)) from None


def read_rows(file: str | os.PathLike[str]) -> list[Row]:
    """The values of a JSON Lines file or of one JSON array. A value may span lines."""
    path = Path(file).expanduser()
    try:
        text = path.read_text(encoding="utf-8-sig").rstrip()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if re.match(r"\s*\[\s*[{\]]", text) and text.endswith("]"):
        text = text[:-1].replace("[", " ", 1)

    decoder = json.JSONDecoder(object_pairs_hook=unique_keys)
    rows: list[Row] = []
    line, previous, end = 1, 0, 0
    while (gap := _SEPARATORS.match(text, end)) and (start := gap.end()) < len(text):
        line, previous = line + text.count("\n", previous, start), start
        try:
            value, end = decoder.raw_decode(text, start)
            json.dumps(value, ensure_ascii=False).encode()  # Half a surrogate pair would crash a tokenizer.
        except json.JSONDecodeError as error:
            found = f"line {error.lineno}, column {error.colno}"
            raise InputError(f"{path}:{line}: invalid JSON: {error.msg} ({found})") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}:{line}: invalid JSON: {error}") from None
        rows.append(Row(value, f"{path}:{line}", path))
    if not rows:
        raise InputError(f"{path} is empty.")
    return rows
