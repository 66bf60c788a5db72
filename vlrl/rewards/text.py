"""`text`: the answer is the truth's text, exactly or nearly. Nothing is compared as a number."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rapidfuzz.distance import Levenshtein

from vlrl.grading import prose
from vlrl.grading.conclusions import after_last_mark
from vlrl.grading.extract import Answer, extract
from vlrl.grading.marks import opens_a_box
from vlrl.grading.spelling import plain_text, without_text_command
from vlrl.grading.truth import written_truths
from vlrl.rewards.base import BuiltIn
from vlrl.types import Sample

MAX_TRUTH_CHARS = 50_000  # Edit distance takes time quadratic in it.


def _exact(truth: str, answer: str) -> float:
    return float(truth == answer)


def _anls(truth: str, answer: str) -> float:
    """DocVQA's average normalised Levenshtein similarity."""
    longer = max(len(truth), len(answer))
    if longer >= 2 * len(truth):
        return 0.0
    edits = Levenshtein.distance(truth, answer, score_cutoff=longer // 2)
    return 1 - edits / longer if 2 * edits < longer else 0.0


def _one_less_error_rate(truth: Sequence[str], answer: Sequence[str]) -> float:
    if len(answer) >= 2 * len(truth):
        return 0.0
    edits = Levenshtein.distance(truth, answer, score_cutoff=len(truth))
    return max(0.0, 1 - edits / len(truth))


def _wer(truth: str, answer: str) -> float:
    return _one_less_error_rate(truth.split(), answer.split())


_METRICS: dict[str, Callable[[str, str], float]] = {
    "exact": _exact,
    "anls": _anls,
    "cer": _one_less_error_rate,
    "wer": _wer,
}


@dataclass(frozen=True)
class TextMatch(BuiltIn):
    metric: str = "exact"

    def __post_init__(self) -> None:
        if self.metric not in list(_METRICS):
            raise ValueError(f"metric: should be exact, anls, cer or wer, not {self.metric!r}")

    def __call__(self, sample: Sample) -> float:
        truths = self._truths(sample)
        answer = extract(sample.response)
        if answer is None:
            return 0.0
        metric = _METRICS[self.metric]
        return max(metric(_plain(truth), _plain(_reading(answer, truth))) for truth in truths)

    def answer(self, sample: Sample) -> str | None:
        answer = extract(sample.response)
        return answer.stated if answer else None

    def _truths(self, sample: Sample) -> list[str]:
        written = written_truths(sample.ground_truth)
        if any(len(truth) > MAX_TRUTH_CHARS for truth in written):
            raise ValueError(f"it is over the limit of {MAX_TRUTH_CHARS:,} characters")
        return [_unboxed(truth) for truth in written]

    def check_truth(self, row: Sample) -> None:
        self._truths(row)

    def true_response(self, row: Sample) -> str:
        return f"<answer>{written_truths(row.ground_truth)[0]}</answer>"


def _reading(answer: Answer, truth: str) -> str:
    """The one part of the response that is scored, so that a second guess earns nothing."""
    if opens_a_box(truth) or after_last_mark(truth) != truth:
        return answer.whole  # Text that was read from a picture may itself hold "Answer:" or a box.
    if not answer.is_boxed and prose.first_sentence(truth) != truth.rstrip(".!?。"):
        return after_last_mark(answer.whole)  # A passage does not end with its first sentence.
    return answer.stated


def _plain(text: str) -> str:
    return plain_text(without_text_command(text))


def _unboxed(truth: str) -> str:
    answer = extract(truth) if truth.startswith(r"\boxed") and truth.endswith("}") else None
    return answer.written if answer else truth
