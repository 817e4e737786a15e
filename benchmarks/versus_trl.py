"""Times a whole GRPO step of toolgym and of TRL, from one warmed checkpoint, on the same tasks and prompts.

Needs `pip install ".[trl]"`. The checkpoints are made once, in --folder.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from toolgym.agents.forest import Forest
from toolgym.agents.hardware import detect
from toolgym.agents.loading import DTYPES
from toolgym.agents.trace import Trace
from toolgym.evals.records import read_records

TRAIN = [sys.executable, "-m", "toolgym.training.run", "eval.limit=1", "eval.validation_limit=0"]
LIMITS = ["env.max_steps=6", "sampling.max_new_tokens=96", "sampling.max_episode_tokens=2048"]
# TRL's fastest counts. `rows` is its micro-batch.
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "generate": {"rows": 2},
    "continuous": {
        "rows": 2,
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {"max_memory_percent": 0.1},
    },
}

Figures = dict[str, Any]


def measured(command: list[str], log: Path) -> float:
    """Runs the command, and returns its peak of main memory in GB."""
    with log.open("w") as stream:
        process = subprocess.Popen(command, stdout=stream, stderr=stream)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(log.read_text()[-2000:])
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def warmed(options: argparse.Namespace, env: str, own_template: bool) -> Path:
    """TRL takes only templates that it knows, so the shared checkpoint has Qwen2.5's."""
    run: Path = options.folder / f"{Path(options.model).name}-{env}-{options.warmup}{'-brief' * own_template}"
    if not (run / "summary.json").exists():
        shutil.rmtree(run, ignore_errors=True)
        with tempfile.TemporaryDirectory() as base:
            tokenizer = AutoTokenizer.from_pretrained(options.model)
            if not own_template:
                tokenizer.chat_template = files("trl").joinpath("chat_templates/qwen2_5.jinja").read_text()
            tokenizer.save_pretrained(base)
            AutoModelForCausalLM.from_pretrained(options.model).save_pretrained(base)
            warmup = ["steps=0", f"warmup.episodes={options.warmup}", "warmup.batch_size=4", *options.train]
            measured([*TRAIN, *LIMITS, f"env={env}", f"model={base}", f"out={run}", *warmup], Path(base, "log"))
    return run / "model"


def ours(options: argparse.Namespace, env: str, model: Path, run: Path) -> Figures:
    """As in TRL, every group is trained on, in one optimiser step."""
    batch = [f"algo.{name}={options.tasks}" for name in ("tasks_per_step", "groups_per_update")]
    batch += [f"algo.group_size={options.group}", "algo.skip_flat_groups=false", "algo.contested_only=false"]
    step = ["steps=1", "warmup.episodes=0", "algo.temperature=1", "algo.log_useful_calls=false", *options.train]
    memory = measured(
        [*TRAIN, *LIMITS, *batch, *step, f"env={env}", f"model={model}", f"out={run}"], run.with_suffix(".log")
    )
    (metrics,) = [row for row in read_records(run / "metrics.jsonl") if row["phase"] == "train"]
    if not metrics["groups_with_signal"]:
        raise RuntimeError("No group had signal, so no optimiser step was timed. Raise --tasks or --warmup.")
    traces = [Trace(**record["trace"]) for record in read_records(run / "episodes/train-000001.jsonl")]
    forest = Forest([trace.context for trace in traces])
    return {
        "seconds": metrics["time/step"],
        "sampling_seconds": metrics["time/sampling"],
        "episodes": len(traces),
        "calls": round(metrics["calls"] * len(traces)),
        "tokens": sum(len(trace.ids) for trace in traces),
        "sampled_tokens": sum(len(trace.trained) for trace in traces),
        "unique_tokens": len(forest.tokens),
        "unique_predictions": len(
            {at for own, path in zip(traces, forest.paths, strict=True) for at in path[own.read_at]}
        ),
        "peak_gb": memory,
    }


def theirs(run: Path, settings: dict[str, Any]) -> Figures:
    command = [sys.executable, str(Path(__file__).with_name("trl_step.py")), str(run), json.dumps(settings)]
    try:
        memory = measured(command, run.parent / "trl.log")
    except RuntimeError as error:
        return {"failed": str(error)}
    return dict(json.loads((run.parent / "trl.json").read_text()), peak_gb=memory)


def matrix_rate() -> float:
    """Floating-point operations a second."""
    hardware = detect()
    matrix = torch.randn((2048 if hardware.device == "cpu" else 8192,) * 2).to(
        hardware.device, DTYPES[hardware.precision]
    )
    timings = []
    for _ in range(5):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        timings.append(time.perf_counter() - started)
    return 2 * len(matrix) ** 3 / min(timings)


def floor_seconds(model: Path, step: Figures, rate: float) -> float:
    """Sampler, reference and learner each read a unique token once. The frozen head has half a backward pass."""
    network: Any = AutoModelForCausalLM.from_pretrained(model)
    head = network.get_output_embeddings().weight.numel()
    body = network.base_model.num_parameters(exclude_embeddings=True)
    return float((10 * body * step["unique_tokens"] + 8 * head * step["unique_predictions"]) / rate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=detect("cpu").model)
    parser.add_argument("--envs", nargs="+", default=["filesystem", "search"])
    parser.add_argument("--tasks", type=int, default=4)
    parser.add_argument("--group", type=int, default=8)
    parser.add_argument("--warmup", type=int, default=64, help="episodes")
    parser.add_argument("--train", nargs="+", default=[], help="further options for toolgym's runs")
    parser.add_argument("--folder", type=Path, default=Path("runs/versus-trl"))
    parser.add_argument("--json", action="store_true", help="print nothing else")
    options = parser.parse_args()

    found: Figures = {
        "hardware": detect().description,
        "speedup": {},
        "over_floor": {},
        "brief_prompts": {},
        "steps": {},
    }
    for env in options.envs:
        model, brief_model = warmed(options, env, False), warmed(options, env, True)
        with tempfile.TemporaryDirectory() as scratch:
            run = Path(scratch, "shared")
            steps = {"toolgym": ours(options, env, model, run)}
            steps["toolgym, brief prompts"] = ours(options, env, brief_model, Path(scratch, "brief"))
            peers = {f"TRL, {name}": theirs(run, settings) for name, settings in TRL_SETTINGS.items()}
        if not (seconds := [own["seconds"] for own in peers.values() if "seconds" in own]):
            sys.exit(f"TRL failed under every setting: {peers}")
        own = steps["toolgym"]
        found["steps"][env] = steps | peers
        found["speedup"][env] = round(min(seconds) / own["seconds"], 2)
        found["brief_prompts"][env] = round(own["seconds"] / steps["toolgym, brief prompts"]["seconds"], 2)
        found["over_floor"][env] = round(own["seconds"] / floor_seconds(model, own, matrix_rate()), 2)
        if not options.json:
            print(f"{env}: {found['speedup'][env]} times TRL's episodes a second", flush=True)
    print(json.dumps(found, indent=2))


if __name__ == "__main__":
    main()
