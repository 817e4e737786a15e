"""Rows from files and data sets, one at a time. No type is guessed, so every value stays as it was written."""

import csv
import gzip
import itertools
import json
import os
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from .errors import InputError, unknown
from .literals import unique_keys
from .rows import Row, column_name

Source = str | os.PathLike[str] | Iterable[Any]

_SEPARATORS = re.compile(r"[\s,\ufeff]*")
_HUB_NAME = re.compile(r"[\w-]+/[\w.-]+(?::[\w.-]+){0,2}")
_SUFFIXES = (".json", ".jsonl", ".gz", ".csv", ".tsv", ".txt", ".parquet")
_CHUNK_CHARS = 1 << 20
_MAX_TITLE_LINES = 20


class WrittenFloat(float):
    """A JSON number that remembers its digits, since an answer of 1.10 is not the text 1.1."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def read_rows(source: Source, columns: Collection[str] = ()) -> Iterator[Row]:
    """The rows of a file, a Hugging Face data set or a list. A CSV file's header is the line with most of `columns`."""
    if isinstance(source, Mapping):
        raise InputError(f"Give rows, or one split of a data set. This one has: {', '.join(map(str, source))}.")
    if hasattr(source, "iloc"):
        raise InputError("Give a DataFrame's rows, with .to_dict('records').")
    if not isinstance(source, str | os.PathLike):
        name, rows = "The list of rows", _numbered(source, "rows")
    elif _is_dataset(name := os.fspath(source)):
        rows = _numbered(_load_dataset(name), name)
    else:
        rows = _read_file(Path(name).expanduser(), columns)
    first = next(rows, None)
    if first is None:
        raise InputError(f"{name} is empty.")
    return itertools.chain([first], rows)


def _numbered(values: Iterable[Any], name: str, file: Path | None = None) -> Iterator[Row]:
    return (Row(value, f"{name}[{index}]", file) for index, value in enumerate(values))


def _is_dataset(name: str) -> bool:
    path = Path(name).expanduser()
    return path.is_dir() or not (path.exists() or name.lower().endswith(_SUFFIXES) or not _HUB_NAME.fullmatch(name))


def _load_dataset(name: str) -> Iterable[Any]:
    """`owner/name[:config][:split]`, or a folder that `save_to_disk` wrote."""
    folder = Path(name).expanduser()
    if folder.is_dir() and not (folder / "state.json").is_file():
        held = ", ".join(sorted(entry.name for entry in folder.iterdir())[:10]) or "nothing"
        raise InputError(f"{folder} is a folder, and not one split of a saved data set. It holds: {held}.")
    try:
        import datasets
    except ModuleNotFoundError:
        raise InputError(f"{name} is not a file. To read a Hugging Face data set: pip install datasets") from None
    repository, *parts = name.split(":")
    try:
        if folder.is_dir():
            return datasets.load_from_disk(str(folder))  # type: ignore[no-any-return]
        splits = datasets.load_dataset(repository, *parts[:-1])
    except (OSError, ValueError) as error:
        raise InputError(f"{name} is not a file, and cannot be loaded as a data set: {error}") from None
    if not parts and len(splits) > 1:
        raise InputError(f"{name} has the splits {', '.join(splits)}. Name one, as in {name}:{next(iter(splits))}.")
    split = parts[-1] if parts else next(iter(splits))
    if split not in splits:
        raise unknown(f"split of {repository}", split, splits)
    return splits[split]  # type: ignore[no-any-return]


def _read_file(path: Path, columns: Collection[str]) -> Iterator[Row]:
    name = path.name.lower()
    try:
        if name.endswith(".parquet"):
            yield from _read_parquet(path)
            return
        opener: Any = gzip.open if name.endswith(".gz") else open
        with opener(path, "rt", encoding="utf-8-sig", newline="") as stream:
            is_table = name.removesuffix(".gz").endswith((".csv", ".tsv"))
            yield from _read_csv(stream, path, columns) if is_table else _read_json(stream, path)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save the file as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(1024)
        yield from _numbered((value for batch in batches for value in _rows_of(batch)), str(path), path)
    except pyarrow.ArrowException as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from None


