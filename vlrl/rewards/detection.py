"""`detection`: how well a list of labelled boxes matches the truth."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal, NamedTuple

from vlrl.grading.geometry import (
    CORRECT_IOU,
    Labelled,
    iou,
    model_frame,
    on_grid,
    read_prediction,
    read_truth,
    require_whole_truth,
    shared_area,
    written_corners,
)
from vlrl.grading.marks import first_answer
from vlrl.rewards.base import is_fraction, require_bool, require_fraction
from vlrl.rewards.box_reward import BoxReward, nested
from vlrl.rewards.coco import CocoBoxes, crowd_regions
from vlrl.types import Sample, Score

COUNT_PENALTY = 0.6  # The score is multiplied by this for each box too many or too few.
AVERAGED_THRESHOLDS = (0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 0.99)
EARLY_THRESHOLDS = ((0.1, 0.85), (0.25, 0.95))  # Under `dynamic`, each holds up to that share of the run.
# The defaults are those of Orsta's detection rows.
SHARES = {"accuracy_ratio": 1.0, "format_ratio": 0.1}
WEIGHTS = {"iou_max_label_first": 1.0, "iou_max_iou_first": 0.0, "iou_completeness": 0.3}
WEIGHTS |= {"map": 0.0, "map50": 0.0, "map75": 0.0}


class Pair(NamedTuple):
    """A true box and a predicted one that overlap, by their indices."""

    truth: int
    prediction: int
    iou: float
    has_same_label: bool


@dataclass(frozen=True)
class Detection(BoxReward):
    iou_threshold: float | Literal["average", "dynamic"] = "average"
    lenient: bool = False
    # For the rest, None means the row's own value.
    accuracy_ratio: float | None = None
    format_ratio: float | None = None
    iou_max_label_first: float | None = None
    iou_max_iou_first: float | None = None
    iou_completeness: float | None = None
    map: float | None = None
    map50: float | None = None
    map75: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_bool("lenient", self.lenient)
        if self.iou_threshold not in ("average", "dynamic") and not is_fraction(self.iou_threshold):
            raise ValueError(f"iou_threshold: should be average, dynamic or from 0 to 1, not {self.iou_threshold!r}")
        for name in (*SHARES, *WEIGHTS):
            value = getattr(self, name)
            if value is not None:
                require_fraction(name, value)

    def __call__(self, sample: Sample) -> Score:
        weights = self._weights(sample.row)
        true = self._truth(sample)
        listed = read_prediction(sample.response, self.lenient)
        written = listed or []
        onto_grid = sample.box_frame == "pixels" and self._truth_frame(sample.row) == "grid_1000"
        predicted = self._in_truth_frame(written, sample, truncate=onto_grid)
        truth_size = self._truth_size(sample)
        crowds = crowd_regions(sample.row, sample.original_sizes, truth_size)
        if crowds:
            predicted = [box for box in predicted if not _is_in_crowd(box, true, crowds)]

        rightly_empty = listed is not None and not predicted and not true
        accuracy = 1.0 if rightly_empty else _accuracy(true, predicted, weights, self._thresholds(sample.progress))
        tags_once = sample.response.count("\n<answer>\n") == sample.response.count("\n</answer>") == 1
        parts = {"accuracy": accuracy, "format": float(tags_once and (bool(written) or rightly_empty))}
        value = _weighted_mean([(weights[f"{name}_ratio"], part) for name, part in parts.items()])
        correct = rightly_empty or _pair_off(true, predicted)
        return Score(value, parts, correct, on_grid(true, truth_size), on_grid(written, model_frame(sample)))

    def answer(self, sample: Sample) -> str | None:
        block = first_answer(sample.response)
        if block is not None:
            return block.strip()
        return super().answer(sample) if self.lenient else None

    def check_truth(self, row: Sample) -> None:
        super().check_truth(row)
        require_whole_truth(row.ground_truth)
        crowd_regions(row.row, row.original_sizes)
        self._weights(row.row)

    def true_response(self, row: Sample) -> str:
        boxes = [{"bbox_2d": corners, "label": label} for label, corners in self._truth(row)]
        return f"<answer>{json.dumps(boxes, ensure_ascii=False)}</answer>"

    def warm_up(self) -> None:
        import_module("pycocotools.cocoeval")

    def _truth(self, sample: Sample) -> list[Labelled]:
        return read_truth(sample.ground_truth)

    def _written_corners(self, sample: Sample) -> Sequence[Sequence[float]]:
        return written_corners(sample.ground_truth)

    def _weights(self, row: Mapping[str, Any]) -> dict[str, float]:
        """An option beats the row, and the row beats the default."""
        weights = row_shares(row) | WEIGHTS
        of_row = nested(row, "reward_model", "verifier_parm", "det_reward_ratio")
        if isinstance(of_row, Mapping):
            for name in WEIGHTS:
                weights[name] = of_row[name] if is_fraction(of_row.get(name)) else 0.0
        options = {name: getattr(self, name) for name in weights if getattr(self, name) is not None}
        return weights | options

    def _thresholds(self, progress: float) -> Sequence[float]:
        if self.iou_threshold == "average":
            return AVERAGED_THRESHOLDS
        if self.iou_threshold == "dynamic":
            for until, threshold in EARLY_THRESHOLDS:
                if progress <= until:
                    return [threshold]
            return [0.99]
        return [self.iou_threshold]


def row_shares(row: Mapping[str, Any]) -> dict[str, float]:
    """The weights of accuracy and format that one of Orsta's rows asks for."""
    shares = dict(SHARES)
    for name in SHARES:
        share = nested(row, "reward_model", name)
        if share is None:
            continue
        if type(share) not in (int, float) or not 0 <= share < 1e9:
            raise ValueError(f"its reward_model.{name} should be a number from 0 up, not {share!r}")
        shares[name] = share
    return shares


