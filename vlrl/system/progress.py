"""Showing progress: a bar in a terminal or a notebook, and otherwise a plain line in the log now and then."""

import logging
import sys
from collections.abc import Iterable, Iterator
from time import monotonic
from typing import Any, Self

from tqdm.auto import tqdm

log = logging.getLogger("vlrl")
_LOG_SECONDS = 20


def is_watched() -> bool:
    """Whether someone sees the output as it comes, so that a line can be redrawn."""
    return sys.stderr.isatty() or "ipykernel" in sys.modules


class LoggedProgress:
    """What vlrl uses of tqdm's interface, for output that goes to a file."""

    def __init__(self, label: str, total: int, unit: str, items: Iterable[Any], done: int) -> None:
        self._label = label
        self._total = total
        self._unit = unit
        self._items = items
        self._done = done
        self._done_at_start = done
        self._started = monotonic()
        self._logged = self._started

    def __iter__(self) -> Iterator[Any]:
        for item in self._items:
            yield item
            self.update()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def update(self, count: int = 1) -> None:
        self._done += count
        now = monotonic()
        if now - self._logged >= _LOG_SECONDS and self._done > self._done_at_start:
            self._logged = now
            seconds_each = (now - self._started) / (self._done - self._done_at_start)
            left = tqdm.format_interval(seconds_each * (self._total - self._done))
            log.info("%s: %d of %d %ss, %s left", self._label, self._done, self._total, self._unit, left)


def progress(
    label: str, total: int, unit: str, items: Iterable[Any] | None = None, done: int = 0, leave: bool = True
) -> Any:
    """Iterate over it, or call `update`. Without `leave`, a bar goes away when it is full."""
    if not is_watched():
        return LoggedProgress(label, total, unit, () if items is None else items, done)
    return tqdm(items, desc=label, total=total, initial=done, unit=unit, leave=leave, disable=not total)