def _rows_of(batch: Any) -> Any:
    """A 32-bit 1234.56 is read by its digits, since widening it would give 1234.56005859375."""
    for index, name in enumerate(batch.schema.names):
        if str(batch[index].type) == "float":
            batch = batch.set_column(index, name, batch[index].cast("string").cast("double"))
    return batch.to_pylist()


def _read_json(stream: TextIO, path: Path) -> Iterator[Row]:
    """The values of JSON Lines or of one array of objects. A value may span lines."""
    decoder = json.JSONDecoder(object_pairs_hook=unique_keys, parse_float=WrittenFloat)
    text = "".join(stream.readlines(_CHUNK_CHARS))
    opening = re.match(r"\s*\[(?=\s*[{\]])", text)
    in_array, end = opening is not None, opening.end() if opening else 0
    line, counted = 1, 0
    while gap := _SEPARATORS.match(text, end):
        start = gap.end()
        line, counted = line + text.count("\n", counted, start), start
        if in_array and text.startswith("]", start):
            in_array, end = False, start + 1
            continue
        try:
            value, end = decoder.raw_decode(text, start)
            json.dumps(value, ensure_ascii=False).encode()  # Half a surrogate pair would crash a tokenizer.
        except json.JSONDecodeError as error:
            # Chunks end with a line, so a value that one cuts short fails at its very end.
            if error.pos == len(text) and (more := stream.readlines(max(_CHUNK_CHARS, len(text) - start))):
                text, end, counted = text[start:] + "".join(more), 0, 0
                continue
            if start == len(text) and not in_array:
                return
            found = f"line {line + text.count(chr(10), start, error.pos)}, column {error.colno}"
            hint = "" if ".json" in path.name.lower() else ". A table's name must end in .csv or .tsv"
            raise InputError(f"{path}:{line}: invalid JSON: {error.msg} ({found}){hint}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}:{line}: invalid JSON: {error}") from None
        yield Row(value, f"{path}:{line}", path)


def _read_csv(stream: TextIO, path: Path, columns: Collection[str]) -> Iterator[Row]:
    """Every cell is text, and an empty one is absent."""
    if not columns:
        raise InputError(f"{path} is a table, and these rows are nested. Save them as JSON Lines.")
    csv.field_size_limit(2**31 - 1)
    top = list(itertools.islice(stream, _MAX_TITLE_LINES))
    headers = [
        (skipped, delimiter, [column_name(cell) for cell in next(csv.reader([text], delimiter=delimiter), [])])
        for skipped, text in enumerate(top)
        for delimiter in ",;\t|"
    ]
    skipped, delimiter, names = max(headers, key=lambda h: len(set(h[2]) & set(columns)), default=(0, ",", []))
    if not set(names) & set(columns):
        raise InputError(f"{path} has no header that names one of the columns {', '.join(columns)}.")
    for name in (name for name in names if name and names.count(name) > 1):
        raise InputError(f"{path}:{skipped + 1}: the column {name!r} is there twice")

    reader = csv.reader(itertools.chain(top[skipped + 1 :], stream), delimiter=delimiter, strict=True)
    while True:
        place = f"{path}:{skipped + reader.line_num + 2}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise InputError(f"{place}: a quote is out of place or not closed ({error})") from None
        if cells is None:
            return
        if any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(f"{place}: {len(cells)} cells under {len(names)} columns. Quote cells with {delimiter!r}.")
        if delimiter == "\t" and any(_swallows_rows(cell, len(names)) for cell in cells):
            raise InputError(f"{place}: a quote opens a cell that runs on into further rows. Write it as two quotes.")
        value = {name: cell for name, cell in zip(names, cells, strict=False) if name and cell.strip()}
        # Files that were joined end to end repeat their header.
        if value and list(map(column_name, cells)) != names:
            yield Row(value, place, path, decimal_commas=delimiter == ";")


def _swallows_rows(cell: str, width: int) -> bool:
    """Many writers of tab-separated text quote nothing, and a quote at a cell's start is then part of its text."""
    return "\n" in cell and cell.count("\t") >= max(1, width - 1) * cell.count("\n")
