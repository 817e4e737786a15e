"""One reply, whose calls are graded and not run."""

from .env import ToolCallEnv

__all__ = ["ToolCallEnv"]
