"""The one answer that a reply states in words, without a box.

The gold answer plays no part in finding it, so naming several numbers never gives several chances.
"""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

from .notation import OPERATORS, SCALES
from .numerals import DIGITS, NUMBER_WORDS, numbers_in, value_of

_CHARS_READ = 4000  # A conclusion stands at the end.
_MAX_BREAKS = 16  # How many lines and clauses from the end a total's breakdown may start.
_SCALE = "|".join(SCALES)
_PLAIN_MARKS = str.maketrans("\u2019\u2212\u2013", "'--")
_TERM = rf"(?:\\?[$€£¥₹] ?)?(?:\d++ \d++/\d++|\d\d?:\d\d|(?:{DIGITS})(?:e[-+]?\d++)?)(?:[²³π!](?=\W*\w)|[²³π])?"
_QUANTITY = re.compile(
    r"\$\$(?P<display>[^$]++)\$\$|\\\[(?P<bracketed>.{1,400}?)\\\]|\\\((?P<inline>.{1,400}?)\\\)"
    # Two prices in one sentence are no formula.
    r"|(?<!\\)\$(?![^$]*?\d[,.*]* [a-z]{2})(?P<dollars>[^\s$](?:[^$]{0,400}[^\s$\\])?)\$(?!\d)"
    rf"|(?<![\w.^/])(?:-|negative |minus )?√?{_TERM}(?>(?: ?(?:[-+*/\u00d7÷^√]|x(?= )) ?{_TERM})*)"
    rf"(?: ?\\?%| percent\b| (?:(?:{_SCALE})s?|{OPERATORS})\b"
    r"| ?[ap]\.?m\b|[a-z]\b(?<![mgls]))?(?!\d|(?:st|nd|rd|th)\b)",
    re.DOTALL,
)
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\bMr\.)(?<!\bMs\.)(?<!\bDr\.)(?<!\bMrs\.)\**+\s++(?=[^a-z])|\n")
_DISPLAY = re.compile(r"\s*+(\\\[.{1,400}?\\\]|\$\$[^$]++\$\$)", re.DOTALL)
_LIST_MARK = re.compile(r"^[ \t]*+(?:[-*•]|\d\d?[.)]|#++|\**step \d++\W*?) ", re.MULTILINE | re.IGNORECASE)
_CONCLUDES = re.compile(
    r"\b(?:so|therefore|thus|hence|for a (?:\w+ )?total of|which (?:is|means|makes|gives|totals)|totall?ing"
    r"|(?:adds?|adding) up to)\b|, (?:giving|leaving|making|bringing|resulting in|a total of)"
)
_CLAUSE_END = re.compile(r"[,;] | and ")
_DOUBT = re.compile(
    r"\b(?:either|or|maybe|perhaps|possibl[ey]|might|may be|could be|guess|unsure|between|wrong|incorrect|false"
    r"|candidates?|options?|not|no|never|neither|nor|cannot)\b|n't\b|≠|\\neq?\b"
)
_NEGATION = re.compile(r"not|no|never|neither|nor|cannot|n't")
_ALL_IS_WELL = re.compile(
    r"(?:\b(?:no|not|never)|n't)(?: [a-z]++){0,2}? (?:errors?|exceptions?|problems?|issues?|warnings?|fail|remainder)\b"
    r"(?: or [a-z]++)?"
)
_CORRECTS = re.compile(r"\b(?:actually|wait|correction|rather|instead|also|alternatively|but|however|mistake|sorry)\b")
_RETRACTION = re.compile(
    r"\b(?:wrong|incorrect|maybe|perhaps|guess|unsure|or not)\b|(?:not|n't) (?:sure|certain|right|correct|it\b|know)"
)
_DENIED_OR_BOUNDED = re.compile(
    r"(?:(?:\bnot|n't|\bnever|\bcannot)(?: be| equal| to| exactly)*|\b(?:more|less|fewer|greater) than"
    r"|\b(?:over|under|above|below|except|but)|[<>≤≥])[\s*]*+\Z"
)
_LIMIT = re.compile(r"\b(?:at least|at most|(?:is|are|be) up to)[\s*]*+\Z")
_ASKS_LIMIT = re.compile(r"\b(?:least|most|fewest|minimum|maximum|smallest|largest|greatest|up to|need\w*|must|can)\b")
_DENIED_AFTER = re.compile(r"[\s*]*+(?:is(?: not|n't) (?:the |it\b|right|correct)|or (?:more|less|fewer|so)\b)")
_LISTED = re.compile(r"[\s*]*+(?:[a-z]++ )?(?:[,;/-]? ?(?:or|and)|[,;/-]|to)?[\s*]*+")
_UNSOLVED = re.compile(r"(?:\d[a-z](?<![mgl])|\b[a-z] ?[-+/^] ?\d++|\b[a-z]²) ?=[\s*]*+\Z")  # As in 2x = 7.
_ANSWER_IS = re.compile(r"\banswer(?: is\b:?|:)[\s*]*+(.+)", re.IGNORECASE)
_ASIDE = re.compile(r"(?<=[\w%$*])(?<! \*) \((?![\d\s,.;]*+\))[^()]*+\)(?=[.,;:!*]|\Z| [a-z]{2})| because [^,=]*+\Z")
_VERSION = re.compile(r"\b(?:Python [23]|(?i:numpy|scipy|sympy|version) \d++)(?:\.\d++)*+\b(?! ?[-+*/=])")
_NOTE = re.compile(
    r"\W*+(?:(?:note|nb|ps)\**:|p\.s\.|by the way\b)(?!.*\b(?:answer|result|correct|should))", re.IGNORECASE
)
_TOTAL = re.compile(r"\b(?:total|altogether|in all|combined|overall)\b", re.IGNORECASE)
_REMAINDER = re.compile(r"\b(?:left|remain\w*+|rest|other)\b")
_OPENS_PARTS = re.compile(r":(?!\d)|[,;\u2014]| - |\n")
_RESTATES = re.compile(r"\W*+(?:so|therefore|thus|hence|(?:it|that|the result)(?: is|'s)|\Z)")


