"""Taking the answer from a reply, and comparing it as text."""

import re
import string
from collections import Counter
from collections.abc import Iterable

_BRACES = re.compile(r"\\boxed\s*\{|\\.|[{}]", re.DOTALL)
_PUNCTUATION = str.maketrans("", "", string.punctuation)


def extract_answer(reply: str) -> str:
    """The last complete <answer> or \\boxed{}, else the whole reply."""
    end = reply.rfind("</answer>")
    start = reply.rfind("<answer>", 0, max(end, 0))
    found = [(start, reply[start + len("<answer>") : reply.index("</answer>", start)])] if start >= 0 else []
    if box := last_box(reply):
        found.append((box.start, reply[box]))
    return max(found, default=(0, reply))[1].strip()


def last_box(text: str) -> slice | None:
    """Where the content of the last complete \\boxed{} is."""
    opened: list[int | None] = []
    last = None
    for token in _BRACES.finditer(text):
        if token[0] == "{" or token[0].startswith("\\boxed"):
            opened.append(None if token[0] == "{" else token.end())
        elif token[0] == "}" and opened and (start := opened.pop()) and (last is None or start > last.start):
            last = slice(start, token.start())
    return last


def words(answer: str) -> list[str]:
    """The answer in lower case, without punctuation and articles, as SQuAD and Search-R1 compare it."""
    return re.sub(r"\b(?:a|an|the)\b", " ", answer.lower().translate(_PUNCTUATION)).split()


def exact_match(answer: str, golds: Iterable[str]) -> bool:
    """A gold that has no words left, such as "A+", must be given as it stands, so that an empty answer never passes."""
    given = words(answer)
    if not given:
        return bool(answer.strip()) and any(answer.strip().lower() == gold.strip().lower() for gold in golds)
    # A table that holds the year 1969 among gaps saves it as 1969.0.
    return any(given in (words(gold), words(re.sub(r"\A(\d+)\.0\Z", r"\1", gold))) for gold in golds)


def contains(text: str, golds: Iterable[str]) -> bool:
    """Whether the words of some gold stand together in the text."""
    padded = f" {' '.join(words(text))} "
    return any(f" {' '.join(gold)} " in padded for gold in map(words, golds) if gold)


def f1(answer: str, golds: list[str]) -> float:
    """The best overlap of words with any gold."""
    if exact_match(answer, golds):
        return 1.0
    given = Counter(words(answer))
    wanted = (Counter(words(gold)) for gold in golds)
    return max(2 * (given & gold).total() / max(1, given.total() + gold.total()) for gold in wanted)
