"""What a response marks explicitly: its thinking, its `<answer>` blocks and its boxes."""

import re
from typing import NamedTuple

_BOX_OPENING = r"\\(?:boxed|fbox|framebox)\s?\{"
_FIRST_BOX = re.compile(_BOX_OPENING)
_BRACE = re.compile(rf"{_BOX_OPENING}|\\.|[{{}}]", re.DOTALL)


class Span(NamedTuple):
    """A value and its place in a text."""

    start: int
    end: int
    text: str


class _OpenBox(NamedTuple):
    opening: re.Match[str]
    depth_outside: int


def after_thinking(text: str) -> str | None:
    """The text after the last thought. It is None if a thought is still open, since that commits to nothing."""
    rest = text.rpartition("</think>")[2]
    return None if "<think>" in rest else rest


def first_answer(text: str) -> str | None:
    _, _, rest = text.partition("<answer>")
    block, closed, _ = rest.partition("</answer>")
    return block if closed else None


def last_answer(text: str) -> str | None:
    start = text.rfind("<answer>", 0, max(text.rfind("</answer>"), 0))
    return first_answer(text[start:]) if start >= 0 else None


def answer_part(response: str) -> str | None:
    """The last `<answer>` block after the thinking, or else all that follows it. None if either is still open."""
    text = after_thinking(response) or ""
    if "<answer>" in text:
        text = last_answer(text) or ""
    return text.strip() or None


def opens_a_box(text: str) -> bool:
    return _FIRST_BOX.search(text) is not None


def last_boxes(text: str, count: int = 1) -> list[Span]:
    r"""The last `\boxed{…}` marks whose braces balance, in order. Of nested ones, the innermost counts."""
    first = _FIRST_BOX.search(text)
    if not first:
        return []
    depth = 0
    opened: list[_OpenBox] = []
    closed: list[Span] = []
    for brace in _BRACE.finditer(text, first.start()):
        if brace[0] == "}":
            depth -= 1
            if opened and opened[-1].depth_outside == depth:
                opening = opened.pop().opening
                holds_a_box = bool(closed) and closed[-1].end > opening.start()
                if not holds_a_box:
                    closed.append(Span(opening.start(), brace.end(), text[opening.end() : brace.start()]))
        elif brace[0] == "{":
            depth += 1
        elif len(brace[0]) > 2:  # This opens a box. A shorter match is an escaped character.
            opened.append(_OpenBox(brace, depth))
            depth += 1
    return closed[-count:]
