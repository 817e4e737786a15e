"""Rewards read the steps' `info`, and nothing else."""

from .reward import PRESETS, Reward, Score
from .turns import Term, UserTurn, per_turn, user_turns
from .wrapper import WithRewards

__all__ = ["PRESETS", "Reward", "Score", "Term", "UserTurn", "WithRewards", "per_turn", "user_turns"]
