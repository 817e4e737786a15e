"""`ToolPython-v0`: maths problems, and a confined Python interpreter to solve them with."""

from .env import PythonEnv

__all__ = ["PythonEnv"]
