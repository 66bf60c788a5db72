"""The KV cache of episodes that wait for a tool. It is held in host RAM, so that their rows serve other sequences."""

from collections import OrderedDict
from typing import NamedTuple

from vlrl.engines.embedded.cache import RowContent

MAX_PAUSED_BYTES = 8 << 30


class PausedKey(NamedTuple):
    """Names a paused episode, or its group's prompt."""

    cache_key: int
    weights_version: int
    member: int | None = None
    """The episode's place in its group, or None for the group's prompt."""


class Paused(NamedTuple):
    """What is kept of a prompt or an episode between two turns."""

    row: RowContent
    next_position: int = 0
    """For a prompt, the position that follows it."""
    image_count: int = 0
    """For an episode, how many images lie among the tokens that are kept."""


class PausedCache:
    """Nobody says when an episode is over, so the oldest entries give way. What is lost is computed again."""

    def __init__(self) -> None:
        self.max_bytes = MAX_PAUSED_BYTES
        self._held_bytes = 0
        self._entries: OrderedDict[PausedKey, Paused] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._entries)

    def put(self, key: PausedKey, entry: Paused) -> None:
        self.take(key)
        self._entries[key] = entry
        self._held_bytes += entry.row.nbytes
        while self._held_bytes > self.max_bytes:
            self.take(next(iter(self._entries)))

    def get(self, key: PausedKey) -> Paused | None:
        entry = self._entries.get(key)
        if entry:
            self._entries.move_to_end(key)
        return entry

    def take(self, key: PausedKey) -> Paused | None:
        entry = self._entries.pop(key, None)
        if entry:
            self._held_bytes -= entry.row.nbytes
        return entry

    def clear(self) -> None:
        self._entries.clear()
        self._held_bytes = 0
