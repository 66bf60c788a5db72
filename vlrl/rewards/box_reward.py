"""What the rewards for boxes and points share: the frame of the truth, and doubts about it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vlrl.grading.geometry import GRID, Labelled, convert, model_frame, on_grid, read_one_truth
from vlrl.grading.marks import answer_part
from vlrl.rewards.base import BuiltIn
from vlrl.types import Box, BoxFrame, Sample, Size

_SLACK = 1.02  # Published boxes often end a pixel or two past the edge.


@dataclass(frozen=True)
class BoxReward(BuiltIn):
    """A reward whose truth is one box, unless it overrides `_written_corners` and `_truth`."""

    truth_frame: BoxFrame | None = None
    """The frame in which the true boxes are written. With None, each row says."""

    def __post_init__(self) -> None:
        if self.truth_frame not in (None, "pixels", "grid_1000"):
            raise ValueError(f"truth_frame: should be pixels or grid_1000, not {self.truth_frame!r}")

    def answer(self, sample: Sample) -> str | None:
        return answer_part(sample.response)

    def true_boxes(self, sample: Sample) -> tuple[Box, ...]:
        return on_grid(self._truth(sample), self._truth_size(sample))

    def check_truth(self, row: Sample) -> None:
        self._truth(row)
        size = self._truth_size(row)
        values = [value for box in self._written_corners(row) for value in box]
        has_fractions = any(0 < value < 1 for value in values)
        if has_fractions and max(values) <= 1 and min(size) > 1:
            raise ValueError("its boxes run from 0 to 1; scale them to pixels, or by 1000 for truth_frame: grid_1000")
        if any(x1 > size[0] or y1 > size[1] for x1, y1, _, _ in self._written_corners(row)):
            raise ValueError("a box lies wholly outside the image; check truth_frame, and that it was not resized")

    def doubts(self, row: Sample) -> Iterator[str]:
        written = self._written_corners(row)
        width, height = self._truth_size(row)
        if any(x2 < x1 or y2 < y1 for x1, y1, x2, y2 in written):
            yield "a box ends before it starts, so the boxes look like x, y, width, height; write x1, y1, x2, y2"
        elif any(_sticks_out(corners, width, height) for corners in written):
            yield "a box lies outside the image; check truth_frame, and that the image was not resized or turned"
        # The truth is tried in its own frame, where no rounding can fail it.
        as_written = replace(row, box_frame=self._truth_frame(row.row), resized_sizes=row.original_sizes)
        has_flat_box = any(x1 == x2 or y1 == y2 for x1, y1, x2, y2 in written)
        for doubt in super().doubts(as_written):
            yield "a box has no area, so no answer can match it; remove that box" if has_flat_box else doubt

    def _written_corners(self, sample: Sample) -> Sequence[Sequence[float]]:
        """Every true box as it is written, also those that cannot be corners."""
        return [read_one_truth(sample.ground_truth)]

    def _truth(self, sample: Sample) -> list[Labelled]:
        x1, y1, x2, y2 = read_one_truth(sample.ground_truth)
        if x2 < x1 or y2 < y1:
            raise ValueError("it should be x1, y1, x2, y2 with x1 <= x2 and y1 <= y2, not x, y, width, height")
        return [("", (x1, y1, x2, y2))]

    def _true_corners(self, sample: Sample) -> tuple[float, float, float, float]:
        """The corners of a truth that is one box."""
        _, corners = self._truth(sample)[0]
        return corners

    def _in_truth_frame(self, predicted: list[Labelled], sample: Sample, truncate: bool = False) -> list[Labelled]:
        truth_size = self._truth_size(sample)
        return convert(predicted, model_frame(sample), truth_size, truncate)

    def _truth_frame(self, row: Mapping[str, Any]) -> BoxFrame:
        normalized = nested(row, "reward_model", "verifier_parm", "det_verifier_normalized")
        if self.truth_frame is None and normalized is None:
            raise ValueError("its frame is not declared; give the reward truth_frame: pixels or truth_frame: grid_1000")
        if self.truth_frame:
            return self.truth_frame
        return "grid_1000" if normalized else "pixels"

    def _truth_size(self, sample: Sample) -> Size:
        if not sample.original_sizes:
            raise ValueError("its row has no image for the boxes to lie in")
        return GRID if self._truth_frame(sample.row) == "grid_1000" else sample.original_sizes[0]


def _sticks_out(corners: Sequence[float], width: int, height: int) -> bool:
    x1, y1, x2, y2 = corners
    starts_outside = min(x1, y1) < (1 - _SLACK) * max(width, height)
    return starts_outside or x2 > _SLACK * width or y2 > _SLACK * height


def nested(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value
