"""Importing toolgym registers its environments with Gymnasium."""

import gymnasium

gymnasium.register("ToolFilesystem-v0", entry_point="toolgym.envs.filesystem:FilesystemEnv")
