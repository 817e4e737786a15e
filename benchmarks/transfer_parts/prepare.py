"""Makes the rows for the warm-up, for RL and for validation."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from toolgym.envs import InputError

from .examples import Example
from .listed_values import with_listed_values
from .lookalikes import Lookalikes
from .quality import fault
from .similarity import keywords
from .tool_lists import ToolLists

BATCH_SIZE = 8
BATCHES = {"warmup": 60, "rl": 96, "validation": 8}
VALIDATION_SHARE = 0.1


def prepare(
    examples: Iterable[Example], lookalikes: Lookalikes, seed: int
) -> tuple[dict[str, list[Example]], dict[str, Any]]:
    """Return each part's rows in the order of their batches, and the counts of what was removed and what was made."""
    kept: dict[str, Example] = {}
    outcomes: dict[str, Counter[str]] = {}
    for example in examples:
        resemblance = lookalikes.resemblance(example)
        reason = f"resembles_test_{resemblance}" if resemblance else fault(example)
        outcome = reason or ("repeated" if example.text in kept else "kept")
        outcomes.setdefault(example.source, Counter())[outcome] += 1
        if outcome == "kept":
            kept[example.text] = example

    def batches(is_held_out: bool, count: int) -> list[list[Example]]:
        pool = [each for each in kept.values() if set(map(_is_held_out, each.tool_names)) == {is_held_out}]
        rng = random.Random(f"{seed}/{is_held_out}")
        pool = with_listed_values(pool, rng)
        # Joined and varied requests may resemble a test task although none of their parts does.
        lists = ([row for row in rows if not lookalikes.resemblance(row)] for rows in ToolLists(pool, rng))
        found = list(islice(_full_batches(lists), count))
        if len(found) < count:
            raise InputError(f"The {len(pool)} usable examples fill only {len(found)} of {count} batches.")
        return rng.sample(found, count)

    training = batches(False, BATCHES["warmup"] + BATCHES["rl"])
    parts = {
        "warmup": training[: BATCHES["warmup"]],
        "rl": training[BATCHES["warmup"] :],
        "validation": batches(True, BATCHES["validation"]),
    }
    rows = {name: [row for batch in part for row in batch] for name, part in parts.items()}
    made = {
        name: {"kinds": Counter(r.kind for r in part), "sources": Counter(r.source for r in part)}
        for name, part in rows.items()
    }
    return rows, {"examples": outcomes, "rows": made}


def _is_held_out(tool_name: str) -> bool:
    """Whether a tool is kept for validation. That is the same for every seed, and for each spelling of its name."""
    return random.Random(" ".join(sorted(keywords(tool_name)))).random() < VALIDATION_SHARE


def _full_batches(lists: Iterable[Sequence[Example]]) -> Iterator[list[Example]]:
    """Pack the lists' rows into batches, and split no list between two."""
    unfilled: list[list[Example]] = []
    for rows in lists:
        batch = next((batch for batch in unfilled if len(batch) + len(rows) <= BATCH_SIZE), None)
        if batch is None:
            unfilled.append(batch := [])
        batch += rows
        if len(batch) == BATCH_SIZE:
            unfilled.remove(batch)
            yield batch
