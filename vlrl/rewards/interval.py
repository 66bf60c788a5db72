"""`interval`: how far the response's one span of seconds overlaps the true one, for temporal grounding."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from vlrl.grading.geometry import CORRECT_IOU
from vlrl.grading.marks import answer_part, last_boxes
from vlrl.rewards.base import BuiltIn, require_fraction
from vlrl.system.literals import read_literal
from vlrl.types import Sample, Score

MAX_ANSWER_CHARS = 2000
_MAX_SECONDS = 1e12
_CLOCK = r"\d+(?::[0-5]\d){1,2}(?:\.\d+)?"
_NUMBER = r"\d+(?:\.\d+)?|\.\d+"
_HOURS = r"hours?|hrs?|h"
_MINUTES = r"minutes?|mins?|m"
_SECONDS = r"seconds?|secs?|s"
_UNIT = rf"{_HOURS}|{_MINUTES}|milliseconds?|ms|{_SECONDS}"
_TIME = re.compile(rf"(?<![a-z\d_.])({_CLOCK}|{_NUMBER})(?:\s*({_UNIT})(?![a-z]))?", re.IGNORECASE)
_NEGATIVE = re.compile(r"(?:^|[\[(,:=]|\b(?:to|from|and))\s*[-−]\.?\d")
_SPAN_KEYS = ("time", "timestamp", "timestamps", "interval", "span", "segment")
_END_KEYS = (("start", "end"), ("start_time", "end_time"), ("start_seconds", "end_seconds"))


class Span(NamedTuple):
    start_seconds: float
    end_seconds: float

    def iou(self, other: "Span") -> float:
        overlap = min(self.end_seconds, other.end_seconds) - max(self.start_seconds, other.start_seconds)
        whole = max(self.end_seconds, other.end_seconds) - min(self.start_seconds, other.start_seconds)
        return max(0.0, overlap) / whole


@dataclass(frozen=True)
class Interval(BuiltIn):
    iou_threshold: float | None = None
    """With a threshold, the reward is 1 from this overlap up, and otherwise 0. Without one, it is the overlap."""

    def __post_init__(self) -> None:
        if self.iou_threshold is not None:
            require_fraction("iou_threshold", self.iou_threshold)

    def __call__(self, sample: Sample) -> Score:
        truth = _true_span(sample.ground_truth)
        span = _span_in_response(sample.response)
        iou = span.iou(truth) if span else 0.0
        threshold = CORRECT_IOU if self.iou_threshold is None else self.iou_threshold
        is_correct = iou > 0 and iou >= threshold - 1e-9  # Decimal times are not exact in binary.
        value = iou if self.iou_threshold is None else float(is_correct)
        return Score(value, {"iou": iou}, is_correct)

    def answer(self, sample: Sample) -> str | None:
        span = _span_in_response(sample.response)
        return f"{span.start_seconds:g} to {span.end_seconds:g} s" if span else None

    def check_truth(self, row: Sample) -> None:
        _true_span(row.ground_truth)

    def true_response(self, row: Sample) -> str:
        span = _true_span(row.ground_truth)
        return f"<answer>{span.start_seconds:f} to {span.end_seconds:f}</answer>"


def _true_span(truth: Any) -> Span:
    span = _span_in_response(truth) if isinstance(truth, str) else _span_in_value(truth)
    if not span or span.start_seconds == span.end_seconds:
        raise ValueError("it should be one span of seconds with its start before its end, such as [4.5, 9]")
    return span


def _span_in_response(response: str) -> Span | None:
    answer = answer_part(response) or ""
    boxes = last_boxes(answer)
    if boxes:
        answer = boxes[-1].text
    if len(answer) > MAX_ANSWER_CHARS:
        return None
    bare = answer.strip().removeprefix("```json").strip("` \n")
    value = read_literal(bare) if bare.startswith(("{", "[")) else None
    return _span_in_value(value) or _span_in_text(answer)


def _span_in_value(value: Any) -> Span | None:
    """Read a pair of times, or a mapping that holds one."""
    if isinstance(value, dict):
        given = [value[key] for key in _SPAN_KEYS if value.get(key) is not None]
        given += [[value[start], value[end]] for start, end in _END_KEYS if start in value and end in value]
        return _span_in_value(given[0]) if len(given) == 1 else None
    if isinstance(value, str):
        return _span_in_text(value)
    if not isinstance(value, list | tuple):
        return None
    if len(value) == 1:
        return _span_in_value(value[0])
    if len(value) == 2 and all(isinstance(end, int | float) and not isinstance(end, bool) for end in value):
        return _ordered(*value)
    if len(value) == 2 and all(isinstance(end, str) for end in value):
        return _span_in_text(" to ".join(value))
    return None


def _span_in_text(text: str) -> Span | None:
    """The text must have exactly two times, so that a second guess earns nothing."""
    text = _in_smaller_unit(text, _HOURS, _MINUTES)
    text = _in_smaller_unit(text, _MINUTES, _SECONDS)
    times = _TIME.findall(text)
    if len(times) != 2 or _NEGATIVE.search(text):
        return None
    (start, start_unit), (end, end_unit) = times
    return _ordered(_seconds(start, start_unit or end_unit), _seconds(end, end_unit))


def _in_smaller_unit(text: str, larger: str, smaller: str) -> str:
    """Write each time that has both units as one number, so that `1 min 30 s` becomes `90 s`."""
    whole = rf"(?<![\d.])(\d+)\s*(?:{larger})"
    rest = rf"([0-5]?\d(?:\.\d+)?)\s*({smaller})(?![a-z])"

    def joined(time: re.Match[str]) -> str:
        return f"{60 * float(time[1]) + float(time[2]):.15g} {time[3]}"

    return re.sub(rf"{whole}\s*(?:and\s+)?{rest}", joined, text, flags=re.IGNORECASE)


def _seconds(written: str, unit: str) -> float:
    if ":" in written:
        seconds = 0.0
        for part in written.split(":"):
            seconds = 60 * seconds + float(part)
        return seconds
    unit = unit.lower()
    if unit.startswith(("ms", "milli")):
        return float(written) / 1000
    return float(written) * {"h": 3600, "m": 60}.get(unit[:1], 1)


def _ordered(start_seconds: float, end_seconds: float) -> Span | None:
    if 0 <= start_seconds <= end_seconds < _MAX_SECONDS:
        return Span(float(start_seconds), float(end_seconds))
    return None
