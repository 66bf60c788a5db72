"""The one reader of text that holds a value, written as JSON or as Python prints it. Nothing is ever run."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

MAX_PYTHON_CHARS = 1_000_000  # Python's parser takes about 100 bytes a character.
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ITEM_END = re.compile(rf"""(?P<end>{_QUOTED}|\}})(?P<gap>\s*(?=['"{{]))?""")


def read_literal(text: str, *, numpy_lists: bool = False) -> Any:
    """Return the value that the text stands for, or None if it is neither JSON nor a Python literal.

    With `numpy_lists`, a list of texts or mappings may lack its commas, as it does when NumPy prints it.
    """
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    if len(text) > MAX_PYTHON_CHARS:
        return None
    if numpy_lists:
        text = _ITEM_END.sub(_with_comma, text)
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of escapes such as \d.
            return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
        return None


def _with_comma(item: re.Match[str]) -> str:
    return item["end"] if item["gap"] is None else item["end"] + ", "


def whole_number(value: object) -> int | None:
    """The number from 0 up that a cell holds, or None. A table may store it as text or as a float."""
    text = str(value).strip().removesuffix(".0")
    return int(text) if text.isdecimal() else None
