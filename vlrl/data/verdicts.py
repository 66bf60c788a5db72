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

from vlrl.data.clip_table import ClipTable
from vlrl.data.read.cache import writing
from vlrl.data.read.store import RowStore


class Verdict(IntEnum):
    """Whether a row can be used."""

    USABLE = 0
    OVERLONG = 1
    BAD = 2


ROW_FIELDS = np.dtype(
    [
        ("row", "i8"),
        ("verdict", "i1"),
        ("tag", "i4"),  # This and the domain are indices into CheckedFile.names.
        ("domain", "i4"),
        ("tokens", "i4"),
        ("images", "i4"),  # This counts its clips too.
        ("token_cap", "i4"),  # Its images and clips were cut down to this many tokens each, unless it is 0.
        ("digest", "<u8"),  # This is a hash of all that the row holds.
        ("question", "<u8"),  # This is a hash of its prompt and its images alone.
    ]
)
HASH_BYTES = 32
PICTURE_FIELDS = np.dtype(
    [
        ("row", "i8"),
        ("position", "i4"),  # This is its index among the row's images.
        ("digest", "<u8"),  # This is a hash of its bytes.
        ("hash", "u1", (HASH_BYTES,)),  # This is a perceptual hash, which is similar for images that look alike.
    ]
)


@dataclass(frozen=True, eq=False)
class CheckedFile:
    """The data check's results for one file, a few bytes for each row."""

    store: RowStore
    given_tag: str | None
    rows: NDArray[Any]
    """The ROW_FIELDS of each row that was selected, in order."""
    pictures: NDArray[Any]
    """The PICTURE_FIELDS of each image, and then of each clip, of each row. A clip has no perceptual hash."""
    clips: ClipTable
    names: list[str]
    problems: dict[int, str]
    """Why each row that is not usable cannot be used."""
    doubts: dict[str, list[int]]
    """Each warning, with the rows that it applies to."""
    objections: dict[str, int]
    """Each objection to something that was left unread, with the first row that raised it."""
    unused_columns: list[str]

    @property
    def name(self) -> str:
        return self.store.file.name

    def having(self, verdict: Verdict) -> NDArray[Any]:
        return self.rows[self.rows["verdict"] == verdict]

    def only(self, rows: Collection[int]) -> Self:
        doubts = {doubt: [row for row in doubted if row in rows] for doubt, doubted in self.doubts.items()}
        return replace(
            self,
            rows=self.rows[np.isin(self.rows["row"], list(rows))],
            pictures=self.pictures[np.isin(self.pictures["row"], list(rows))],
            problems={row: problem for row, problem in self.problems.items() if row in rows},
            doubts={doubt: doubted for doubt, doubted in doubts.items() if doubted},
        )

    def rows_by_tag(self) -> dict[str, int]:
        tags, counts = np.unique(self.rows["tag"], return_counts=True)
        return {self.names[tag]: int(count) for tag, count in zip(tags, counts, strict=True)}

    def save(self, path: Path) -> None:
        notes = {
            "names": self.names,
            "problems": list(self.problems.items()),  # A JSON object's keys cannot be numbers.
            "doubts": self.doubts,
            "objections": self.objections,
            "unused_columns": self.unused_columns,
        }
        encoded_notes = np.frombuffer(json.dumps(notes).encode(), np.uint8)
        clips: dict[str, Any] = {"clips": self.clips.clips, "clip_indices": self.clips.indices}
        with writing(path) as file:
            np.savez(file, rows=self.rows, pictures=self.pictures, **clips, notes=encoded_notes)

    @classmethod
    def load(cls, path: Path, store: RowStore, given_tag: str | None) -> Self | None:
        """Return the cached results, or None if they are absent or damaged."""
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as saved:
                notes = json.loads(saved["notes"].tobytes())
                notes["problems"] = dict(notes["problems"])
                clips = ClipTable(saved["clips"], saved["clip_indices"])
                return cls(store, given_tag, saved["rows"], saved["pictures"], clips, **notes)
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return None
