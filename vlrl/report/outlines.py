"""What the report keeps in memory of a group: enough to choose it and to diagnose it, without its long texts."""

import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean
from typing import Any

from vlrl.evaluation.samples import Record
from vlrl.evaluation.votes import ballot
from vlrl.grading.extract import final_answer
from vlrl.grading.marks import after_thinking, last_boxes
from vlrl.grading.prose import is_a_value

RIGHT = "right"
WRONG = "wrong"
ERROR = "error"
UNGRADED = "ungraded"

# The page filters its samples by these symptoms. The last two are given by the diagnosis, and not by `outline`.
ALL_RIGHT = "all right"
ALL_WRONG = "all wrong"
EQUAL = "equal rewards"
TRUNCATED = "truncated"
REPEATED = "one response repeated"
FAILED_CALL = "failed call"
OUT_OF_TURNS = "out of turns"
UNREWARDED = "truth not rewarded"
SUSPECT_LABEL = "suspect label"
SYMPTOMS = (ALL_RIGHT, ALL_WRONG, EQUAL, TRUNCATED, REPEATED, FAILED_CALL, OUT_OF_TURNS, UNREWARDED, SUSPECT_LABEL)

_MAX_ANSWER_CHARS = 200  # A longer answer is not compared with the truth, or with other answers.
_MAX_BARE_ANSWER_CHARS = 20
_END_OF_A_BOX_LIST = re.compile(r"\}\s*\][\s`]*\Z")


@dataclass(frozen=True, slots=True)
class SampleOutline:
    reward: float
    result: str
    answer: str | None
    """The extracted answer, if there is a short one."""
    hit_limit: bool
    is_cut_off: bool
    """Whether the length limit came before the answer was whole."""


@dataclass(frozen=True, slots=True)
class Outline:
    """One prompt and its samples."""

    file: str
    row: int
    tag: str
    domain: str
    truth_checksum: int
    truth: str | None
    """The ground truth as text, if it is short."""
    samples: tuple[SampleOutline, ...]
    symptoms: tuple[str, ...]
    has_boxes: bool

    def count(self, result: str) -> int:
        return sum(sample.result == result for sample in self.samples)

    @property
    def mean_reward(self) -> float:
        return fmean(sample.reward for sample in self.samples)

    @property
    def is_mostly_right(self) -> bool:
        return 2 * self.count(RIGHT) > len(self.samples)

    @property
    def has_miss(self) -> bool:
        return any(sample.result in (WRONG, ERROR) for sample in self.samples)


def outline(records: Sequence[Record]) -> Outline:
    first = records[0]
    samples = tuple(map(_sample_outline, records))
    return Outline(
        file=_shared(first["file"]),
        row=first["row"],
        tag=_shared(first["tag"]),
        domain=_shared(first["domain"]),
        truth_checksum=zlib.crc32(json.dumps(first["ground_truth"], sort_keys=True).encode()),
        truth=_shared(_if_short(truth_text(first))),
        samples=_shared(samples),
        symptoms=_shared(_symptoms(records)),
        has_boxes=bool(first["images"] and first["true_boxes"]),
    )


@lru_cache(maxsize=4096)
def _shared(value: Any) -> Any:
    """One copy of a value that many rows have alike, which keeps a large evaluation's outlines small."""
    return value


def result(record: Record) -> str:
    if record["error"] is not None:
        return ERROR
    if record["correct"] is None:
        return UNGRADED
    return RIGHT if record["correct"] else WRONG


def answer_of(record: Record) -> str | None:
    if "answer" in record:
        return record["answer"]
    return final_answer(record["response"])  # The first stored format has no extracted answers.


def truth_text(record: Record) -> str:
    truth = record["ground_truth"]
    return truth if isinstance(truth, str) else json.dumps(truth, ensure_ascii=False)


def equals_truth(answer: str | None, truth: str | None) -> bool:
    """Whether both are written alike, apart from case, spacing and marks. This asks none of the run's rewards."""
    if not _if_short(answer) or not _if_short(truth):
        return False
    assert answer and truth
    if "<answer>" in truth or "\\boxed" in truth:
        truth = final_answer(truth) or truth
    return ballot(answer) == ballot(truth)


def sample_symptoms(record: Record) -> list[str]:
    """The symptoms that one sample has by itself."""
    symptoms = []
    if record["finish_reason"] == "length":
        symptoms.append(TRUNCATED)
    if any(call["error"] for turn in record.get("turns", ()) for call in turn["calls"]):
        symptoms.append(FAILED_CALL)
    if record.get("ending") == "max_turns":
        symptoms.append(OUT_OF_TURNS)
    return symptoms


def _symptoms(records: Sequence[Record]) -> tuple[str, ...]:
    symptoms = {symptom for record in records for symptom in sample_symptoms(record)}
    if len(records) > 1 and len({record["reward"] for record in records}) == 1:
        symptoms.add(EQUAL)
        results = set(map(result, records))
        if results == {RIGHT}:
            symptoms.add(ALL_RIGHT)
        if results == {WRONG}:
            symptoms.add(ALL_WRONG)
    if len(records) > 1 and len(set(map(_written_texts, records))) == 1:
        symptoms.add(REPEATED)
    return tuple(sorted(symptoms))


def _written_texts(record: Record) -> tuple[str, ...]:
    """Two episodes that end alike may have got there by different turns."""
    return (*(turn["text"] for turn in record.get("turns", ())), record["response"])


def _sample_outline(record: Record) -> SampleOutline:
    hit_limit = record["finish_reason"] == "length"
    return SampleOutline(
        reward=record["reward"],
        result=result(record),
        answer=_if_short(answer_of(record)),
        hit_limit=hit_limit,
        is_cut_off=hit_limit and not _has_whole_answer(record),
    )


def _has_whole_answer(record: Record) -> bool:
    """A response that hit the length limit may lack nothing but its end-of-turn token."""
    if record["correct"]:
        return True
    if record.get("ending") in ("done", "max_turns"):
        return True  # Its environment played the turn as it was, as for an action of one token.
    text = (after_thinking(record["response"]) or "").strip()
    if "</answer>" in text:
        return True
    if last_boxes(text):
        return answer_of(record) is not None  # Some rewards read a box only once its `<answer>` is closed.
    if record["predicted_boxes"]:
        return _END_OF_A_BOX_LIST.search(text) is not None
    # A bare value, such as a letter. One that is shorter than the truth may be the start of it.
    return len(truth_text(record)) <= len(text) <= _MAX_BARE_ANSWER_CHARS and is_a_value(text)


def _if_short(text: str | None) -> str | None:
    if text is None or len(text) > _MAX_ANSWER_CHARS:
        return None
    return text.strip() or None
