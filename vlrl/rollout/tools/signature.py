"""A tool's function as the model sees it: the arguments that it may give, and their JSON schema."""

import inspect
import json
import sys
import typing
from collections.abc import Callable, Mapping
from inspect import Parameter
from types import SimpleNamespace
from typing import Any

import pydantic

from vlrl.errors import UserError, suggest
from vlrl.rollout.tools.context import ToolContext

# A schema has the form {"type": "function", "function": {"name": …, "description": …, "parameters": …}}.
Schema = dict[str, Any]
_MAX_SHOWN_CHARS = 80
_PASSED_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class Signature:
    """Sorts a function's parameters into the context, the config's options and the model's arguments."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        """Raise ValueError if the function cannot be a tool with these options."""
        if not inspect.isroutine(function):
            raise ValueError("a tool should be a function")
        self._function = function
        self._options = options
        self._hints = _parameter_types(function, include_extras=True)
        parameters = inspect.signature(function).parameters
        kinds = {parameter.kind for parameter in parameters.values()}
        if Parameter.POSITIONAL_ONLY in kinds:
            raise ValueError("a tool's arguments are passed by name; remove the / from its signature")
        names = [name for name, parameter in parameters.items() if parameter.kind in _PASSED_BY_NAME]
        for key in options:
            if key not in names and Parameter.VAR_KEYWORD not in kinds:
                raise ValueError(f"it has no parameter {key}; {suggest(key, [*names, 'name'])}")

        self._contexts = [name for name in names if self._takes_context(name)]
        self._offered = {name: parameters[name] for name in names if name not in options and name not in self._contexts}
        for name in self._offered:
            if name not in self._hints:
                raise ValueError(f"its parameter {name} needs a type annotation, or a value in the config")
        self._types = {name: pydantic.TypeAdapter(self._hints[name]) for name in self._offered}

    def _takes_context(self, name: str) -> bool:
        if name in self._hints:
            return self._hints[name] is ToolContext
        return name == "context"

    def schema(self, name: str) -> Schema:
        """The schema that transformers makes of the function, except that its docstring may leave arguments out."""
        from transformers.utils.chat_template_utils import get_json_schema, parse_google_format_docstring

        docstring = inspect.getdoc(self._function)
        if not docstring:
            raise ValueError("it needs a docstring, which tells the model what the tool does")
        description, described, _ = parse_google_format_docstring(docstring)

        # transformers is shown a function that has only the model's arguments, each with a line in its docstring.
        def stand_in() -> None: ...

        lines = "".join(f"\n    {key}: {(described or {}).get(key) or key}" for key in self._offered)
        hints = _parameter_types(self._function, include_extras=False)
        stand_in.__name__ = name
        stand_in.__doc__ = f"{description}\n\nArgs:{lines}"
        stand_in.__annotations__ = {key: hints[key] for key in self._offered}
        stand_in.__signature__ = inspect.Signature(list(self._offered.values()))  # type: ignore[attr-defined]
        return get_json_schema(stand_in)

    def bind(self, context: ToolContext, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The function's keyword arguments, from arguments that `check_arguments` has passed."""
        typed = {}
        for key, value in arguments.items():
            try:
                typed[key] = self._types[key].validate_python(value)
            except pydantic.ValidationError as error:
                raise UserError(f"bad argument {key}: {error.errors()[0]['msg']}") from error
        return {**typed, **self._options, **dict.fromkeys(self._contexts, context)}


def _parameter_types(function: Callable[..., Any], include_extras: bool) -> dict[str, Any]:
    """Annotations may be text, and a notebook's function arrives without the modules that only they name."""
    annotations = {name: value for name, value in function.__annotations__.items() if name != "return"}
    written = SimpleNamespace(__annotations__=annotations)
    usual = vars(typing) | {"ToolContext": ToolContext, "vlrl": sys.modules["vlrl"]}
    names = usual | getattr(inspect.unwrap(function), "__globals__", {})
    return typing.get_type_hints(written, names, include_extras=include_extras)


def check_arguments(schema: Schema, arguments: Mapping[str, Any]) -> None:
    """Raise a UserError for an argument that is unknown, missing or none of its choices."""
    parameters = schema["function"]["parameters"]
    known = parameters["properties"]
    for key, value in arguments.items():
        if key not in known:
            raise UserError(
                f"unknown argument {key[:_MAX_SHOWN_CHARS]}; the arguments are: {', '.join(known) or 'none'}"
            )
        choices = known[key].get("enum", [value])
        if value not in choices and not (value is None and known[key].get("nullable")):
            raise UserError(f"bad argument {key}: it should be one of {json.dumps(choices, ensure_ascii=False)}")
    for key in parameters.get("required", ()):
        if key not in arguments:
            raise UserError(f"missing argument {key}")
