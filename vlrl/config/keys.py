"""The schema's keys, and messages that name the key that a mistake is in."""

import difflib
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from vlrl.config.schema import Config
from vlrl.errors import suggest

KeyPath = tuple[str | int, ...]


def sections_in(annotation: Any) -> list[type[BaseModel]]:
    """The sections that a key of this type may hold. A union has several."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [section for argument in typing.get_args(annotation) for section in sections_in(argument)]


def schema_keys(section: type[BaseModel] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key, with list indices and domain names left out."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for inner in sections_in(field.annotation):
            yield from schema_keys(inner, f"{prefix}{name}.")


def explain(error: ValidationError) -> str:
    """One line for each key that pydantic refused."""
    reasons: dict[str, list[str]] = {}
    inputs: dict[str, str] = {}
    for problem in error.errors():
        key, section = _locate(problem["loc"])
        if problem["type"] == "extra_forbidden":
            reason = f"unknown key; {_fix_for_unknown(key, section)}"
        elif problem["type"] == "missing":
            reason = "is required"
        else:
            reason = "should be a mapping of keys" if problem["type"] == "model_type" else problem["msg"]
            reason = reason.removeprefix("Input ").removeprefix("Value error, ")
            inputs[key] = f" (got {problem['input']!r:.80})"
        reasons.setdefault(key, []).append(reason)
    lines = []
    for key, reasons_of_key in reasons.items():
        lines.append(f"{key}: {', or '.join(reasons_of_key)}{inputs.get(key, '')}")
    return "\n".join(lines)


def _fix_for_unknown(key: str, section: type[BaseModel]) -> str:
    """Suggest a similar key of the same section, or else the same key of another section."""
    name = key.rpartition(".")[2]
    has_similar_key = bool(difflib.get_close_matches(name, section.model_fields))
    elsewhere = [known for known in dict(schema_keys()) if known.endswith(f".{name}") and known != key]
    if elsewhere and not has_similar_key:
        return f"did you mean {' or '.join(elsewhere)}?"
    return suggest(name, section.model_fields)


def _locate(location: KeyPath) -> tuple[str, type[BaseModel]]:
    """The dotted key of an error, without pydantic's labels for union members, and the section that holds it."""
    candidates: list[type[BaseModel]] = [Config]
    holder: type[BaseModel] = Config
    keys: list[str] = []
    for part in location:
        labelled = [section for section in candidates if section.__name__ == part]
        if isinstance(part, int) or keys == ["domains"]:
            keys.append(str(part))
        elif labelled:
            candidates = labelled
        elif candidates and part != "bool":
            keys.append(part)
            holder = candidates[0]
            field = holder.model_fields.get(part)
            candidates = sections_in(field.annotation) if field else []
    return ".".join(keys), holder
