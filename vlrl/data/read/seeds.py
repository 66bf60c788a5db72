"""Rows that are only a seed, for an environment to start from."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vlrl.data.record import SEED_COLUMN


@dataclass(frozen=True)
class Seeds:
    """The source `{seeds: [start, stop]}`, as a layout of labels that needs no files."""

    start: int
    stop: int

    def splits(self) -> list[str]:
        return []

    def files(self, split: str | None) -> list[Path]:
        return []

    def rows(self, split: str | None) -> Iterator[dict[str, int]]:
        return ({SEED_COLUMN: seed} for seed in range(self.start, self.stop))
