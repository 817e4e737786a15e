"""The user's own chat transcripts, for the warm-up."""

from dataclasses import dataclass
from typing import Any

from ..envs import Call, CallFormat, InputError, Message, Schema
from ..envs.actions import content_text
from ..envs.errors import unknown
from ..envs.formats import TOOL_FORMATS
from ..envs.literals import json_call
from ..envs.rows import Row, fields_of
from ..envs.sources import read_rows

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


@dataclass(frozen=True)
class Transcript:
    row: Row
    turns: list[tuple[Message, list[Call]]]  # Each message, and its structured calls.
    tools: list[Schema] | None

    def messages(self, call_format: CallFormat) -> list[Message]:
        """The messages with their calls written out as the model is to write them."""
        return [_written(message, calls, call_format) for message, calls in self.turns]


def _written(message: Message, calls: list[Call], call_format: CallFormat) -> Message:
    text = message["content"]
    if message["role"] == "assistant" and not calls:
        readings = (form.parse(text) for form in (call_format, *TOOL_FORMATS))
        found = next(((rank, reply) for rank, reply in enumerate(readings) if reply.calls and reply.well_formed), None)
        if found and found[0] > 0:
            text, calls = found[1].text, found[1].calls
            if any(call.positional for call in calls):
                raise InputError(f"calls need keyword arguments to be rewritten in the {call_format.name} format")
        elif not call_format.parse(text).well_formed:
            return message | {"content": call_format.say(text)}
    return message | {"content": f"{text}\n{call_format.render(calls)}".strip()} if calls else message


def read_transcripts(file: str) -> list[Transcript]:
    """Rows with OpenAI-style `messages` and, if they differ from the environment's, `tools`."""
    transcripts = []
    for row in read_rows(file):
        with row.blamed():
            fields = fields_of(row.value, "a transcript")
            if not isinstance(fields.get("messages"), list):
                raise InputError('a transcript needs "messages", as a list')
            turns = [_read_message(value, number) for number, value in enumerate(fields["messages"], 1)]
            roles = [message["role"] for message, _ in turns]
            if "assistant" not in roles or "user" not in roles[: roles.index("assistant")]:
                raise InputError("a transcript needs a user message, and an assistant message after it")
            transcripts.append(Transcript(row, turns, _read_tools(fields.get("tools"))))
    return transcripts


def _read_message(value: Any, number: int) -> tuple[Message, list[Call]]:
    try:
        fields = fields_of(value, "it")
        role = str(fields.get("role")).lower()
        if role not in _ROLES:
            raise unknown("role", fields.get("role"), _ROLES)
        entries = fields.get("tool_calls", [])
        if not isinstance(entries, list):
            raise InputError("tool_calls must be a list")
        calls = [json_call(entry.get("function", entry) if isinstance(entry, dict) else entry) for entry in entries]
        for problem in (call.syntax_error for call in calls if call.syntax_error):
            raise InputError(f"cannot read a call: {problem}")
        text = content_text(fields.get("content"))
        if role == "assistant" and not text and not calls:
            raise InputError('the assistant has neither "content" nor "tool_calls"')
    except ValueError as error:
        raise InputError(f"message {number}: {error}") from None
    labels: Message = {key: fields[key] for key in ("name", "tool_call_id") if key in fields}
    return {"role": _ROLES[role], "content": text, **labels}, calls


def _read_tools(tools: Any) -> list[Schema] | None:
    if tools is None:
        return None
    functions = [t.get("function", t) if isinstance(t, dict) else t for t in tools] if isinstance(tools, list) else [0]
    if not all(isinstance(function, dict) and "name" in function for function in functions):
        raise InputError('"tools" must be a list of function schemas, each with a name')
    return [{"type": "function", "function": function} for function in functions]
