"""Tools that a data set describes, and environments that offer them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from .base import ToolEnv
from .errors import InputError
from .matching import call_key
from .tools import BadCall, Tool
from .types import Call, CallRecord, Listing, Schema, Turn

_SPELLINGS = {
    "string": ("string", "str"),
    "integer": ("integer", "int"),
    "number": ("number", "float", "double"),
    "boolean": ("boolean", "bool"),
    "array": ("array", "list", "tuple"),
    "object": ("object", "dict"),
    "null": ("null", "none"),
}
_JSON_TYPES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}
_FITTING: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list, tuple),
    "object": (dict,),
    "null": (type(None),),
}


def by_name(call: Call, keys: Sequence[str]) -> dict[str, Any]:
    """A surplus or doubled argument goes under its position, so that the call equals no right one."""
    places = [key if key not in call.keywords else None for key in keys] + [None] * len(call.positional)
    named = {places[index] or f"_{index + 1}": value for index, value in enumerate(call.positional)}
    return named | dict(call.keywords)


class DescribedTool(Tool):
    """Its description is a JSON schema, or one that spells types as Python does. No default is filled in."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        function = description.get("function", description) if isinstance(description, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise InputError(f'a tool is a JSON schema with a "name", not {str(description)[:60]!r}')
        given = _json_schema(function.get("parameters") or {})
        if given.keys() - {"type", "required", "optional", "description", "additionalProperties", "title"} and (
            "properties" not in given
        ):
            raise InputError(f'the parameters of the tool {function["name"]} need "properties"')
        given.pop("optional", None)
        if not isinstance(required := given.get("required") or [], list):
            raise InputError(f'"required" of the tool {function["name"]} must be a list of names')
        parameters: Schema = {"properties": {}, **given, "type": "object", "required": required}
        self.name, self._keys, self._defaults = function["name"], list(parameters["properties"]), {}
        self.schema = {
            "type": "function",
            "function": {"name": self.name, "description": function.get("description") or "", "parameters": parameters},
        }

    def bind(self, call: Call) -> dict[str, Any]:
        return by_name(call, self._keys)

    def _typed(self, arguments: dict[str, Any]) -> dict[str, Any]:
        for key, value in arguments.items():
            if not _fits(value, self.schema["function"]["parameters"]["properties"][key]):
                raise BadCall("type", f"{self.name}: {key} has the wrong type")
        return arguments


def blank_call(function: Schema) -> Call:
    """It fits the schema, and means nothing."""
    properties, required = (function["parameters"][key] for key in ("properties", "required"))
    blanks = [kinds[0]() for kinds in _FITTING.values()]
    return Call(function["name"], {key: next(b for b in blanks if _fits(b, properties[key])) for key in required})


def _json_schema(given: Any) -> Schema:
    """A type that JSON Schema has no word for, such as `any`, is left open."""
    if not isinstance(given, Mapping):
        raise InputError(f"a parameter's schema must be an object, not {str(given)[:60]!r}")
    schema = {key: value for key, value in given.items() if value is not None or key == "default"}
    if spelled := schema.pop("type", None):
        words = spelled if isinstance(spelled, list) else [spelled]
        kinds = [_JSON_TYPES.get(re.split(r"\W", str(word).strip().lower())[0]) for word in words]
        if all(kinds):
            schema = {"type": kinds if isinstance(spelled, list) else kinds[0]} | schema
    if "properties" in schema:
        if not isinstance(schema["properties"], Mapping):
            raise InputError('"properties" must map each name to its schema')
        schema["properties"] = {key: _json_schema(own) for key, own in schema["properties"].items() if own is not None}
    if isinstance(schema.get("items"), Mapping) or schema.get("type") == "array":
        schema["items"] = _json_schema(schema["items"]) if isinstance(schema.get("items"), Mapping) else {}
    return schema


def _fits(value: Any, schema: Schema) -> bool:
    if value is None and schema.get("default", ...) is None:
        return True
    kinds = schema.get("type") or list(_FITTING)
    if not any(type(value) in _FITTING.get(kind, ()) for kind in ([kinds] if isinstance(kinds, str) else kinds)):
        return False
    if isinstance(value, dict):
        return all(_fits(value[key], own) for key, own in (schema.get("properties") or {}).items() if key in value)
    return not isinstance(value, list | tuple) or all(_fits(item, schema.get("items") or {}) for item in value)


class DescribedEnv(ToolEnv):
    """An environment whose tools come with each task."""

    tool_listing: Listing = "full"

    def _offer(self, descriptions: Sequence[Mapping[str, Any]]) -> list[Schema]:
        tools = list(map(DescribedTool, descriptions))
        self.offered |= {tool.name: tool for tool in tools}
        return [tool.schema for tool in tools]

    def _expect(self, *turns: Turn) -> None:
        calls = (call for turn in turns for call in turn.reference)
        self._expected_calls = {call_key({"name": call.name, "arguments": self.bind(call)}) for call in calls}

    def _new_record(self, call: Call) -> CallRecord:
        """Its `error` says whether the call fits its schema. Some references do not, and so that call is excused."""
        record = CallRecord(name=call.name, arguments=self.bind(call), output="", changed_state=False, error=None)
        try:
            self._validated(call)
        except BadCall as error:
            if error.kind == "syntax" or call_key(record) not in self._expected_calls:
                record["error"], record["output"] = error.kind, f"Error: {error}"
        return record
