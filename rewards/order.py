"""order, 0 to 1: NDCG of the calls' order, where earlier reference calls are more relevant."""

import math
from collections.abc import Iterable

from ..envs.matching import match_exactly
from .turns import UserTurn


def score(turn: UserTurn, *, forgive_detours: bool, any_working_order: bool) -> float | None:
    reference, calls = turn.reference, turn.calls
    if reference is None:
        return None
    if not reference:
        return float(all(map(turn.is_harmless, calls)))
    ranks = match_exactly(reference, calls)
    if any_working_order and turn.end.get("order_ok"):
        ranks = {position: rank for rank, position in enumerate(ranks)}
    counted = turn.without_detours(ranks) if forgive_detours else range(len(calls))
    gain = _discounted(len(reference) - ranks[position] if position in ranks else 0 for position in counted)
    return gain / _discounted(range(len(reference), 0, -1))


def _discounted(relevances: Iterable[int]) -> float:
    return sum(relevance / math.log2(position + 1) for position, relevance in enumerate(relevances, 1))
