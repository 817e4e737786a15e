"""Tools as text, for a model whose template does not show them."""

import json
from collections.abc import Sequence

from ..envs import Message, Schema
from ..envs.types import Listing


def with_listing(messages: Sequence[Message], listing: str, instruction: str) -> list[Message]:
    """The messages with the tools, and how to call them, at the end of the system message."""
    has_system = messages[0]["role"] == "system"
    parts = [messages[0]["content"]] * has_system + [listing, instruction]
    return [{"role": "system", "content": "\n".join(parts)}, *messages[has_system:]]


def describe_tools(tools: Sequence[Schema], listing: Listing = "brief") -> str:
    """One line a tool: its schema, or in brief its signature and the first paragraph of its description."""
    if listing == "full":
        return "\n".join(["Tools:", *(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)])
    lines = ["Tools:"]
    for tool in tools:
        function = tool.get("function", tool)
        properties = (function.get("parameters") or {}).get("properties") or {}
        parameters = ", ".join(_describe_parameter(name, schema) for name, schema in properties.items())
        summary = (function.get("description") or "").partition("\n\n")[0].replace("\n", " ")
        lines.append(f"{function['name']}({parameters}): {summary}")
    return "\n".join(lines)


def _describe_parameter(name: str, schema: Schema) -> str:
    kinds = [option.get("type", "object") for option in schema.get("anyOf", [schema])]
    shown = "|".join(map(json.dumps, schema["enum"]) if "enum" in schema else (str(k) for k in kinds if k != "null"))
    default = f"={schema['default']!r}" if "default" in schema else ""
    return f"{name}{default}" if shown == "string" else f"{name}: {shown}{default}"
