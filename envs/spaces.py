"""Gymnasium spaces for chat. Its own `Text` space rejects most characters."""

from typing import Any

from gymnasium.spaces import Space

from .types import Action, Message


class _ChatSpace(Space[Any]):
    @property
    def is_np_flattenable(self) -> bool:
        return False

    def _sample_text(self) -> str:
        return "".join(map(chr, self.np_random.integers(32, 127, size=16)))

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class MessagesSpace(_ChatSpace):
    """Any sequence of OpenAI-style chat messages."""

    def sample(self, mask: Any = None, probability: Any = None) -> list[Message]:
        return [{"role": "user", "content": self._sample_text()}]

    def contains(self, x: Any) -> bool:
        return isinstance(x, list | tuple) and all(isinstance(m, dict) and {"role", "content"} <= m.keys() for m in x)


class ActionSpace(_ChatSpace):
    """Any text, or an OpenAI-style assistant message."""

    def sample(self, mask: Any = None, probability: Any = None) -> Action:
        return self._sample_text()

    def contains(self, x: Any) -> bool:
        return isinstance(x, str) or (isinstance(x, dict) and x.get("role", "assistant") == "assistant")
