"""Taking the answer from a reply, and comparing it as text."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable

_BRACES = re.compile(r"\\boxed\s*\{|\\.|[{}]", re.DOTALL)
_LATEX_SPACING = re.compile(r"\\(?:q?quad|text\w*|mbox|[,;! ()\[\]])|[$*{}]")
# What stands between the parts of one answer, as in `x = \boxed{3} or x = \boxed{5}`.
_CONNECTIVE = re.compile(r"\s*+(?P<word>[,;]?\s*+(?:and|or)\b|[,;])?\s*+(?:[\w\\]++\s*+=\s*+)?")
# After these a box replaces the earlier ones: it corrects them, restates them, or follows from them.
_REPLACES = re.compile(
    r"\n\s*\n|\A\s*+(?:=|≈|\\approx)"
    r"|\b(?:rather|actually|wait|sorry|mistake|correction|instead|final(?:ly)?|therefore|thus|hence|so|then|total)\b",
    re.IGNORECASE,
)
_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)
_IGNORED_CATEGORIES = {"Pc", "Pd", "Pe", "Pf", "Pi", "Po", "Ps", "Cf"}  # Punctuation and invisible marks.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\(?:text\w*|math(?:rm|bf|it)|mbox|emph)\s*(?=\{)|\\(?=[#%&$_])|['\u2018\u2019\u02bc`{}*]", ""),
        (r"\\[,; ]", " "),
        (r"(?<=[a-z])[\u0300-\u036f]+", ""),  # Accents on Latin letters.
        (r"[\u2010-\u2015\u2212]", "-"),
        ("\u2044", "/"),
        (r"(?<=\d),(?=\d{3}(?!\d))|(?<=\b[a-z])\.(?=[a-z]\b)", ""),  # 1,000 and U.S.A.
        (r"(?<=\d) ?-++ ?(?=\d)", " "),  # A range, whose dash is no sign.
    )
]
# A number with its sign and point, a word with the signs of C++, F# or B-, or one other character.
_TOKEN = re.compile(r"(?:(?<![\w.-])-?\.?)?\d+(?:[.:/]\d+)*|\b[a-z]-\Z|[^\W\d_]+(?:[+#]++(?!\w))?|\S")


def extract_answer(reply: str) -> str:
    """The marked answer, else the whole reply."""
    marked = marked_answer(reply)
    return reply.strip() if marked is None else marked


def marked_answer(reply: str) -> str | None:
    """The content of the last complete <answer> or \\boxed{}. Boxes that are offered side by side give a list."""
    end = reply.rfind("</answer>")
    start = reply.rfind("<answer>", 0, max(end, 0))
    boxes = find_boxes(reply)
    if boxes and boxes[-1].start > start:
        return boxed_answer(reply[max(start, 0) :])
    return reply[start + len("<answer>") : reply.index("</answer>", start)].strip() if start >= 0 else None


def find_boxes(text: str) -> list[slice]:
    """Where the contents of the complete boxes are. Of nested boxes the inner one counts. Empty ones count last."""
    opened: list[int | None] = []
    boxes: list[slice] = []
    for token in _BRACES.finditer(text):
        if token[0] == "{" or token[0].startswith("\\boxed"):
            opened.append(None if token[0] == "{" else token.end())
        elif token[0] == "}" and opened and (start := opened.pop()) and (not boxes or start > boxes[-1].start):
            boxes.append(slice(start, token.start()))
    return [box for box in boxes if text[box].strip()] or boxes[-1:]


def boxed_answer(text: str, *, trusted: bool = False) -> str | None:
    """The last box, joined by commas to the earlier ones that it does not replace.

    A `trusted` text, such as a data set's solution, does not hedge, so only a list of boxes is joined.
    """
    boxes = find_boxes(text)
    if not boxes:
        return None
    parts = [text[boxes[-1]].strip()]
    seen = set(parts)
    for earlier, later in zip(boxes[-2::-1], boxes[:0:-1], strict=True):
        gap = _LATEX_SPACING.sub(" ", text[earlier.stop + 1 : text.rindex("\\boxed", 0, later.start)])
        connective = _CONNECTIVE.fullmatch(gap)
        if not connective and (trusted or _REPLACES.search(gap)):
            break
        part = text[earlier].strip()
        if part not in seen or (connective and connective["word"]):
            parts.append(part)
            seen.add(part)
    return ", ".join(reversed(parts))


def words(text: str) -> list[str]:
    """The text's words and numbers, without case, accents, articles, and punctuation that carries no meaning."""
    text = unicodedata.normalize("NFKD", " ".join(text.split())).casefold()
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    tokens = [token for token in _TOKEN.findall(text) if not _is_punctuation(token)]
    # A last "a" is a name, as in "vitamin A".
    return [token for token in tokens[:-1] if token not in ("a", "an", "the")] + [t for t in tokens[-1:] if t != "the"]


def _is_punctuation(token: str) -> bool:
    return len(token) == 1 and (token in string.punctuation or unicodedata.category(token) in _IGNORED_CATEGORIES)


def _spelling(text: str) -> str:
    """Spaces count only between numbers, so that "Spider-Man", "Spider Man" and "Spiderman" are one answer."""
    return re.sub(r"(?<!\d) | (?![\d.])", "", " ".join(words(text)))


def exact_match(answer: str, golds: Iterable[str]) -> bool:
    """A gold that has no words, such as "?", must be given as it stands, so that an empty answer never passes."""
    given = _spelling(answer)
    if not given:
        return bool(answer.strip()) and any(answer.strip().lower() == gold.strip().lower() for gold in golds)
    # A table that holds the year 1969 among gaps saves it as 1969.0.
    return any(given in (_spelling(gold), _spelling(re.sub(r"\A(\d+)\.0\Z", r"\1", gold))) for gold in golds)


def published_exact_match(answer: str, golds: Iterable[str]) -> bool:
    """The rule of SQuAD and Search-R1. It deletes ASCII punctuation, so it takes "15 million" for "1.5 million"."""

    def normalised(text: str) -> list[str]:
        return re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_ASCII_PUNCTUATION)).split()

    return bool(answer) and normalised(answer) in map(normalised, golds)


def golds_in(text: str, golds: Iterable[str]) -> list[str]:
    """The golds whose words stand together in the text."""
    padded = f" {' '.join(words(text))} "
    return [gold for gold in golds if (wanted := words(gold)) and f" {' '.join(wanted)} " in padded]


def contains(text: str, golds: Iterable[str]) -> bool:
    return bool(golds_in(text, golds))


def f1(answer: str, golds: list[str]) -> float:
    """The best overlap of words with any gold."""
    if exact_match(answer, golds):
        return 1.0
    given = Counter(words(answer))
    wanted = (Counter(words(gold)) for gold in golds)
    return max(2 * (given & gold).total() / max(1, given.total() + gold.total()) for gold in wanted)
