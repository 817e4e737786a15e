"""What a search environment asks of any retriever."""

import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from concurrent.futures import Future

from .corpus import Passage

MAX_BATCH = 256
# BM25's parameters as Anserini sets them, so that both local retrievers rank alike.
K1, B = 0.9, 0.4


class Retriever(ABC):
    """One instance serves many episodes and threads."""

    fingerprint: str  # Names the corpus.

    def __init__(self) -> None:
        self._waiting: dict[int, list[tuple[str, Future[list[Passage]]]]] = defaultdict(list)
        self._turn = threading.Condition()
        self._busy = False

    @abstractmethod
    def search_many(self, queries: list[str], top_k: int) -> list[list[Passage]]:
        """The best passages of each query, best first. It is never called twice at once."""

    def search(self, query: str, top_k: int) -> list[Passage]:
        """Queries that arrive while a batch runs go together in the next."""
        result: Future[list[Passage]] = Future()
        with self._turn:
            self._waiting[top_k].append((query, result))
        while True:
            with self._turn:
                self._turn.wait_for(lambda: result.done() or not self._busy)
                if result.done():
                    return result.result()
                self._busy = True
                batch = self._waiting[top_k][:MAX_BATCH]
                del self._waiting[top_k][:MAX_BATCH]
            try:
                found = list(zip(batch, self.search_many([text for text, _ in batch], top_k), strict=True))
            except BaseException as error:
                for _, future in batch:
                    future.set_exception(error)
            else:
                for (_, future), passages in found:
                    future.set_result(passages)
            with self._turn:
                self._busy = False
                self._turn.notify_all()
