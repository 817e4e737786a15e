"""Test both papers' claims on a CPU, and write tables and a plot. Repeat the command to resume it."""

import argparse
import json
import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import findings
from plan import EXPERIMENTS, PILOT_SEED, PILOT_TASKS, RATES, ROOM, SEEDS, TEST_TASKS, WARM_UP
from runs import Runs

from toolgym.runs.messages import as_command

Job = Callable[[], None]


def sample_room(runs: Runs, tasks: list[str]) -> None:
    """Sample groups as RL's first step would, and score them with the baseline's reward."""
    reward = runs.experiment.arms[runs.experiment.baseline].split()
    runs.evaluate("room", runs.warmed(), *ROOM.split(), *reward, *tasks)


def validate(runs: Runs, rate: float | None, tasks: list[str]) -> None:
    model = runs.trained(runs.experiment.baseline, PILOT_SEED, rate) if rate else runs.warmed()
    runs.evaluate(f"validation/{rate or WARM_UP}", model, "env.split=validation", f"limit={PILOT_TASKS}", *tasks)


def test(runs: Runs, arm: str, seed: int, tasks: list[str]) -> None:
    model = runs.warmed() if arm == WARM_UP else runs.trained(arm, seed, runs.experiment.rate)
    runs.evaluate(f"test/{arm}/{seed}", model, f"seed={seed}", f"limit={TEST_TASKS}", *tasks)


def pilot_jobs(studies: Mapping[str, Runs], tasks: list[str]) -> Iterator[Job]:
    yield from (partial(sample_room, runs, tasks) for runs in studies.values())
    yield from (partial(validate, runs, rate, tasks) for runs in studies.values() for rate in (None, *RATES))


def test_jobs(studies: Mapping[str, Runs], seeds: int, tasks: list[str]) -> Iterator[Job]:
    yield from (partial(test, runs, WARM_UP, PILOT_SEED, tasks) for runs in studies.values())
    for seed in range(seeds):
        yield from (partial(test, runs, arm, seed, tasks) for runs in studies.values() for arm in runs.experiment.arms)


def run_all(jobs: Iterator[Job], workers: int) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # The workers read it as they start.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
    try:
        for future in [pool.submit(job) for job in jobs]:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/study"))
    parser.add_argument("--envs", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    parser.add_argument("--workers", type=int, default=min(8, os.cpu_count() or 1), help="each takes a core and 2 GB")
    parser.add_argument("--pilot", action="store_true", help="on validation tasks, check for room and compare rates")
    parser.add_argument("--seeds", type=int, default=SEEDS, help=f"the plan has {SEEDS}")
    parser.add_argument("--tasks", type=int, help="fewer held-out tasks, for a trial")
    parser.add_argument("--train", nargs="+", default=[], help="further options for every training run, for a trial")
    options = parser.parse_args()

    folder, tasks = options.folder.resolve(), [f"limit={options.tasks}"] if options.tasks else []
    studies = {name: Runs(folder / name, EXPERIMENTS[name], options.train) for name in options.envs}
    with as_command():
        jobs = pilot_jobs(studies, tasks) if options.pilot else test_jobs(studies, options.seeds, tasks)
        run_all(jobs, options.workers)
    if options.pilot:
        print("\n".join(findings.pilot_tables(name, runs) for name, runs in studies.items()))
        return
    text = "\n".join(findings.tables(name, runs, options.seeds) for name, runs in studies.items())
    hours = sum(json.loads(file.read_text())["seconds"] for file in folder.rglob(".*-*.json")) / 3600
    text += f"\nThe runs in this folder took {hours:.1f} CPU hours, not counting attempts that were stopped.\n"
    (folder / "study.md").write_text(text)
    findings.plot(studies, options.seeds, folder / "study.png")
    print(text)


if __name__ == "__main__":
    main()
