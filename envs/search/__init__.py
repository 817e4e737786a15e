"""`ToolSearch-v0`: questions that are answered by searching a corpus."""

from .env import SearchEnv

__all__ = ["SearchEnv"]
