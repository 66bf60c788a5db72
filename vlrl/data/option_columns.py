"""Multiple-choice options that have a column each, as in MMLU and VLMEvalKit's files."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from vlrl.data.problems import BadRow
from vlrl.grading.options import LETTERS, read_letters

_OPTION_NAME = re.compile(r"(?P<prefix>(?:option|choice|opt|op|选项)[ _-]?|)\(?(?P<label>[a-z]|\d\d?)\)?", re.I)


@lru_cache(maxsize=64)
def option_columns(names: tuple[str, ...]) -> tuple[str, ...]:
    """The longest run of columns such as A, B, C or option_1, option_2. It is empty if there are fewer than two."""
    by_prefix: dict[str, dict[str, str]] = {}
    for name in names:
        match = _OPTION_NAME.fullmatch(str(name))
        if match:
            by_prefix.setdefault(match["prefix"].lower(), {})[match["label"].upper()] = name
    numbers = [str(number) for number in range(len(LETTERS))]
    runs: list[tuple[str, ...]] = [()]
    for prefix, columns in by_prefix.items():
        runs.append(_run(columns, LETTERS))
        if prefix:
            runs += [_run(columns, numbers), _run(columns, numbers[1:])]
    longest = max(runs, key=len)
    return longest if len(longest) > 1 else ()


def _run(columns: Mapping[str, str], labels: Sequence[str]) -> tuple[str, ...]:
    run = []
    for label in labels:
        if label not in columns:
            break
        run.append(columns[label])
    return tuple(run)


def options_in(cells: Mapping[str, Any]) -> list[str]:
    """The options in these cells, without the empty ones at the end that pad a table."""
    options = ["" if value is None else str(value).strip() for value in cells.values()]
    while options and not options[-1]:
        options.pop()
    if "" in options:
        name = list(cells)[options.index("")]
        raise BadRow(
            f"its option {name} is empty, but a later one is not; pandas writes the text None as an empty cell"
        )
    return options


def is_answered_by(cells: Mapping[str, Any], truth: Any) -> bool:
    """Whether the truth names one of these cells, which shows that they are options and not a reward's inputs."""
    text = " ".join(map(str, truth)) if isinstance(truth, list) else str(truth).strip()
    letters = LETTERS[: len(cells)]
    lettered = read_letters(text)
    if lettered and lettered.letters <= set(letters):
        return True
    if text and set(text) <= set(letters):  # Several right options are often written as ABD.
        return True
    # A number may be an option's text or its position, and a sum of columns a and b may equal one of them.
    may_be_other_number = text.isdigit() and not all(name.isupper() for name in cells)
    return not may_be_other_number and text in (str(value).strip() for value in cells.values())
