"""A source's `template`: Jinja in a sandbox. A row's values are only ever filled in, never run."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from jinja2 import StrictUndefined, Template, Undefined, UndefinedError, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from vlrl.data.problems import BadRow


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Let `row.items` be the column of that name, where Jinja would take the mapping's method."""
        if isinstance(obj, Mapping) and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)


def _printable(value: Any) -> Any:
    """Refuse to print what is not text, since the model would get Python's description of it."""
    if isinstance(value, Undefined):
        return value
    if callable(value):
        raise TypeError(f"{getattr(value, '__name__', 'a name')} is a function, not a column")
    if isinstance(value, bytes) or (isinstance(value, dict) and isinstance(value.get("bytes"), bytes)):
        raise TypeError("it prints a column of bytes; write <image> where an image should stand")
    return "" if value is None else value


_JINJA = _Sandbox(undefined=StrictUndefined, finalize=_printable)


@cache
def _compiled(template: str) -> Template:
    return _JINJA.from_string(template)


@cache
def template_columns(template: str) -> frozenset[str]:
    """The columns that a template reads. They include `row` itself if the template may reach any column through it."""
    tree = _JINJA.parse(template)
    names = [node.name for node in tree.find_all(nodes.Name)]
    row = nodes.Name("row", "load")
    for item in tree.find_all(nodes.Getitem):
        if item.node == row and isinstance(item.arg, nodes.Const):
            names.remove("row")
            names.append(str(item.arg.value))
    methods = [call.node for call in tree.find_all(nodes.Call)]
    for attribute in tree.find_all(nodes.Getattr):
        if attribute.node == row and attribute not in methods:
            names.remove("row")
            names.append(attribute.attr)
    return frozenset(names)


def render(template: str, record: Mapping[str, Any]) -> str:
    """Each column is a variable, and `row` holds them all, for names that have spaces."""
    try:
        return _compiled(template).render({"row": record} | dict(record))
    except UndefinedError as error:
        raise BadRow(f"the template fails: {error}; the columns are {', '.join(list(record)[:30])}") from error
    except Exception as error:  # A template's expressions raise whatever Python does.
        raise BadRow(f"the template fails: {type(error).__name__}: {error}") from error
