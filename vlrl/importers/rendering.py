"""A finished translation as commented YAML, checked as any config is."""

import json
import logging
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import yaml

from vlrl.config import load_config
from vlrl.config.keys import schema_keys
from vlrl.errors import UserError
from vlrl.importers.fitting import fit_rules
from vlrl.importers.translation import Translation

log = logging.getLogger("vlrl")
_WIDTH = 120
_KEYS = [key for key, _ in schema_keys()]


def render(translation: Translation) -> str:
    fit_rules(translation)
    source = f"{translation.framework}, with the defaults of its release {translation.release}"
    lines = [f"# Imported from {source}. Comments name the keys that values come from."]
    reason = translation.placeholders.get(())
    if reason:
        lines += _comment(f"PLACEHOLDER: {reason}", "")
    for note in translation.notes:
        lines += _comment(f"Note: {note}", "")
    lines += _section(translation, ())
    if translation.no_effect:
        lines += ["", "# These keys have no effect."]
    for reason, keys in translation.no_effect.items():
        lines += [f"# - {reason}:", *(f"#     {' '.join(key.split())}" for key in keys)]
    text = "\n".join(lines) + "\n"
    try:
        load_config(yaml.safe_load(text))
    except UserError as error:
        raise UserError("\n".join(_with_origin(translation, line) for line in str(error).splitlines())) from error
    for target, reason in translation.placeholders.items():
        where = f"{'.'.join(target)}: " if target else ""
        log.warning("warning: %s%s", where, reason)
    for note in translation.notes:
        log.warning("note: %s", note)
    return text


def _section(translation: Translation, path: tuple[str, ...]) -> Iterator[str]:
    depth = len(path)
    indent = "  " * depth
    names = dict.fromkeys(target[depth] for target in translation.entries if target[:depth] == path)
    for name in sorted(names, key=lambda name: _place((*path, name))):
        target = (*path, name)
        reason = translation.placeholders.get(target)
        if reason:
            yield from _comment(f"PLACEHOLDER: {reason}", indent)
        entry = translation.entries.get(target)
        if entry:
            yield f"{indent}{_flow(name)}: {_flow(entry.value)}  # {' '.join(entry.origin.split())}"
        else:
            yield f"{indent}{_flow(name)}:"
            yield from _section(translation, target)


def _place(target: tuple[str, ...]) -> int:
    """Keys come in the schema's order. The user's own names tie, and so keep theirs."""
    key = ".".join(("domains", *target[2:]) if target[0] == "domains" else target)
    return _KEYS.index(key) if key in _KEYS else 0


def _comment(text: str, indent: str) -> list[str]:
    width = _WIDTH - len(indent) - 2
    lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
    return [f"{indent}# {line}" for line in lines]


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if not isinstance(value, str):
        return yaml.safe_dump([value], default_flow_style=True).strip()[1:-1]
    if re.fullmatch(r"[A-Za-z/][\w./-]*", value) and yaml.safe_load(value) == value:
        return value
    return json.dumps(value.replace("${", "\\${"), ensure_ascii=not value.isprintable())


def _with_origin(translation: Translation, problem: str) -> str:
    """A problem names vlrl's keys, and the user wrote the source's."""
    named = (entry.origin for target, entry in translation.entries.items() if _names(problem, ".".join(target)))
    origins = "; ".join(dict.fromkeys(named))
    return f"{problem} [from {origins}]" if origins else problem


def _names(problem: str, key: str) -> bool:
    return bool(re.search(rf"(?<![\w.]){re.escape(key)}\b", problem))
