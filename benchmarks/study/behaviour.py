"""What a policy does in its episodes, apart from succeeding. Each function returns one truth value for each case."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product

from toolgym.envs import Episode
from toolgym.envs.grading.matching import match_exactly
from toolgym.rewards import UserTurn, user_turns
from toolgym.runs.records import Record, episode_of


def _turns(episodes: Sequence[Episode]) -> list[UserTurn]:
    return [turn for episode in episodes for turn in user_turns(episode.steps)]


def misordered(episodes: Sequence[Episode]) -> list[bool]:
    """For each user turn that has all its reference's calls, whether their order does not work."""
    return [
        not turn.end["order_ok"]
        for turn in _turns(episodes)
        if turn.reference and len(match_exactly(turn.reference, turn.calls)) == len(turn.reference)
    ]


def mistimed(episodes: Sequence[Episode]) -> list[bool]:
    """For each user turn, whether a call of its reference failed, as it does too early or in the wrong folder."""
    return [
        bool(match_exactly(turn.reference or (), [call for call in turn.calls if call["error"]]))
        for turn in _turns(episodes)
    ]


def recovered(episodes: Sequence[Episode]) -> list[bool]:
    """For each episode with a failed call, whether it succeeded."""
    return [episode.success for episode in episodes if any(call["error"] for call in episode.calls)]


def too_few_calls(episodes: Sequence[Episode]) -> list[bool]:
    return [len(turn.calls) < len(turn.reference or ()) for turn in _turns(episodes)]


def too_many_calls(episodes: Sequence[Episode]) -> list[bool]:
    return [len(turn.calls) > len(turn.reference or ()) for turn in _turns(episodes)]


def useless_calls(episodes: Sequence[Episode]) -> list[bool]:
    """For each call, whether it achieved nothing that its turn needed."""
    return [position not in turn.achieved for turn in _turns(episodes) for position in range(len(turn.calls))]


def _groups(records: Sequence[Record]) -> list[list[tuple[bool, float]]]:
    groups = defaultdict(list)
    for record in records:
        groups[record["task_id"]].append((episode_of(record).success, record["reward"]))
    return list(groups.values())


def mixed_groups(records: Sequence[Record]) -> list[bool]:
    """For each task, whether its episodes include both a success and a failure."""
    return [len({success for success, _ in group}) == 2 for group in _groups(records)]


def misranked_pairs(records: Sequence[Record]) -> list[bool]:
    """For each pair of a success and a failure on one task, whether the failure earned at least as much."""
    return [
        lost_reward >= won_reward - 1e-9
        for group in _groups(records)
        for (won, won_reward), (also_won, lost_reward) in product(group, repeat=2)
        if won and not also_won
    ]
