"""The study's runs. Each is a toolgym command that is skipped once it has finished, and resumed if it was stopped."""

import json
import shutil
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from plan import MODEL, PILOT_SEED, PRECISION, REWARD_MODEL_DATA, REWARD_MODEL_FIT, WARM_UP, Experiment

from toolgym import cli
from toolgym.envs import InputError
from toolgym.runs.folder import write_atomically

_UNTESTED = ["eval.limit=1", "eval.validation_limit=0", "eval.split=validation"]


@dataclass(frozen=True)
class Runs:
    folder: Path
    experiment: Experiment
    options: list[str]  # They come last in every training command.

    @property
    def env(self) -> list[str]:
        tasks = f"{Path(__file__).with_name('tasks.py')}:{self.experiment.env_class}"
        return [f"env={_quoted(tasks)}", PRECISION, *self.experiment.env.split()]

    def warmed(self) -> Path:
        """The model that every arm and seed starts from."""
        options = [*self.env, *MODEL.split(), *self.experiment.warmup.split(), *self.options]
        return _train(self.folder / WARM_UP, [*options, f"seed={PILOT_SEED}", "steps=0"])

    def trained(self, arm: str, seed: int, rate: float) -> Path:
        options = [*self.env, *self.experiment.budget.split(), *self.experiment.arms[arm].split(), *self.options]
        if "reward=trm" in options and "reward.trm.model=rules" not in options:
            options.append(f"reward.trm.model={_quoted(self.reward_model())}")
        start = [f"model={_quoted(self.warmed())}", "warmup.episodes=0", f"seed={seed}", f"algo.lr={rate}"]
        return _train(self.run_of(arm, seed, rate), options + start)

    def run_of(self, arm: str, seed: int, rate: float) -> Path:
        return self.folder / "train" / f"{arm}-{rate:g}" / str(seed)

    def reward_model(self) -> Path:
        """One for all seeds, from rule-based labels of the warmed-up model's episodes on training tasks."""
        data, out, policy = self.folder / "trm-data", self.folder / "trm", f"model={_quoted(self.warmed())}"
        _run(data, "collect", ["trm", "collect", *self.env, policy, *REWARD_MODEL_DATA.split()])
        _run(data, "label", ["trm", "label", f"data={_quoted(data)}"], has_out=False)
        _run(out, "train", ["trm", "train", f"data={_quoted(data)}", policy, *REWARD_MODEL_FIT.split()])
        return out / "model"

    def evaluate(self, name: str, model: Path, *options: str) -> None:
        _run(self.folder / name, "eval", ["eval", *self.env, f"model={_quoted(model)}", *options])


def _quoted(path: Path | str) -> str:
    return json.dumps(str(path), ensure_ascii=False)


def _train(out: Path, options: list[str]) -> Path:
    _run(out, "train", ["train", *options, *_UNTESTED])
    for spare in ("checkpoints", "reference"):
        shutil.rmtree(out / spare, ignore_errors=True)
    return out / "model"


def _run(out: Path, stage: str, arguments: list[str], *, has_out: bool = True) -> None:
    """The record beside the folder says that the stage is finished, and what it cost."""
    record, log = (out.with_name(f".{out.name}-{stage}.{kind}") for kind in ("json", "log"))
    out.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(record.with_suffix(".lock")):  # Another worker may be on it.
        if record.exists():
            if json.loads(record.read_text())["arguments"] != arguments:
                raise InputError(f"{out} was made with other options. Choose another --folder.")
            return
        is_begun = arguments[0] == "train" and (out / "config.yaml").exists()
        place = [f"{'resume' if is_begun else 'out'}={_quoted(out)}"] * has_out
        print(f"{time.strftime('%H:%M')} {stage} {out}", flush=True)
        started = time.process_time()
        # A new process for each command would spend a tenth of the study's time on imports.
        with log.open("a", buffering=1) as stream, redirect_stdout(stream):
            cli.main([*arguments, *place])
        write_atomically(record, json.dumps({"arguments": arguments, "seconds": time.process_time() - started}))
