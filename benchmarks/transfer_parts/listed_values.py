"""Turns a request for one call into a request for several, as in "the tide at Dover and Hull"."""

import random
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .examples import Example
from .quality import fault

SHARE = 0.35  # Of the examples that have a value to vary.
LENGTHS = (2, 2, 3, 3, 4)
_NAME_OR_NUMBER = re.compile(r"[A-Z]\w+( [A-Z]\w+){0,2}|\d+(\.\d+)?")


def with_listed_values(pool: Sequence[Example], rng: random.Random) -> list[Example]:
    """Return the pool with some examples varied. Further values are those of parameters of the same name and type."""
    values: dict[tuple[str, type], dict[Any, None]] = defaultdict(dict)
    for example in pool:
        for key, value in _variable(example).items():
            values[key, type(value)][value] = None

    def varied(example: Example) -> Example:
        length, lists = rng.choice(LENGTHS), {}
        for key, value in _variable(example).items():
            others = [other for other in values[key, type(value)] if str(other) not in example.text]
            if len(others) >= length:
                lists[key] = [value, *rng.sample(others, length - 1)]
        if not lists or rng.random() > SHARE:
            return example
        listed = listing(example, dict(rng.sample(list(lists.items()), rng.randint(1, min(2, len(lists))))))
        return example if fault(listed) else listed

    return list(map(varied, pool))


def listing(example: Example, lists: dict[str, list[Any]]) -> Example:
    """Return the example with a list in place of each of these arguments, and a call for each place in the lists."""
    (call,), text = example.calls, example.text
    for key, values in lists.items():
        mention = _mentions(call.keywords[key], text)[0]
        *first, last = (f"{mention[1]}{value}{mention[1]}" for value in values)
        text = f"{text[: mention.start()]}{', '.join(first)} and {last}{text[mention.end() :]}"
    if len(lists) > 1:
        text = re.sub(r"([.?]?)$", r", respectively\1", text, count=1)
    changes = (dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True))
    calls = tuple(replace(call, keywords={**call.keywords, **change}) for change in changes)
    return replace(example, text=text, calls=calls)


def _variable(example: Example) -> dict[str, Any]:
    """Return the arguments of a lone call that are names or numbers, and that the request states exactly once."""
    arguments = example.calls[0].keywords if len(example.calls) == 1 else {}
    return {
        key: value
        for key, value in arguments.items()
        if _NAME_OR_NUMBER.fullmatch(str(value))
        and len(_mentions(value, example.text)) == 1
        and sum(str(value) in str(other) for other in arguments.values()) == 1
    }


def _mentions(value: Any, text: str) -> list[re.Match[str]]:
    return list(re.finditer(rf"""(?<= )(["']?){re.escape(str(value))}\1(?=[,.?]?( |$))""", text))
