"""One prompt and its completions: an outline to choose it by, and what the page shows of it."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean
from typing import Any

from vlrl.grading.extract import final_answer
from vlrl.types import IMAGE_MARK

Record = dict[str, Any]

MAX_TEXT_CHARS = 4000
MAX_COMPLETIONS = 16
MAX_BOXES = 100
MAX_IMAGES = 4
RIGHT_IOU = 0.5
_MAX_LABEL_CHARS = 60
RESULTS = ("error", "right", "wrong")
# What a diagnosis points to. The page filters by these names.
ALL_RIGHT, ALL_WRONG, EQUAL, TRUNCATED, REPEATED = SYMPTOMS = (
    "all right",
    "all wrong",
    "equal rewards",
    "truncated",
    "one response repeated",
)


def result(record: Record) -> str:
    return "error" if record["error"] is not None else "right" if record["correct"] else "wrong"


@dataclass(frozen=True, slots=True)
class Outline:
    """What the report needs to choose and filter a group, without its texts."""

    file: str
    row: int
    tag: str
    domain: str
    truth_checksum: int
    reward: float  # the mean
    samples: int
    right: int
    errors: int
    truncated: int
    truncated_right: int
    symptoms: tuple[str, ...]
    has_boxes: bool

    @property
    def mostly_right(self) -> bool:
        return 2 * self.right > self.samples


def outline(records: Sequence[Record]) -> Outline:
    first, results = records[0], [result(record) for record in records]
    truncated = [result(record) for record in records if record["finish_reason"] == "length"]
    equal = len(records) > 1 and len({record["reward"] for record in records}) == 1
    present = {
        ALL_RIGHT: equal and set(results) == {"right"},
        ALL_WRONG: equal and set(results) == {"wrong"},
        EQUAL: equal,
        TRUNCATED: truncated,
        REPEATED: len(records) > 1 and len({record["response"] for record in records}) == 1,
    }
    return Outline(
        **{key: first[key] for key in ("file", "row", "tag", "domain")},
        truth_checksum=zlib.crc32(json.dumps(first["ground_truth"], sort_keys=True).encode()),
        reward=fmean(record["reward"] for record in records),
        samples=len(records),
        right=results.count("right"),
        errors=results.count("error"),
        truncated=len(truncated),
        truncated_right=truncated.count("right"),
        symptoms=tuple(name for name, found in present.items() if found),
        has_boxes=bool(first["images"] and first["true_boxes"]),
    )


def _shorten(text: str) -> str:
    """Shorten a long text in the middle, since its end holds the answer."""
    if (extra := len(text) - MAX_TEXT_CHARS) <= 0:
        return text
    return f"{text[: MAX_TEXT_CHARS // 2]}\n[… {extra:,} characters left out …]\n{text[-MAX_TEXT_CHARS // 2 :]}"


def _boxes(boxes: Sequence[Record] | None) -> list[list[str | float]] | None:
    if boxes is None:
        return None
    finite = (box for box in boxes[:MAX_BOXES] if None not in box["corners"])
    return [[box["label"][:_MAX_LABEL_CHARS], *(round(value, 1) for value in box["corners"])] for box in finite]


def shown_group(records: Sequence[Record]) -> Record:
    first, truth = records[0], records[0]["ground_truth"]
    kinds = [(result(record), record["finish_reason"]) for record in records]
    # Taken in turn by kind, so that a large group keeps its one error, right answer or truncated answer.
    turns = zip_longest(*([i for i, kind in enumerate(kinds) if kind == wanted] for wanted in dict.fromkeys(kinds)))
    kept = sorted([index for turn in turns for index in turn if index is not None][:MAX_COMPLETIONS])
    return {
        **{key: first[key] for key in ("file", "row", "tag", "domain")},
        "prompt": _shorten(first["prompt"]),
        "truth": _shorten(truth if isinstance(truth, str) else json.dumps(truth, ensure_ascii=False)),
        "images": first["images"][:MAX_IMAGES],
        "image_count": len(first["images"]) or first["prompt"].count(IMAGE_MARK),
        "true_boxes": _boxes(next((each["true_boxes"] for each in records if each["true_boxes"] is not None), None)),
        "completion_count": len(records),
        "completions": [_completion(records[index]) for index in kept],
    }


def _completion(record: Record) -> Record:
    answer = record["answer"] if "answer" in record else final_answer(record["response"])
    return {
        **{key: record.get(key) for key in ("reward", "parts", "advantage", "token_count", "finish_reason")},
        "result": result(record),
        "response": _shorten(record["response"]),
        "turns": [_turn(turn) for turn in record.get("turns", ()) if turn["calls"]],
        "ends_in_call": bool(record.get("turns") and record["turns"][-1]["calls"]),
        "answer": answer and _shorten(answer.strip()),
        "error": record["error"] and _shorten(record["error"]),
        "boxes": _boxes(record["predicted_boxes"]),
        "box_count": len(record["predicted_boxes"] or ()),
    }


def _turn(turn: Record) -> Record:
    calls = [
        {
            "name": call["name"][:_MAX_LABEL_CHARS],
            "reply": _shorten(call["reply"].replace(IMAGE_MARK, "", call["image_count"])),
            "error": call["error"] and _shorten(call["error"]),
            "images": call["images"][:MAX_IMAGES] or [""] * min(call["image_count"], MAX_IMAGES),
        }
        for call in turn["calls"]
    ]
    return {"text": _shorten(turn["text"]), "calls": calls}


def picture_names(shown: Record) -> list[str]:
    """The images of a shown group: its prompt's, then those that tools returned."""
    calls = (call for completion in shown["completions"] for turn in completion["turns"] for call in turn["calls"])
    return [*shown["images"], *(name for call in calls for name in call["images"] if name)]
