"""`grounding`: how well the response's one box overlaps the true box."""

from dataclasses import dataclass

from vlrl.grading.geometry import CORRECT_IOU, iou, model_frame, on_grid, read_one_box
from vlrl.rewards.base import require_fraction
from vlrl.rewards.box_reward import BoxReward
from vlrl.types import Sample, Score


@dataclass(frozen=True)
class Grounding(BoxReward):
    iou_threshold: float | None = None
    """With a threshold, the reward is 1 or 0. With None, it is the IoU itself."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.iou_threshold is not None:
            require_fraction("iou_threshold", self.iou_threshold)

    def __call__(self, sample: Sample) -> Score:
        true = self._true_corners(sample)
        written = read_one_box(sample.response)
        overlap = max((iou(true, corners) for _, corners in self._in_truth_frame(written, sample)), default=0.0)
        threshold = CORRECT_IOU if self.iou_threshold is None else self.iou_threshold
        correct = overlap > 0 and overlap >= threshold - 1e-9  # A change of frame rounds.
        value = overlap if self.iou_threshold is None else float(correct)
        return Score(value, {"iou": overlap}, correct, self.true_boxes(sample), on_grid(written, model_frame(sample)))

    def true_response(self, row: Sample) -> str:
        return str(list(self._true_corners(row)))
