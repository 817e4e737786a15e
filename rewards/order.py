"""order, 0 to 1: NDCG of the calls' order, where earlier reference calls are more relevant."""

import itertools
import math
from collections.abc import Iterable

from ..envs.matching import match_exactly
from .turns import UserTurn


def score(turn: UserTurn, *, forgive_detours: bool, any_working_order: bool, match_by_effect: bool) -> float | None:
    if match_by_effect:
        needed, ranks = turn.needed, turn.achieved
        order_works = turn.end.get("order_ok") or ("achieved" in turn.end and sum(map(len, ranks.values())) == needed)
    else:
        needed, order_works = None if turn.reference is None else len(turn.reference), turn.end.get("order_ok")
        ranks = {position: [rank] for position, rank in match_exactly(turn.reference or (), turn.calls).items()}
    if needed is None:
        return None
    if not needed:
        return float(all(map(turn.is_harmless, turn.calls)))
    if any_working_order and order_works:
        next_rank = itertools.count()
        ranks = {position: [next(next_rank) for _ in indices] for position, indices in ranks.items()}
    counted = turn.without_detours(ranks) if forgive_detours else range(len(turn.calls))
    gain = _discounted(needed - rank for position in counted for rank in ranks.get(position, [needed]))
    return gain / _discounted(range(needed, 0, -1))


def _discounted(relevances: Iterable[int]) -> float:
    return sum(relevance / math.log2(position + 1) for position, relevance in enumerate(relevances, 1))
