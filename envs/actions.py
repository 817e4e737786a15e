"""Reading an action, whether text or a structured message, within fixed limits."""

import json
from typing import Any

from .literals import json_call
from .replies import CallFormat, Reply
from .types import Action, Call, Message

MAX_ACTION_CHARS = 200_000
MAX_CALLS = 64


def read_action(action: Action, call_format: CallFormat) -> Reply:
    if not isinstance(action, str | dict):
        raise TypeError(f"An action is text or an assistant message as a dict, not {type(action).__name__}.")
    try:
        reply = _read_message({"content": action} if isinstance(action, str) else action, call_format)
        if len(reply.calls) > MAX_CALLS:
            raise ValueError(f"a message may hold at most {MAX_CALLS} calls")
    except ValueError as error:
        return Reply(calls=[Call(syntax_error=str(error))])
    return reply


def content_text(content: Any) -> str:
    """A message's content, which OpenAI's format allows to be null, text or a list of text parts."""
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        return "".join(part["text"] for part in content)
    if not isinstance(content, str | None):
        raise ValueError("a message's content must be text")
    return content or ""


def _read_message(message: Message, call_format: CallFormat) -> Reply:
    text = content_text(message.get("content"))
    entries = message.get("tool_calls") or []
    try:
        size = len(text) + len(json.dumps(entries, ensure_ascii=False, default=str))
    except (RecursionError, TypeError):
        raise ValueError("tool_calls must be JSON of ordinary depth") from None
    if size > MAX_ACTION_CHARS:
        raise ValueError(f"a message may hold at most {MAX_ACTION_CHARS} characters")
    if not entries:
        return call_format.parse(text)
    if not isinstance(entries, list | tuple) or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError("tool_calls must be a list of objects")
    calls = [json_call(entry.get("function", entry)) for entry in entries]
    ids = (entry.get("id") for entry in entries)
    return Reply(text.strip(), calls, [own if isinstance(own, str | int) else None for own in ids])