@dataclass(frozen=True)
class _Quantity:
    text: str
    start: int
    end: int
    is_bold: bool

    @property
    def size(self) -> Fraction | str:
        value = value_of(self.text.strip("\\$€£¥₹%- "))
        return self.text if value is None else value


def stated_answer(reply: str, question: str) -> str | None:
    """The only candidate in the reply's concluding sentence. A hedge, a denial or a list has none."""
    text = _DISPLAY.sub(lambda found: " " + " ".join(found[1].split()), reply[-_CHARS_READ:].translate(_PLAIN_MARKS))
    sentences = [part.strip() for part in _SENTENCE_END.split(_LIST_MARK.sub("", text)) if part.strip()]
    sentences = _without_notes([_VERSION.sub("it", sentence) for sentence in sentences], question)
    sentences = _without_breakdown([_without_asides(sentence, question) for sentence in sentences], question)
    stating = [index for index, part in enumerate(sentences) if _quantities(part) or _ANSWER_IS.search(part)]
    if not stating:
        return None
    announced = [index for index in stating if _ANSWER_IS.search(sentences[index])]
    if announced and _only_explains(sentences[announced[-1] + 1 :], question):
        stating = [index for index in stating if index <= announced[-1]]
    *earlier, last = (sentences[index] for index in stating)
    if _RETRACTION.search(" ".join(sentences[stating[-1] + 1 :]).lower()) or _is_in_doubt(last, question):
        return None
    answer = _only_candidate(last, question)
    rivals = [sentence for sentence in earlier if _ANSWER_IS.search(sentence)]
    if earlier and _is_alternative(earlier[-1], last, question):
        rivals.append(earlier[-1])
    return answer if all(_only_candidate(rival, question) == answer for rival in rivals) else None


