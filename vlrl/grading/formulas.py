"""Equality of formulas by math-verify, with bounded input, bounded time and a bounded cache."""

import logging
import math
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

MAX_MATH_CHARS = 2000
MAX_NESTING = 9  # The LaTeX parser's time explodes with depth.
MAX_OPERATORS = 120  # It also does with the length of a chain, as when a model repeats "1+1+1".
TIMEOUT_SECONDS = 5.0

logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its own timeout is off.


class _Expired(BaseException):
    """Not an Exception, which math-verify would swallow and report as a wrong answer."""


def _expire(*_: Any) -> None:
    raise _Expired


@contextmanager
def _time_limit() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Signals work nowhere else.
        yield
        return
    handler = signal.signal(signal.SIGALRM, _expire)
    timer = signal.setitimer(signal.ITIMER_REAL, TIMEOUT_SECONDS, 0.5)
    try:
        yield
    except _Expired as expired:
        raise TimeoutError(f"math-verify gave no verdict in {TIMEOUT_SECONDS:g} s") from expired
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)


def within_limits(text: str) -> bool:
    if len(text) > MAX_MATH_CHARS or sum(map(text.count, "-+*/^!|,")) > MAX_OPERATORS:
        return False
    depth = 0
    for bracket in re.findall(r"[][(){}]", text):
        depth = depth + 1 if bracket in "([{" else max(depth - 1, 0)
        if depth > MAX_NESTING:
            return False
    return True


@lru_cache(maxsize=4096)
def _parse(latex: str) -> list[Any]:
    """The whole text as one formula, or nothing. By default math-verify would settle for a part of it."""
    import math_verify

    default = math_verify.LatexExtractionConfig()
    whole = replace(default, normalization_config=replace(default.normalization_config, units=False))
    return math_verify.parse(f"${latex}$", [whole], extraction_mode="first_match", parsing_timeout=0)


def _value(latex: str) -> float | None:
    formula = next(iter(_parse(latex)), None)
    with suppress(TypeError, ValueError, OverflowError):
        if getattr(formula, "is_number", False):
            return float(formula)  # type: ignore[arg-type]
    return None


@lru_cache(maxsize=16384)
def _verify(truth: str, answer: str) -> bool:
    import math_verify

    with _time_limit():
        if not math_verify.verify(_parse(truth), _parse(answer), timeout_seconds=None):
            return False
        # It rounds to six places, which makes all small numbers equal.
        expected = _value(truth)
        given = _value(answer)
        return expected is None or given is None or math.isclose(expected, given, rel_tol=1e-5, abs_tol=1e-100)


def equal(truth: str, answer: str) -> bool:
    """Whether two formulas are equal. It raises TimeoutError if math-verify cannot tell."""
    return within_limits(truth) and within_limits(answer) and _verify(truth, answer)


def real_value(latex: str) -> float | None:
    """The formula's value, or None unless it is a finite real constant."""
    with _time_limit():
        value = _value(latex) if within_limits(latex) else None
    return value if value is not None and math.isfinite(value) else None


@cache
def warm_up() -> None:
    """The LaTeX parser builds its tables, and sympy imports its simplifier, on first use."""
    import math_verify

    common = r"\frac{2\sqrt{3}\pi}{4} \cdot (x + 1)^2 - 5/6"
    math_verify.verify(_parse(common), _parse("1/2"), timeout_seconds=None)
