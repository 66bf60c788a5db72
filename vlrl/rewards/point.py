"""`point`: the response's one point, such as a click, lies in the true box."""

from dataclasses import dataclass

from vlrl.grading.geometry import model_frame, on_grid, read_one_point
from vlrl.rewards.box_reward import BoxReward
from vlrl.types import Sample, Score


@dataclass(frozen=True)
class Point(BoxReward):
    def __call__(self, sample: Sample) -> Score:
        x1, y1, x2, y2 = self._true_corners(sample)
        written = read_one_point(sample.response)
        inside = any(x1 <= x <= x2 and y1 <= y <= y2 for _, (x, y, _, _) in self._in_truth_frame(written, sample))
        return Score(float(inside), {}, inside, self.true_boxes(sample), on_grid(written, model_frame(sample)))

    def true_response(self, row: Sample) -> str:
        x1, y1, x2, y2 = self._true_corners(row)
        return f"({(x1 + x2) / 2}, {(y1 + y2) / 2})"
