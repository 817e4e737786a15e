"""bm25s beside Pyserini: recall of supporting passages, speed and memory. Needs Linux.

The corpus is the passages of real question files. It is filled up to each size with passages of words drawn from those.
"""

import argparse
import json
import multiprocessing
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

from toolgym.envs.search import SearchEnv
from toolgym.envs.search.corpus import Corpus, Passage
from toolgym.envs.search.indexes import BUILDERS, build_index, open_retriever

Question = tuple[str, list[Passage]]
BATCH = 64


def write_corpus(file: Path, real: list[Passage], size: int) -> None:
    rng = random.Random(0)
    words = [word for passage in real for word in passage.text.split()]
    with file.open("w", encoding="utf-8") as stream:
        for index in range(size):
            title, text = real[index % len(real)]
            if index >= len(real):
                title, text = (" ".join(rng.choices(words, k=len(part.split()))) for part in (title, text))
            print(json.dumps({"title": title, "text": text}), file=stream)


def build(kind: str, corpus: Path, folder: Path) -> dict[str, float]:
    started = time.perf_counter()
    build_index(Corpus(corpus), kind, folder)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024 + peak_mb(Path("/proc/self"))
    return {
        "build_seconds": time.perf_counter() - started,
        "build_peak_mb": peak,
        "disk_mb": sum(file.stat().st_size for file in folder.iterdir()) / 2**20,
    }


def peak_mb(process: Path) -> float:
    return int((process / "status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def search(kind: str, folder: Path, questions: list[Question]) -> dict[str, float]:
    queries = [question for question, _ in questions]
    started = time.perf_counter()
    retriever = open_retriever(kind, folder, None)
    results = {"open_seconds": time.perf_counter() - started}
    for top_k in (10, 3):  # The first pass also warms the JVM and the page cache.
        started = time.perf_counter()
        batches = (queries[start : start + BATCH] for start in range(0, len(queries), BATCH))
        found = [hits for batch in batches for hits in retriever.search_many(batch, top_k)]
        results["queries_per_second"] = len(queries) / (time.perf_counter() - started)
        pairs = zip(questions, found, strict=True)
        results[f"recall_at_{top_k}"] = fmean(fmean(p in hits for p in wanted) for (_, wanted), hits in pairs)
    worker = getattr(retriever, "_worker", None)
    processes = ["self", *([str(worker._process.pid)] if worker else [])]
    return results | {"search_peak_mb": sum(peak_mb(Path("/proc", process)) for process in processes)}


def alone(job: Any, *arguments: Any) -> dict[str, float]:
    """Run it in a new process, so that its memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return {name: round(value, 3) for name, value in pool.submit(job, *arguments).result().items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="question files that bring their passages")
    parser.add_argument("--sizes", type=int, nargs="+", default=[30_000, 300_000])
    arguments = parser.parse_args()

    tasks = [task for file in arguments.files for task in SearchEnv(file).tasks if task.setup["passages"]]
    real = sorted({passage for task in tasks for passage in task.setup["passages"]})
    if min(arguments.sizes) < len(real):
        parser.error(f"the files hold {len(real)} passages, so no size can be smaller")
    questions = [(task.turns[0].user, task.setup["supporting"]) for task in tasks if task.setup["supporting"]]
    print(json.dumps({"questions": len(questions), "real_passages": len(real)}))
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            write_corpus(corpus := Path(scratch, "corpus.jsonl"), real, size)
            for kind in BUILDERS:
                folder = Path(scratch, kind)
                results = alone(build, kind, corpus, folder) | alone(search, kind, folder, questions)
                print(json.dumps({"passages": size, "retriever": kind, **results}), flush=True)


if __name__ == "__main__":
    main()
