"""`ToolFilesystem-v0`: BFCL's filesystem tools on a tree in memory."""

from .env import FilesystemEnv

__all__ = ["FilesystemEnv"]
