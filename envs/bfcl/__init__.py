"""The Berkeley Function Calling Leaderboard, on the data and back ends of its own pinned releases."""

from .env import BFCLEnv

__all__ = ["BFCLEnv"]
