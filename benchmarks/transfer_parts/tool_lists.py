"""Builds groups of rows that share one list of tools, so that a batch computes that list once."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from toolgym.envs import Schema

from .examples import Example
from .quality import MAX_CALLS, MAX_TOOLS
from .similarity import TextIndex, keywords, purpose, split_words

# How often each source starts a list, while it has examples left.
SOURCE_WEIGHTS = {"seal_tools": 0.55, "toolrl": 0.35, "glaive": 0.07, "generated": 0.03}
LIST_SIZES = (1, 1, 1, 1, 2, 2, 3)
MAX_FITTING = 4  # The most examples of a list that its tools fit.
DECLINES_PER_CALL_ROW = 0.35
JOINED_PARTS = (1, 2, 2, 3)
MAX_COVERAGE = 0.55  # A tool may fit a request that has more of its keywords.
CANDIDATES = 5  # A list's first example is the most instructive of so many.
NEAREST = 2  # A related example is drawn from so many.
_JOINERS = (" ", " ", " Also: ", "\n")


class ToolLists:
    """Draws lists from a pool of examples. An example is answered under at most one list, and declined under one."""

    def __init__(self, pool: Sequence[Example], rng: random.Random) -> None:
        self._pool, self._rng = rng.sample(pool, len(pool)), rng
        self._unused = dict.fromkeys(self._pool)
        self._declined: set[Example] = set()
        self._index = TextIndex(map(_topic, self._pool))

    def __iter__(self) -> Iterator[list[Example]]:
        while self._unused:
            sources = sorted({example.source for example in self._unused})
            (source,) = self._rng.choices(sources, [SOURCE_WEIGHTS[name] for name in sources])
            yield self._rows(self._first(source))

    def may_fit(self, tool: Schema, example: Example) -> bool:
        """Whether a tool could serve an example in place of the example's own tools. In doubt, it could."""
        coverage = self._index.coverage
        # Names that end alike, such as get_drug_price and get_medicine_price, may differ only by a synonym.
        if tool["name"] in example.tool_names or any(_head(tool) & _head(needed) for needed in example.tools):
            return True
        if max(coverage(tool[field], _topic(example)) for field in ("name", "description")) > MAX_COVERAGE:
            return True
        offered = " ".join([purpose(tool), *map(str, tool["parameters"]["properties"].items())])
        return any(
            coverage(needed[key], offered) > MAX_COVERAGE for needed in example.tools for key in ("name", "description")
        )

    def _first(self, source: str) -> Example:
        candidates = [example for example in self._unused if example.source == source]

        def worth(first: Example) -> float:
            # Further requests for the same tool share the cost of its schema.
            requests = sum(other.tools == first.tools for other in candidates)
            return self._instructiveness(first) + 0.15 * min(3, requests)

        return max(self._rng.sample(candidates, min(CANDIDATES, len(candidates))), key=worth)

    def _instructiveness(self, example: Example) -> float:
        """Score an example higher for typed values, and lower for repeating the words of its tool's description.

        If all answered requests repeated those words, the model would learn to decline any request that does not.
        """
        typed = sum(not isinstance(value, str) for call in example.calls for value in call.keywords.values())
        overlap = self._index.coverage(" ".join(map(purpose, example.tools)), example.text)
        return 0.2 * min(3, typed / len(example.calls)) - overlap

    def _related(self, tools: Sequence[Schema], is_wanted: Callable[[Example], bool]) -> Example | None:
        """Draw one of the examples that are closest in topic to these tools, although none of the tools fits it."""
        cosines = self._index.cosines(" ".join(map(purpose, tools)))
        nearest: list[Example] = []
        for index in sorted(range(len(self._pool)), key=lambda index: -cosines.get(index, 0.0)):
            example = self._pool[index]
            if is_wanted(example) and not any(self.may_fit(tool, example) for tool in tools):
                nearest.append(example)
            if len(nearest) == NEAREST:
                break
        return self._rng.choice(nearest) if nearest else None

    def _rows(self, first: Example) -> list[Example]:
        rng, fitting, tools = self._rng, [first], list(first.tools)
        size = min(MAX_TOOLS, max(len(tools), rng.choice(LIST_SIZES)))

        def can_join(example: Example) -> bool:
            if example not in self._unused or len(tools) + len(example.tools) > size:
                return False
            return not any(self.may_fit(tool, earlier) for tool in example.tools for earlier in fitting)

        while other := self._related(tools, can_join):
            fitting.append(other)
            tools += other.tools
        further = [example for example in self._unused if all(tool in tools for tool in example.tools)]
        for example in sorted(further, key=self._instructiveness, reverse=True):
            if len(fitting) < MAX_FITTING and all(example.calls != earlier.calls for earlier in fitting):
                fitting.append(example)
        for example in fitting:
            del self._unused[example]

        answered = self._requests(fitting)
        rows = [self._joined(parts) for parts in answered]
        # A declined request mirrors an answered one in its sources and its length, so its wording is no cue.
        for parts in answered:
            if rng.random() < DECLINES_PER_CALL_ROW:
                unfit = list(filter(None, (self._to_decline(tools, part) for part in parts)))
                rows += [replace(self._joined(unfit), calls=())] if unfit else []
        rng.shuffle(tools)
        return [replace(row, tools=tuple(tools)) for row in rows]

    def _requests(self, fitting: Sequence[Example]) -> list[list[Example]]:
        """Return the parts of each request. Often a few examples are joined in one, which needs all their calls."""
        examples = self._rng.sample(fitting, len(fitting))
        joined = examples[: self._rng.choice(JOINED_PARTS)]
        calls = [repr(call) for part in joined for call in part.calls]
        if len(calls) > MAX_CALLS or len(set(calls)) < len(calls):
            joined = joined[:1]
        return [joined, *([example] for example in examples[len(joined) :])]

    def _to_decline(self, tools: Sequence[Schema], like: Example) -> Example | None:
        def is_wanted(example: Example) -> bool:
            is_alike = example.source == like.source and (len(example.calls) > 1) == (len(like.calls) > 1)
            return is_alike and example not in self._declined

        if found := self._related(tools, is_wanted):
            self._declined.add(found)
        return found

    def _joined(self, parts: Sequence[Example]) -> Example:
        text = self._rng.choice(_JOINERS).join(part.text for part in parts)
        return replace(parts[0], text=text, calls=tuple(call for part in parts for call in part.calls))


def _head(tool: Schema) -> frozenset[str]:
    """Return the last keyword of a tool's name, if it has one."""
    return next(filter(None, map(keywords, reversed(split_words(tool["name"])))), frozenset())


def _topic(example: Example) -> str:
    return " ".join([example.text, *map(purpose, example.tools)])