def _is_in_crowd(box: Labelled, true: list[Labelled], crowds: list[Labelled]) -> bool:
    """As in COCO, a box that finds no true box is not counted if most of it lies in a crowd of its class."""
    label, corners = box
    if any(other == label and iou(corners, place) >= CORRECT_IOU for other, place in true):
        return False
    area = shared_area(corners, corners)
    return any(other == label and shared_area(corners, region) >= CORRECT_IOU * area > 0 for other, region in crowds)


def _pair_off(true: list[Labelled], predicted: list[Labelled]) -> bool:
    """No model draws exact boxes, so an answer is correct when it finds every true box and nothing else."""
    if not true or len(true) != len(predicted):
        return False
    pairs = [pair for pair in _pairs(true, predicted, CORRECT_IOU) if pair.has_same_label]
    pairs.sort(key=lambda pair: -pair.iou)
    return len(_match(pairs, CORRECT_IOU)) == len(true)


def _pairs(true: list[Labelled], predicted: list[Labelled], threshold: float) -> list[Pair]:
    pairs = []
    for prediction, (label, corners) in enumerate(predicted):
        for truth, (true_label, true_corners) in enumerate(true):
            overlap = iou(true_corners, corners)
            if overlap >= threshold:
                pairs.append(Pair(truth, prediction, overlap, true_label == label))
    return pairs


def _weighted_mean(terms: list[tuple[float, float]]) -> float:
    total = sum(weight for weight, _ in terms)
    return sum(weight * value for weight, value in terms) / total if total else 0.0


def _match(pairs: list[Pair], threshold: float) -> list[float]:
    """The IoU credited to each one-to-one match, taking pairs in the order given."""
    credit: dict[int, float] = {}
    taken: set[int] = set()
    for truth, prediction, overlap, same_label in pairs:
        if overlap >= threshold and truth not in credit and prediction not in taken:
            credit[truth] = overlap if same_label else 0.0
            taken.add(prediction)
    return list(credit.values())


def _accuracy(
    true: list[Labelled], predicted: list[Labelled], weights: Mapping[str, float], thresholds: Sequence[float]
) -> float:
    penalty = COUNT_PENALTY ** abs(len(predicted) - len(true))
    if not true or not predicted or not penalty:
        return 0.0
    pairs = _pairs(true, predicted, thresholds[0])
    completeness = weights["iou_completeness"]

    def score(ordered: list[Pair]) -> float:
        total = 0.0
        for threshold in thresholds:
            matches = _match(ordered, threshold)
            matched_share = (len(matches) / len(true) + len(matches) / len(predicted)) / 2
            total += (1 - completeness) * sum(matches) / len(true) + completeness * matched_share
        return total / len(thresholds)

    terms = []
    if weights["iou_max_label_first"]:  # Each true box in turn takes the best free box that has its label.
        labelled = [pair for pair in pairs if pair.has_same_label]
        labelled.sort(key=lambda pair: (pair.truth, -pair.iou))
        terms.append((weights["iou_max_label_first"], score(labelled)))
    if weights["iou_max_iou_first"]:  # The pairs that overlap most are matched first, whatever their labels.
        terms.append((weights["iou_max_iou_first"], score(sorted(pairs, key=lambda pair: -pair.iou))))
    ap_weights = [weights["map"], weights["map50"], weights["map75"]]
    if any(ap_weights):
        image = CocoBoxes()
        image.add(true, predicted)
        terms += zip(ap_weights, image.precision(), strict=True)
    return penalty * _weighted_mean(terms)