def _wavers(text: str, question: str) -> bool:
    return _is_in_doubt(text, question) or bool(_CORRECTS.search(text.lower()))


def _without_notes(sentences: list[str], question: str) -> list[str]:
    """A note after the first number is no conclusion, unless it takes that back."""
    start = next((index + 1 for index, sentence in enumerate(sentences) if _quantities(sentence)), len(sentences))
    return sentences[:start] + [part for part in sentences[start:] if not _NOTE.match(part) or _wavers(part, question)]


def _only_explains(sentences: list[str], question: str) -> bool:
    """Whether what follows "the answer is" is its working, and neither takes it back nor concludes anew."""
    stating = [_QUANTITY.sub("", sentence).lower() for sentence in sentences if _quantities(sentence)]
    return bool(stating) and not _RESTATES.match(stating[-1]) and not any(_wavers(s, question) for s in sentences)


def _without_asides(sentence: str, question: str) -> str:
    """In "72 clips (24 of them in May)" the brackets hold no candidate, unless they hedge or nothing else is new."""
    rest = _ASIDE.sub(lambda aside: aside[0] if _wavers(aside[0], question) else "", sentence)
    if rest != sentence and {quantity.size for quantity in _quantities(rest)} - numbers_in(question):
        return rest
    return sentence


def _without_breakdown(sentences: list[str], question: str) -> list[str]:
    """A total may be followed by its parts, in the same sentence or below it."""
    text = "\n".join(sentences)
    start = max((found.end() for found in _TOTAL.finditer(text)), default=0)
    for cut in list(_OPENS_PARTS.finditer(text, start))[-_MAX_BREAKS:]:
        head, tail = text[: cut.start()].split("\n"), text[cut.end() :]
        stated = _result_sizes(head[-1]) if _TOTAL.search(f"{head[-1]} {question}") else []
        if len(stated) == 1 and _is_breakdown(tail, stated[0], question):
            return head
    return sentences


def _is_breakdown(text: str, total: Fraction, question: str) -> bool:
    """Named parts that make up the total. A text that uses the total goes on working, and bare numbers are a list."""
    parts = [size for line in text.split("\n") for size in _result_sizes(line)]
    return (
        len(parts) > 1
        and total in (sum(parts), sum(set(parts)), math.prod(parts))
        and total not in {*numbers_in(question), *map(value_of, re.findall(DIGITS, text))}
        and bool(re.search("[a-zA-Z]", text.replace(" and ", "")))
        and not (_REMAINDER.search(text.lower()) or _wavers(text, question))
    )


def _result_sizes(sentence: str) -> list[Fraction]:
    quantities = _quantities(sentence)
    results = _results(sentence, quantities) if quantities else []
    return [quantity.size for quantity in results if isinstance(quantity.size, Fraction)]


def _quantities(sentence: str) -> list[_Quantity]:
    quantities = []
    for found in _QUANTITY.finditer(sentence):
        text = (found[found.lastgroup or 0]).strip()
        if re.search(r"\d|\\pi|\\infty", text):
            is_bold = sentence.count("**", 0, found.start()) % 2 == 1
            quantities.append(_Quantity(text, found.start(), found.end(), is_bold))
    return quantities


def _is_in_doubt(sentence: str, question: str) -> bool:
    """A word such as "not" or "between" is no hedge where it repeats the question, nor is the "no" of "no errors"."""

    def doubts(text: str) -> set[str]:
        words = _DOUBT.findall(_ALL_IS_WELL.sub("", text.lower()))
        return {"not" if _NEGATION.fullmatch(word) else word for word in words}

    return sentence.rstrip("* ").endswith("?") or bool(doubts(sentence) - doubts(question))


