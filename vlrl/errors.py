"""Failures that are reported as one message, with no traceback."""

import difflib
import importlib.util
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in the config or the data. The command line exits with 2."""


class RunError(Exception):
    """A run that cannot go on, for a known reason. The command line exits with 1."""


class ProcessDied(RunError):
    """A rank or an engine is gone. Training starts again from its last checkpoint."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The fix for a name that is not among `choices`."""
    names = sorted(choices)
    close = difflib.get_close_matches(word, names, n=1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(names)}"


def missing_extra(module: str, extra: str, needed_by: str) -> str | None:
    """What to say if an optional package is absent, found without importing it."""
    if importlib.util.find_spec(module) is None:
        return f'{needed_by} needs {module}. In your clone of vlrl, run: pip install ".[{extra}]"'
    return None


def require_extra(module: str, extra: str, needed_by: str) -> None:
    message = missing_extra(module, extra, needed_by)
    if message:
        raise UserError(message)


def require_division(key: str, parts: int, what: str, count: int, other_fix: str = "") -> None:
    """Refuse a `key` that asks for `parts` equal parts of something that the model has `count` of."""
    if count % parts:
        fits = ", ".join(str(n) for n in range(1, min(count, 16) + 1) if count % n == 0)
        raise UserError(
            f"{key} ({parts}) does not divide the model's {count} {what}: "
            f"{count} / {parts} = {count / parts:.4g}; choose from {fits}{other_fix}"
        )


def counted(count: int, noun: str) -> str:
    """A count with its noun, as in "1 row" and "1,200 rows"."""
    ending = "" if count == 1 else "s"
    return f"{count:,} {noun}{ending}"
