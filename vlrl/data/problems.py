"""What is wrong with one row."""

from typing import Any

_MAX_SHOWN_CHARS = 80


class BadRow(ValueError):
    """Why one row cannot be used. The caller adds the file and row."""


def shown(value: Any) -> str:
    """A short form of a value for a message, with nothing in it that a terminal would act on."""
    text = ascii(value[:_MAX_SHOWN_CHARS] if isinstance(value, str) else value)
    return text if len(text) <= _MAX_SHOWN_CHARS else f"{text[: _MAX_SHOWN_CHARS - 3]}..."