def _is_alternative(before: str, last: str, question: str) -> bool:
    """Whether the sentence before the conclusion is another guess, as in "It is 7. It is 8.", and not a step."""
    same_form = _QUANTITY.sub("", before).strip(".") == _QUANTITY.sub("", last).strip(".")
    is_guess = re.search(r"\b(?:maybe|perhaps|possibly|might be|could be)\b", before.lower())
    return not re.search(r"\d ?=", last) and bool(same_form or (is_guess and _is_in_doubt(before, question)))


def _only_candidate(sentence: str, question: str) -> str | None:
    quantities = _quantities(sentence)
    stated = _ANSWER_IS.search(sentence)
    if stated and not any(quantity.start >= stated.start(1) for quantity in quantities):
        words = stated[1].strip("*. ")
        return str(NUMBER_WORDS.get(words.lower(), words))
    candidates = _results(sentence, quantities)
    if len({quantity.size for quantity in candidates}) > 1:
        given = numbers_in(question)
        new = [quantity for quantity in candidates if quantity.size not in given]
        bold = [quantity for quantity in candidates if quantity.is_bold]
        candidates = [quantity for quantity in bold if quantity in new] or bold or new
    if len({quantity.size for quantity in candidates}) != 1:
        return None
    chosen, lowered = candidates[-1], sentence.lower()
    beside = (pair for pair in pairwise(quantities) if chosen in pair)
    if (
        any(
            _LISTED.fullmatch(lowered, left.end, right.start) and _is_list(lowered, left, right)
            for left, right in beside
        )
        or _DENIED_OR_BOUNDED.search(lowered, max(0, chosen.start - 40), chosen.start)
        # "At least 5" answers only a question about a limit.
        or (
            _LIMIT.search(lowered, max(0, chosen.start - 40), chosen.start) and not _ASKS_LIMIT.search(question.lower())
        )
        or _UNSOLVED.search(lowered, max(0, chosen.start - 40), chosen.start)
        or _DENIED_AFTER.match(lowered, chosen.end)
    ):
        return None
    return _as_answer(chosen.text, question)


def _is_list(sentence: str, left: _Quantity, right: _Quantity) -> bool:
    """Unlike "7 or 8" and "7, 8", the words "3 bags, 12 apples" and "72 in 2 days" list no candidates."""
    words = re.findall("[a-z]+", sentence[left.end : right.start])
    return not words or words[-1] == "or" or words in (["and"], ["to"])


def _results(sentence: str, quantities: list[_Quantity]) -> list[_Quantity]:
    """The quantities that are no premise. What comes before a "so" or before a worked sum is one."""
    premises = [found.end() for found in _CONCLUDES.finditer(sentence.lower()) if found.end() <= quantities[-1].start]
    clauses: list[list[_Quantity]] = [[]]
    sums: dict[int, _Quantity] = {}  # By clause, what follows its last equals sign.
    end = max(premises, default=0)
    for quantity in [quantity for quantity in quantities if quantity.start >= end]:
        gap, end = sentence[end : quantity.start], quantity.end
        if _CLAUSE_END.search(gap):
            clauses.append([])
        clauses[-1].append(quantity)
        if re.search(r"=|≈|\bequals\b", gap):
            sums[len(clauses) - 1] = quantity
    kept = range(min(sums, default=0), len(clauses))
    return [quantity for index in kept for quantity in ([sums[index]] if index in sums else clauses[index])]


def _as_answer(text: str, question: str) -> str:
    # In a worked sum only the result counts. An equation in x stays whole.
    left, equals, right = text.rpartition("=")
    if equals and not re.search(r"(?<![\\a-zA-Z])[a-zA-Z](?![a-zA-Z])", re.sub(r"\\text\w*\{[^{}]*\}", "", left)):
        text = right
    text = re.sub(r"\A(?:negative|minus) ", "-", text.strip()).replace(" percent", "%")
    # "How many million people?" is answered by the 3 of "3 million".
    scale = re.search(rf" ({_SCALE})\Z", text)
    is_unit = scale and re.search(rf"\b(?:many|in) {scale[1]}", question.lower())
    return text[: scale.start()] if scale and is_unit else text
