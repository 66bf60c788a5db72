"""Writes the tables of docs/config.md from the docstrings in vlrl/config. `make docs` runs it."""

import ast
import inspect
import itertools
import json
import typing
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from vlrl.config import Config
from vlrl.config.keys import sections_in

PAGE = Path(__file__).parents[1] / "docs" / "config.md"
MARK = "<!-- `make docs` writes the rest of this page from the docstrings in vlrl/config. -->"
HEADER = ["| Key | Default | Meaning |", "|---|---|---|"]
# These keys hold the same section as another key, under which it is listed.
LISTED_ELSEWHERE = ("data.eval", "reference.parallel")


def one_line(text: str) -> str:
    return " ".join(text.split())


def docstrings(section: type[BaseModel]) -> dict[str, str]:
    """The string that follows each key's definition."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    meanings = {}
    for statement, following in itertools.pairwise(definition.body):
        if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
            docstring = following.value.value
            meanings[statement.target.id] = one_line(docstring)
    return meanings


def default_of(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if isinstance(field.default, str):
        return f"`{field.default}`"
    # YAML reads an exponent as a number only if its mantissa has a point.
    return "`" + json.dumps(field.default).replace("1e-0", "1.0e-") + "`"


def rows(section: type[BaseModel], prefix: str) -> Iterator[str]:
    """Yield a table row for each key of the section, and of the sections within it."""
    meanings = docstrings(section)
    for name, field in section.model_fields.items():
        key = prefix + name
        inner_sections = sections_in(field.annotation)
        if name in meanings:
            yield f"| `{key}` | {default_of(field)} | {meanings[name]} |"
        elif not inner_sections and name != "type":  # The first member of a union describes `type` for all.
            raise SystemExit(f"{key} needs a docstring that says what it means")
        if key in LISTED_ELSEWHERE or section is Config:
            continue
        is_list = typing.get_origin(field.annotation) is list
        inner_prefix = f"{key}[]." if is_list else f"{key}."
        for inner in inner_sections:
            yield from rows(inner, inner_prefix)


def page() -> str:
    introduction = PAGE.read_text().partition(MARK)[0]
    lines = [introduction + MARK, "", "## The run", "", *HEADER, *rows(Config, "")]
    for name, field in Config.model_fields.items():
        for section in sections_in(field.annotation):
            prefix = "domains.<name>." if name == "domains" else f"{name}."
            lines += ["", f"## {name}", "", inspect.getdoc(section), "", *HEADER, *rows(section, prefix)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
