"""The frames and the size that the check chose for each clip of a file, kept in a few bytes each."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from vlrl.types import MediaShape, Timing

_CLIP_FIELDS = np.dtype(
    [
        ("row", "i8"),
        ("size", "i4", (2,)),
        ("tokens", "i4"),
        ("source_fps", "f8"),
        ("source_frame_count", "i8"),
        ("frame_count", "i4"),
        ("start", "i8"),  # This is where its frames begin in `ClipTable.indices`.
    ]
)


class SampledClip(NamedTuple):
    """One clip of a row, as the model will see it."""

    shape: MediaShape
    tokens: int


@dataclass(frozen=True)
class ClipTable:
    """The clips of a file's usable rows, in the order of the rows."""

    clips: NDArray[Any]
    indices: NDArray[np.int32]
    """The sampled frames of all the clips, one clip after another."""

    @classmethod
    def of(cls, clips_by_row: dict[int, Sequence[SampledClip]]) -> Self:
        records = []
        indices: list[int] = []
        for row in sorted(clips_by_row):
            for shape, tokens in clips_by_row[row]:
                timing = shape.timing
                assert timing
                source = (timing.source_fps, timing.source_frame_count)
                records.append((row, shape.size, tokens, *source, shape.frame_count, len(indices)))
                indices += timing.indices
        return cls(np.array(records, _CLIP_FIELDS), np.array(indices, np.int32))

    def shapes(self, row: int) -> list[MediaShape]:
        first, stop = np.searchsorted(self._rows, [row, row + 1])
        shapes = []
        for clip in self.clips[first:stop]:
            timing = Timing(
                indices=tuple(self.indices[clip["start"] :][: clip["frame_count"]].tolist()),
                source_fps=float(clip["source_fps"]),
                source_frame_count=int(clip["source_frame_count"]),
            )
            width, height = clip["size"].tolist()
            shapes.append(MediaShape((width, height), timing))
        return shapes

    def of_rows(self, rows: NDArray[Any]) -> NDArray[Any]:
        return self.clips[np.isin(self._rows, rows)]

    @cached_property
    def _rows(self) -> NDArray[np.int64]:
        """A copy, since NumPy would otherwise make one for every search."""
        return self.clips["row"].copy()
