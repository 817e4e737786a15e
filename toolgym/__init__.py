"""Importing toolgym registers its environments with Gymnasium."""

import gymnasium

gymnasium.register("ToolFilesystem-v0", entry_point="toolgym.envs.filesystem:FilesystemEnv")
gymnasium.register("ToolSearch-v0", entry_point="toolgym.envs.search:SearchEnv")
gymnasium.register("ToolPython-v0", entry_point="toolgym.envs.python:PythonEnv")
gymnasium.register("ToolCall-v0", entry_point="toolgym.envs.toolcall:ToolCallEnv")
gymnasium.register("ToolBFCL-v0", entry_point="toolgym.envs.bfcl:BFCLEnv")
