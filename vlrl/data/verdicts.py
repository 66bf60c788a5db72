"""What the check found in one file, and its place in the cache."""

import json
import zipfile
from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from vlrl.data.read.cache import writing
from vlrl.data.read.store import RowStore


class Verdict(IntEnum):
    """Whether a row can be used."""

    USABLE = 0
    OVERLONG = 1
    BAD = 2


# `tag` and `domain` index CheckedFile.names.
ROW_FIELDS = np.dtype(
    [
        ("row", "i8"),
        ("verdict", "i1"),
        *((name, "i4") for name in ("tag", "domain", "tokens", "images", "token_cap")),
        ("digest", "<u8"),  # of all that the row holds
        ("question", "<u8"),  # of its prompt and its images alone
    ]
)
PICTURE_FIELDS = np.dtype([("row", "i8"), ("digest", "<u8")])


@dataclass(frozen=True, eq=False)
class CheckedFile:
    """The data check's results for one file, a few bytes for each row."""

    store: RowStore
    given_tag: str | None
    rows: NDArray[Any]  # ROW_FIELDS, for each row that `limit` kept, in order
    names: list[str]
    problems: dict[int, str]  # by row, for every row that is not usable
    doubts: dict[str, list[int]]  # the rows that each applies to
    pictures: NDArray[Any]  # PICTURE_FIELDS, for each image of each row

    @property
    def name(self) -> str:
        return self.store.file.name

    def having(self, verdict: Verdict) -> NDArray[Any]:
        return self.rows[self.rows["verdict"] == verdict]

    def only(self, rows: Collection[int]) -> Self:
        doubts = {doubt: [row for row in found if row in rows] for doubt, found in self.doubts.items()}
        return replace(
            self,
            rows=self.rows[np.isin(self.rows["row"], list(rows))],
            problems={row: problem for row, problem in self.problems.items() if row in rows},
            doubts={doubt: found for doubt, found in doubts.items() if found},
            pictures=self.pictures[np.isin(self.pictures["row"], list(rows))],
        )

    def rows_by_tag(self) -> dict[str, int]:
        tags, counts = np.unique(self.rows["tag"], return_counts=True)
        return {self.names[tag]: int(count) for tag, count in zip(tags, counts, strict=True)}

    def save(self, path: Path) -> None:
        notes = json.dumps([self.names, list(self.problems.items()), self.doubts]).encode()
        with writing(path) as file:
            np.savez(file, rows=self.rows, pictures=self.pictures, notes=np.frombuffer(notes, np.uint8))

    @classmethod
    def load(cls, path: Path, store: RowStore, given_tag: str | None) -> Self | None:
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as saved:
                names, problems, doubts = json.loads(saved["notes"].tobytes())
                return cls(store, given_tag, saved["rows"], names, dict(problems), doubts, saved["pictures"])
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return None
