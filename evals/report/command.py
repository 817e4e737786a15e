"""`toolgym view DIR`: one page that needs no server and no network."""

import argparse
import base64
import gzip
import hashlib
import json
import logging
import math
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from ...envs import InputError
from ..command import as_command
from ..display import progress
from ..records import Record, groups_of, read_records
from ..results import read_summary
from ..run_folder import read_config, write_atomically
from .episodes import show_group

# The page unpacks a chunk only when one of its episodes is opened.
EPISODES_PER_CHUNK = 100
_PHASE_ORDER = ("base", "before_rl", "train", "validation", "final", "eval")
logger = logging.getLogger(__name__)


def render(folder: Path) -> str:
    config, summary = read_config(folder), read_summary(folder)
    sources = sorted(folder.glob("episodes/[!.]*.jsonl"), key=_place)
    if "env" not in config or not (sources or (folder / "metrics.jsonl").exists()):
        raise InputError(f"{folder} holds no episodes to show.")
    rows: list[list[Any]] = []
    chunks: list[str] = []
    pending: list[Any] = []
    first_row = 0
    with progress("Reading episodes", len(sources)) as advance:
        for file in sources:
            phase, _, step = file.stem.partition("-")
            # An evaluation that was resumed, and is not yet finished, holds a failed episode beside its retry.
            latest = {record.get("job", -number): record for number, record in enumerate(read_records(file), 1)}
            for group in groups_of(list(latest.values())):
                for member, record in enumerate(group):
                    at = int(step) if step.isdigit() and phase != "collect" else None
                    rows.append([phase, at, *_row(record), len(chunks), len(pending), member])
                pending.append(show_group(group, config))
                if len(rows) - first_row >= EPISODES_PER_CHUNK:
                    chunks.append(_packed(pending))
                    pending, first_row = [], len(rows)
            advance()
    index = {"name": folder.resolve().name, "about": _about(config), "summary": summary, "rows": rows}
    blobs = [_packed(index | {"curves": _curves(folder / "metrics.jsonl")}), *chunks, _packed(pending)]
    page, style, script = (
        files(__package__).joinpath(f"page.{own}").read_text("utf-8") for own in ("html", "css", "js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    data = "\n".join(f'<script type="application/gzip">{blob}</script>' for blob in blobs)
    return Template(page).substitute(style=style, script=script, digest=digest, data=data)


def _place(file: Path) -> tuple[int, str]:
    phase = file.stem.partition("-")[0]
    return _PHASE_ORDER.index(phase) if phase in _PHASE_ORDER else len(_PHASE_ORDER), file.name


def _row(record: Record) -> list[Any]:
    steps = record["steps"]
    calls = [call for step in steps for call in step["calls"]]
    last = {} if record["failure"] else steps[-1]
    outcome = "infrastructure" if record["failure"] else "success" if last["success"] else "failure"
    errors = sorted({call["error"] for call in calls if call["error"]})
    return [record["task_id"], outcome, record.get("reward"), len(calls), errors, last.get("stop_reason")]


def _about(config: dict[str, Any]) -> list[str]:
    parts = (config.get("suite") or config["env"]["id"], config.get("model"), config.get("algo", {}).get("name"))
    return [*filter(None, parts), f"{config['reward']['name']} reward"]


def _curves(file: Path) -> dict[str, dict[str, list[list[float]]]]:
    """By metric and then by phase, the points of step and value."""
    curves: dict[str, dict[str, list[list[float]]]] = {}
    for record in read_records(file) if file.exists() else ():
        phase = str(record["phase"])
        phase = {"base": "base model", "before_rl": "test", "final": "test"}.get(phase, phase)
        for name in record.keys() - {"version", "phase", "step"} if phase != "eval" else ():
            if isinstance(record[name], int | float) and math.isfinite(record[name]):
                # Warm-up steps are not RL steps, so the two share no axis.
                key = f"warm-up {name}" if phase == "warmup" else name
                curves.setdefault(key, {}).setdefault(phase, []).append([record["step"], record[name]])
    return dict(sorted(curves.items()))


def _packed(value: Any) -> str:
    """Base64 has no character that means something in a page, so no text can leave its place."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return base64.b64encode(gzip.compress(json.dumps(finite, separators=(",", ":")).encode(), 6, mtime=0)).decode()


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a run's curves and episodes as one page.")
    parser.add_argument("run", type=Path, help="the folder of a training run or an evaluation, finished or not")
    parser.add_argument("--out", type=Path, help="RUN/report.html by default")
    options = parser.parse_args()
    with as_command():
        folder = options.run.expanduser()
        out = (options.out or folder / "report.html").expanduser()
        if out.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"--out names the page's file, which ends in .html, and not {out}.")
        page = render(folder)
        try:
            write_atomically(out, page)
        except OSError as error:
            raise InputError(f"Cannot write {out}: {error.strerror}") from None
        logger.info("Open %s", out.resolve().as_uri())
