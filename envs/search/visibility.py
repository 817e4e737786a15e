"""What is left of each line of a result after the result was shortened."""

from collections.abc import Iterator, Sequence


def visible_parts(lines: Sequence[str], shown: str) -> Iterator[str]:
    """The part of each line that lies in the start or in the end of the result, which a cut leaves."""
    whole = "\n".join(lines)
    head_end = _shared_start(whole, shown)
    tail_start = len(whole) - _shared_start(whole[head_end:][::-1], shown[head_end:][::-1])
    start = 0
    for line in lines:
        head, tail = line[: max(0, head_end - start)], line[max(0, tail_start - start) :]
        yield f"{head} {tail}" if head and tail else head or tail
        start += len(line) + 1


def _shared_start(first: str, second: str) -> int:
    differences = (index for index, (left, right) in enumerate(zip(first, second, strict=False)) if left != right)
    return next(differences, min(len(first), len(second)))
