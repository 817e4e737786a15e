"""The study's tables and its plot, from its finished runs."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import NormalDist, fmean

import behaviour
import numpy as np
from plan import PILOT_SEED, RATES, WARM_UP
from runs import Runs

from toolgym.evals.compare import Comparison, compare
from toolgym.runs.records import Record, episode_of, read_records
from toolgym.runs.results import Result, read_summary, result_of

# An effect of so many half-widths of the 95% interval is detected four times in five.
_DETECTABLE = 1 + NormalDist().inv_cdf(0.8) / NormalDist().inv_cdf(0.975)
# Between nearly equal models the interval shrinks to nothing, but the test still needs about so many tasks to flip.
_FEWEST_FLIPS = 7


def pilot_tables(name: str, runs: Runs) -> str:
    records = _records([result_of(runs.folder / "room")])
    room = {
        "Success": _share([episode_of(record).success for record in records]),
        "Groups with a success and a failure": _share(behaviour.mixed_groups(records)),
        "Pairs that the baseline's reward misranks": _share(behaviour.misranked_pairs(records)),
    } | _behaviours(runs, records)
    rates = (
        [str(rate), f"{read_summary(runs.folder / 'validation' / str(rate))['success']:.1%}"]
        for rate in (WARM_UP, *RATES)
    )
    first, second = _table(("Sampled after the warm-up", "Share"), room.items()), _table(("Rate", "Success"), rates)
    return f"### {name.capitalize()}\n\n{first}\n{second}"


def tables(name: str, runs: Runs, seeds: int) -> str:
    experiment, tests = runs.experiment, runs.folder / "test"
    results = {WARM_UP: [result_of(tests / WARM_UP / str(PILOT_SEED))]}
    results |= {arm: [result_of(tests / arm / str(seed)) for seed in range(seeds)] for arm in experiment.arms}
    arms = _table(
        ("Arm", "Success (each seed)", "Calls", *experiment.behaviours),
        ([arm, *_arm_figures(runs, found)] for arm, found in results.items()),
    )
    differences = _table(
        ("Difference", "Points of success", "p", "Smallest detectable", "Calls"),
        (
            [f"{second} minus {first}", *_difference_figures(results[first], results[second])]
            for first, second in (*experiment.comparisons, *((WARM_UP, arm) for arm in experiment.arms))
        ),
    )
    text = f"### {name.capitalize()}\n\n{arms}\n{differences}"
    return f"{text}\n{_reward_model_table(model)}" if (model := runs.folder / "trm").exists() else text


def _records(results: Iterable[Result]) -> list[Record]:
    return [record for result in results for record in result.records() if not record["failure"]]


def _behaviours(runs: Runs, records: Sequence[Record]) -> dict[str, str]:
    episodes = list(map(episode_of, records))
    return {title: _share(cases(episodes)) for title, cases in runs.experiment.behaviours.items()}


def _share(cases: list[bool]) -> str:
    return f"{fmean(cases):.1%} of {len(cases)}" if cases else "no case"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *rows))


def _arm_figures(runs: Runs, results: list[Result]) -> list[str]:
    records, shares = _records(results), [result.summary["success"] for result in results]
    success = f"{fmean(shares):.1%} ({', '.join(f'{100 * share:.1f}' for share in shares)})"
    calls = f"{fmean(len(episode_of(record).calls) for record in records):.2f}"
    return [success, calls, *_behaviours(runs, records).values()]


def _difference_figures(a: list[Result], b: list[Result]) -> list[str]:
    found, calls = compare(a, b), compare(a, b, "calls")
    low, high = found["interval"]
    detectable = max(_DETECTABLE * (high - low) / 2, _FEWEST_FLIPS / found["tasks"] / len(b))
    return [_gap(found, 100, 1), f"{found['p_value']:.2g}", f"{100 * detectable:.1f}", _gap(calls, 1, 2)]


def _gap(found: Comparison, scale: int, digits: int) -> str:
    gap, low, high = (f"{scale * value:+.{digits}f}" for value in (found["difference"], *found["interval"]))
    return f"{gap} ({low} to {high})"


def _reward_model_table(folder: Path) -> str:
    def cell(figure: float | None) -> str:
        return "-" if figure is None else f"{figure:.3f}"

    rows = (
        [f"{name.replace('_', ' ')} ({figures['calls']})", f"{figures['useful']:.0%}", str(figures["pairs"])]
        + [cell(figures["model"][metric]) for metric in ("pair_accuracy", "auroc")]
        for subsets in read_summary(folder)["held_out"].values()
        for name, figures in subsets.items()
    )
    return _table(("The reward model's held-out calls", "Useful", "Pairs", "Pair accuracy", "AUROC"), rows)


def plot(studies: Mapping[str, Runs], seeds: int, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.2 * len(studies)), layout="constrained")
    for row, (name, runs) in zip(figure.subplots(len(studies), 2, squeeze=False), studies.items(), strict=True):
        for arm in runs.experiment.arms:
            logs = (runs.run_of(arm, seed, runs.experiment.rate) / "metrics.jsonl" for seed in range(seeds))
            by_seed = [[record for record in read_records(log) if record["phase"] == "train"] for log in logs]
            for axes, metric in zip(row, ("success", "calls"), strict=True):
                means = np.mean([[record[metric] for record in records] for records in by_seed], axis=0)
                axes.plot(range(1, len(means) + 1), means, label=arm)
                axes.set(title=f"{name}: {metric} per training episode, mean of {seeds} seeds", xlabel="step")
        row[1].legend()
    figure.savefig(file, dpi=100)
