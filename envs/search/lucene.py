"""Pyserini's Lucene indexes. The JVM lives in a process of its own, since a process that holds one must not fork."""

import importlib.util
import itertools
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from ..errors import InputError
from ..processes import Worker
from .corpus import Passage, read_passage
from .retriever import K1, B, Retriever

_BATCH = 4096
TIMEOUT = 600.0


def _worker(*arguments: str) -> Worker:
    python = os.environ.get("TOOLGYM_PYSERINI_PYTHON")
    if not python and importlib.util.find_spec("pyserini") is None:
        raise InputError(
            "retriever=pyserini needs Java 21 and `pip install pyserini` (Python 3.12 or later). "
            "If it is in another environment, set TOOLGYM_PYSERINI_PYTHON to that one's python."
        )
    script = Path(__file__).with_name("lucene_worker.py")
    return Worker("Pyserini, which needs Java 21,", [python or sys.executable, "-P", str(script), *arguments])


def build(passages: Iterable[Passage], folder: Path) -> None:
    worker = _worker("index", str(folder))
    # Lucene breaks ties by the id as text. Padded, that is the corpus's order.
    documents = (
        {"id": f"{number:010d}", "contents": f'"{passage.title}"\n{passage.text}'}
        for number, passage in enumerate(passages)
    )
    try:
        while batch := [json.dumps(document) for document in itertools.islice(documents, _BATCH)]:
            worker.ask(batch)
        worker.ask(None)
    finally:
        worker.stop()


class LuceneRetriever(Retriever):
    """`index` is a folder, or the name of one of Pyserini's prebuilt indexes."""

    def __init__(self, index: str, fingerprint: str) -> None:
        super().__init__()
        self.fingerprint = fingerprint
        self._worker = _worker("search", index, str(K1), str(B))
        self._worker.ask({"queries": [], "top_k": 1})  # With no limit, since it may fetch the index.

    def search_many(self, queries: list[str], top_k: int) -> list[list[Passage]]:
        found = self._worker.ask({"queries": queries, "top_k": top_k}, TIMEOUT, list)
        return [list(map(_passage, hits)) for hits in found]


def _passage(stored: str) -> Passage:
    """Indexes store a document's JSON, or its plain text."""
    try:
        return read_passage(json.loads(stored))
    except json.JSONDecodeError:
        return read_passage({"contents": stored})
