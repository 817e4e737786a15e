"""The two training runs: the supervised warm-up, and RL from its model."""

import gc
import json
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import toolgym
from toolgym.runs.folder import write_atomically
from toolgym.runs.results import result_of

from .envs import PreparedCalls
from .examples import Example
from .prepare import BATCH_SIZE

# Far below the default, since the model already calls tools and must not lose that.
WARMUP_LR = 2.5e-6
TASKS_PER_STEP = 32
# RL has rows that the warm-up has not seen, and large groups, in which a right choice that is rare still turns up.
# Without a KL term it needs no second model in memory. SFT on failed groups would teach the sources' arguments.
RL = {"group_size": 8, "lr": 2.5e-6, "groups_per_update": 8, "kl": 0.0, "imitation": 0.0}


def warm_up(folder: Path, model: str, seed: int) -> Path:
    """Train on each of the warm-up's rows once, and return the run's folder."""
    warmup = {"episodes": _size(rows_file(folder, "warmup")), "batch_size": BATCH_SIZE, "lr": WARMUP_LR}
    return _train(folder, "warmup", model=model, seed=seed, warmup=warmup, steps=0, algo={"kl": 0.0}, save_every=20)


def reinforce(folder: Path, model: str, seed: int) -> Path:
    """Play a group on each of RL's rows once, and return the run's folder."""
    rows = _size(rows_file(folder, "rl"))
    algo = RL | {"tasks_per_step": min(rows, TASKS_PER_STEP)}
    steps = max(1, rows // TASKS_PER_STEP)
    return _train(folder, "rl", model=model, seed=seed, warmup={"episodes": 0}, steps=steps, algo=algo, save_every=8)


def report(run: Path) -> dict[str, Any]:
    """Return a finished run's time, its last success on the validation rows, and which weights it kept."""
    result = result_of(run)
    validation = {episode.task_id: episode.success for episode in result.episodes("validation")}
    kept = {"kept_weights": result.summary["kept_weights"]}
    return {**json.loads(_time_file(run).read_text()), **kept, "validation": fmean(validation.values())}


def rows_file(folder: Path, part: str) -> Path:
    return folder / "rows" / f"{part}.jsonl"


def write_rows(folder: Path, part: str, rows: Sequence[Example]) -> Path:
    lines = (json.dumps(row.as_row(f"{part}-{number}")) + "\n" for number, row in enumerate(rows))
    write_atomically(file := rows_file(folder, part), "".join(lines))
    return file


def _size(file: Path) -> int:
    return len(file.read_text().splitlines())


def _time_file(run: Path) -> Path:
    return run.with_name(f"{run.name}-time.json")


def _train(folder: Path, part: str, **options: Any) -> Path:
    run, validation = folder / part, rows_file(folder, "validation")
    if (run / "summary.json").exists():
        return run
    files = {"train": str(rows_file(folder, part)), "validation": str(validation)}
    options |= {
        "env": {"id": PreparedCalls, "options": files},
        # Under the outcome alone, a wrong call and a wrong refusal cost the same.
        "reward": "outcome",
        # BFCL is the test, so the run's own test is cut to one validation row.
        "eval": {"limit": 1, "split": "validation", "validation_limit": _size(validation)},
        "learner": {"micro_batch_tokens": 1024},
        "resume" if (run / "config.yaml").exists() else "out": str(run),
    }
    record = _time_file(run)
    spent = json.loads(record.read_text()) if record.exists() else {"seconds": 0.0, "cpu_seconds": 0.0}
    wall, cpu = time.monotonic(), time.process_time()
    try:
        toolgym.train(**options)
    finally:
        spent["seconds"] += time.monotonic() - wall
        spent["cpu_seconds"] += time.process_time() - cpu
        write_atomically(record, json.dumps(spent))
    gc.collect()  # The next stage needs the optimiser's memory.
    return run
