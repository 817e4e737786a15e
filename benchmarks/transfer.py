"""Train a model on no benchmark task, and measure what it gains on BFCL and API-Bank.

python benchmarks/transfer.py --data DIR --seed 0 --json

Repeating the command resumes it. The untrained model's evaluations are in OUT/before, and all seeds share them.
"""

import argparse
import gc
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from filelock import FileLock
from transfer_parts import figures, sources, training
from transfer_parts.envs import FilesystemBFCL, PreparedCalls
from transfer_parts.examples import Example
from transfer_parts.lookalikes import Lookalikes
from transfer_parts.own_calls import with_own_calls
from transfer_parts.prepare import prepare

import toolgym
from toolgym.envs import InputError, Task
from toolgym.envs.bfcl.tasks import load_tasks
from toolgym.envs.toolcall import ToolCallEnv
from toolgym.runs.folder import write_atomically
from toolgym.runs.messages import as_command

MODEL = "ibm-granite/granite-4.0-350m"
CATEGORIES = ["multiple", "parallel", "parallel_multiple", "live_simple", "irrelevance"]
API_BANK = "api_bank/level-1-api_processed.json"
# The token limits of suite=bfcl. Few episodes run at once, since their long contexts take memory.
MULTI_TURN_SAMPLING = {
    "max_new_tokens": 4096,
    "max_result_tokens": 131_072,
    "max_episode_tokens": 131_072,
    "concurrency": 8,
}


def tested_tasks(data: Path) -> list[Task]:
    return [*load_tasks(CATEGORIES, "v4", None), *ToolCallEnv(data / API_BANK).tasks, *FilesystemBFCL().tasks]


def answered_by_model(rows: list[Example], model: str, folder: Path) -> list[Example]:
    """Play the rows that need calls, and give them the model's own arguments."""
    played = [row for row in rows if row.calls]
    file = str(training.write_rows(folder, "own_calls", played))
    env = {"id": PreparedCalls, "options": {"train": file, "validation": file}}
    result = evaluate(folder / "own_calls", model, env=env, sampling={"max_new_tokens": 256})
    episodes, call_format = {each.task_id: each for each in result.episodes()}, result.config["env"]["call_format"]
    answered = {row: with_own_calls(row, episodes[f"own_calls-{n}"], call_format) for n, row in enumerate(played)}
    return [answered.get(row, row) for row in rows]


def prepare_rows(options: argparse.Namespace, folder: Path) -> Any:
    """Write the training rows unless they are there, and return their counts."""
    settings, record = {"model": options.model, "limit": options.limit}, folder / "rows" / "counts.json"
    if not record.exists():
        lookalikes = Lookalikes(tested_tasks(options.data))
        parts, counts = prepare(sources.read_examples(options.data), lookalikes, options.seed)
        record.parent.mkdir(parents=True, exist_ok=True)
        parts = {part: rows[: options.limit] for part, rows in parts.items()}
        parts["warmup"] = answered_by_model(parts["warmup"], options.model, folder)
        for part, rows in parts.items():
            training.write_rows(folder, part, rows)
        write_atomically(record, json.dumps({"settings": settings, "counts": counts}, indent=2))
    stored = json.loads(record.read_text())
    if stored["settings"] != settings:
        raise InputError(f"{folder} began with {stored['settings']}. Repeat those, or choose another --out.")
    return stored["counts"]


def evaluate(out: Path, model: str, **options: Any) -> toolgym.Result:
    out.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(out.with_suffix(".lock")):  # Another seed may be evaluating the untrained model.
        result = toolgym.evaluate(model=model, out=str(out), **options)
    gc.collect()
    return result


def run(options: argparse.Namespace) -> dict[str, Any]:
    """Run the stages that are not yet done, and print each result as soon as it is known."""
    if missing := [name for name in (*sources.FILES, API_BANK) if not (options.data / name).is_file()]:
        raise InputError(f"The data folder {options.data} lacks {', '.join(missing)}.")
    folder, limit = options.out / f"seed-{options.seed}", options.limit
    results: dict[str, Any] = {"model": options.model, "seed": options.seed, "limit": limit}

    def publish(**found: Any) -> None:
        results.update(found)
        write_atomically(folder / "results.json", json.dumps(results, indent=2))
        for name, value in found.items():
            print(f"{name}: {json.dumps(value)}", flush=True)

    publish(data=prepare_rows(options, folder))
    warmed = training.warm_up(folder, options.model, options.seed)
    publish(warmup=training.report(warmed))
    trained = training.reinforce(folder, str(warmed / "model"), options.seed)
    publish(rl=training.report(trained))
    publish(
        **{f"training_{unit}": results["warmup"][unit] + results["rl"][unit] for unit in ("seconds", "cpu_seconds")}
    )

    stages = {
        "before": (options.out / "before", options.model),
        "after": (folder / "after", str(trained / "model")),
        "after_warmup": (folder / "after_warmup", str(warmed / "model")),
    }
    outcomes: dict[str, figures.Outcomes] = {}
    for stage, (place, model) in stages.items():
        result = evaluate(place / "bfcl", model, suite="bfcl", sets=CATEGORIES, limit=limit and limit * len(CATEGORIES))
        outcomes[stage] = found = figures.outcomes_of(result)
        publish(**{stage: figures.mean(found), f"categories_{stage}": figures.by_category(found)})
        if stage == "after":
            publish(**figures.change(outcomes["before"], found))
    publish(
        warmup_gain=figures.change(outcomes["before"], outcomes["after_warmup"]),
        rl_gain=figures.change(outcomes["after_warmup"], outcomes["after"]),
    )

    extra_sets: dict[str, dict[str, Any]] = {
        "api_bank": {"suite": "api_bank", "sets": ["level1"], "files": {"level1": str(options.data / API_BANK)}},
        "multi_turn_filesystem": {"env": {"id": FilesystemBFCL, "split": "all"}, "sampling": MULTI_TURN_SAMPLING},
    }
    for name, tasks in extra_sets.items():
        for stage in ("before", "after"):
            place, model = stages[stage]
            summary = evaluate(place / name, model, limit=limit, **tasks).summary
            publish(**{f"{name}_{stage}": {key: summary[key] for key in ("success", "tasks", "failures")}})
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    files = ", ".join([*sources.FILES, API_BANK])
    parser.add_argument("--data", type=Path, required=True, help=f"a folder with {files}")
    parser.add_argument("--seed", type=int, default=0, help="it decides the training rows and the sampling")
    parser.add_argument("--out", type=Path, default=Path("runs/transfer"), help="the default is runs/transfer")
    parser.add_argument("--model", default=MODEL, help=f"the default is {MODEL}")
    parser.add_argument("--limit", type=int, help="for a trial: so many rows in each stage, and tasks of each test set")
    parser.add_argument("--json", action="store_true", help="print one JSON object, and the progress to stderr")
    options = parser.parse_args()
    if options.limit is not None and options.limit < 1:
        parser.error("--limit must be at least 1.")
    options.data, options.out = options.data.expanduser().resolve(), options.out.expanduser().resolve()
    with redirect_stdout(sys.stderr if options.json else sys.stdout), as_command():
        results = run(options)
    if options.json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
