"""Whether a maths answer equals the gold. math-verify decides, in a process that can be killed."""

import itertools
import re
import sys
from decimal import Decimal
from pathlib import Path

from ..processes import Worker, WorkerDied, per_process

TIMEOUT = 5
PATIENCE = 120.0  # For a grader that hangs, and so does not keep to its own timeout. Its start counts too.
MAX_ANSWER_CHARS = 2000

_DELIMITERS = re.compile(r"(?<!\\)\$|(?<!\\)\\[()\[\]]")
_E_NOTATION = re.compile(r"(?<![\w.])(?:\d+\.?\d*|\.\d+)[eE][-+]?\d{1,3}(?![\w.])")
_INTEGER = re.compile(r"-?(?:\d+|[1-9]\d{0,2}(?:,\d{3})+)")
_SPACED_THOUSANDS = re.compile(r"(?<![\w.^_])[1-9]\d{0,2}(?:(?: |\\,)\d{3})+(?!\d)")
_ADJACENT_NUMBERS = re.compile(r"(?<![\w.^_])(?<!frac )[\d.]+(?:\s|\\[,;: ])+\d+(?![\d/])")
_PERCENT = re.compile(r"\A(.*?)[% ]*+\Z(?<=%)")
_LATEX_WORDS = re.compile(r"\\(?:text\w*|mbox|mathrm|operatorname|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+")
_WORD = re.compile(r"\b(?!(?:and|sqrt|sin|cos|tan|log|exp)\b)[a-zA-Z]{3,}\b")
_TEXT = re.compile(r"\\(?:text\w*|mbox|mathrm)\s*\{([^{}]*)\}")
_UNIT = re.compile(
    r"(?<=[\d}.)a-z])(?:[\s~]|\\[,;: ])*+\\(?:text\w*|mbox|mathrm)\s*\{(?P<tagged>[^{}]*)\}(?:\^\{?\d\}?)?\Z"
    r"|(?<=[\d}]) (?P<bare>(?:square |cubic )?(?:[a-zA-Z]{3,}|[ckm]?[mgl]|ft|in))(?:\^\{?\d\}?)?\Z"
)
_NO_UNIT = re.compile(r"\d|\b(?:or|and|not|less|more|dozen|hundred|thousand|\w+illion)s?\b|\A\s*(?:i|e|pi)\s*\Z")
_VARIABLE = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]")
_NAME = re.compile(r"[a-zA-Z]{4,}|[A-Z]{2,}|(?i:yes|no|odd)")
_TIME = re.compile(r"0?(\d\d?:\d\d)(?:([ap])m)?")
_BASE = re.compile(r"\A\d+_\{?(\d+)\}?\Z")
_BRACKET_FACTOR = re.compile(r"((?<![\w.^_])\d[\d.]*+|\))(?=\s*+(?:\\left)?\()|(\))(?=\d)")


@per_process
def _grader() -> Worker:
    script = Path(__file__).with_name("maths_worker.py")
    return Worker("The maths grader", [sys.executable, "-P", str(script), str(TIMEOUT)])


def _cleaned(text: str) -> str:
    bare = _DELIMITERS.sub("", re.sub(r"\$,\$", ", ", text)).strip().removesuffix(".").replace("\\%", "%").strip()
    bare = _SPACED_THOUSANDS.sub(lambda found: re.sub(r"\D", "", found[0]), bare)
    # Python prints 1e-07, which LaTeX would read as a product with Euler's number.
    return _E_NOTATION.sub(lambda found: f"{Decimal(found[0]):f}", " ".join(bare.split()))


def _is_formula(text: str) -> bool:
    """math-verify would pick a number out of a sentence or out of stray braces, and add up the two in "10 2"."""
    is_prose = len(_WORD.findall(_LATEX_WORDS.sub(" ", text))) > 1  # One word may be a unit.
    depths = itertools.accumulate(1 if brace == "{" else -1 for brace in re.findall(r"(?<!\\)[{}]", text))
    return not is_prose and not _ADJACENT_NUMBERS.search(text) and min(depths, default=0) >= 0


def _without_unit(text: str, *, short_too: bool) -> str:
    """A short bare word, such as the m of `2 m`, may as well be a variable."""
    found = _UNIT.search(text)
    if not found or _NO_UNIT.search(found["tagged"] or found["bare"] or ""):
        return text
    could_be_variables = found["bare"] and len(found["bare"]) < 4
    return text if could_be_variables and not short_too else text[: found.start()]


def _verdict_on_text(answer: str, gold: str) -> bool | None:
    """For golds that math-verify would misread: a word as a product, a time as a ratio, a number without its base."""
    given, wanted = (re.sub(r"[\s.]|\\[!,; ]", "", _TEXT.sub(r"\1", text)) for text in (answer, gold))
    if _NAME.fullmatch(wanted) and " " not in gold.replace("{ ", "{"):
        return given.casefold() == wanted.casefold()
    if (clock := _TIME.fullmatch(wanted.lower())) and (own := _TIME.fullmatch(given.lower())):
        return own[1] == clock[1] and (own[2] == clock[2] or None in (own[2], clock[2]))
    bases = [found[1] for text in (given, wanted) if (found := _BASE.match(text))]
    return False if len(set(bases)) > 1 else None


def probe() -> None:
    """Raise `BackendError` if the grader cannot run."""
    _grader().ask(["1", "1"], PATIENCE, bool)


def is_equal(answer: str, gold: str) -> bool:
    """An answer that takes too long to compare is wrong. Any thread may call this."""
    if len(answer) > max(MAX_ANSWER_CHARS, 2 * len(gold)):
        return False
    answer, gold = _cleaned(answer), _cleaned(gold)
    if not answer or answer == gold:
        return bool(answer)
    if answer.endswith("%") or gold.endswith("%"):
        # Data sets leave open whether 25% is 25 or 0.25.
        readings = (r"\1", r"\\frac{\1}{100}")
        return any(is_equal(*(_PERCENT.sub(form, text) for text in (answer, gold))) for form in readings)
    if (verdict := _verdict_on_text(answer, gold)) is not None:
        return verdict
    gold = _without_unit(gold, short_too=False)
    answer = _without_unit(answer, short_too=not _VARIABLE.search(gold))
    if "=" in answer and "=" not in gold and not re.search("[a-zA-Z]", answer.partition("=")[0]):
        return all(is_equal(side, gold) for side in answer.split("="))
    if re.search(r"\d, \d", gold) and _INTEGER.fullmatch(answer):
        answer = answer.replace(",", ", ")
    if _INTEGER.fullmatch(answer) and _INTEGER.fullmatch(gold):
        return Decimal(answer.replace(",", "")) == Decimal(gold.replace(",", ""))
    if not _is_formula(answer):
        return answer.casefold() == _TEXT.sub(r"\1", gold).strip().casefold()
    try:
        # It would read 2(3) as a mixed number, and add.
        pair = [_BRACKET_FACTOR.sub(r"\g<0> \\cdot ", text) for text in (answer, gold)]
        return bool(_grader().ask(pair, PATIENCE, bool))
    except WorkerDied as death:
        if "Timeout (" in death.log:  # What the watchdog writes.
            return False
        raise
