"""Reading the tool calls in a turn: JSON as Qwen2.5-VL and Qwen3-VL write it, or the tags of Qwen3.5."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from vlrl.errors import UserError
from vlrl.rollout.tools.signature import Schema
from vlrl.system.literals import read_literal

_OPEN = "<tool_call>"
_CLOSE = "</tool_call>"


def written_calls(text: str) -> list[str]:
    """The text after each opening tag. A call inside the thinking is none, and a turn that answers has none."""
    said = text.rpartition("</think>")[2]
    has_answered = "</answer>" in said.partition("<answer>")[2]
    return [] if has_answered else said.split(_OPEN)[1:]


def parse_call(written: str, schemas: Mapping[str, Schema]) -> tuple[str, dict[str, Any]]:
    """Read the tool's name and the arguments. If that fails, raise a UserError in words that are for the model."""
    body, closed, _ = written.rpartition(_CLOSE)
    if not closed:
        raise UserError("the call has no closing tag")
    body = body.strip()
    if body.startswith("<function="):
        return _from_tags(body.removeprefix("<function="), schemas)
    try:
        call = _json(body)
        arguments = call.get("arguments", {}) if isinstance(call, dict) else None
        if isinstance(arguments, str):  # OpenAI's API nests them as JSON text.
            arguments = _json(arguments)
    except ValueError as error:
        raise UserError(f"the call is not valid JSON: {error}") from error
    if not isinstance(arguments, dict) or not isinstance(call.get("name"), str):
        raise UserError('a call should be {"name": "...", "arguments": {...}}')
    return call["name"], arguments


def _json(text: str) -> Any:
    return from_json(text, allow_inf_nan=False)  # Unlike the json module, it bounds the nesting.


def _from_tags(body: str, schemas: Mapping[str, Schema]) -> tuple[str, dict[str, Any]]:
    """Read `name><parameter=key>value</parameter></function>`. Only the schema tells the text 12 from the number."""
    name, _, rest = body.partition(">")
    properties = schemas[name]["function"]["parameters"]["properties"] if name in schemas else {}
    arguments: dict[str, Any] = {}
    for parameter in rest.split("<parameter=")[1:]:
        key, _, rest = parameter.partition(">")
        value, closed, _ = rest.partition("</parameter>")
        if not closed:
            raise UserError("a parameter has no closing tag")
        arguments[key] = _typed(value.removeprefix("\n").removesuffix("\n"), properties.get(key, {}))
    return name, arguments


def _typed(text: str, parameter: Mapping[str, Any]) -> Any:
    """Chat templates print a value as JSON or as Python does, so the model has learned to write either."""
    is_text = parameter.get("type") == "string"
    if text.strip() in ("null", "None") and text not in parameter.get("enum", ()):
        return text if is_text and not parameter.get("nullable") else None
    value = None if is_text else read_literal(text)
    if value is not None:
        with suppress(ValueError, TypeError, RecursionError):
            return _json(json.dumps(value))  # This refuses what JSON cannot hold, such as a set.
    return text
