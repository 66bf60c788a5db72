"""`text`: the answer is the truth's text, exactly or nearly. Nothing is compared as a number."""

from collections.abc import Callable
from dataclasses import dataclass

from rapidfuzz.distance import Levenshtein

from vlrl.grading.extract import extract
from vlrl.grading.spelling import plain_text
from vlrl.grading.truth import written_truths
from vlrl.rewards.base import BuiltIn
from vlrl.types import Sample

MAX_TRUTH_CHARS = 50_000  # edit distance takes time quadratic in it


def _exact(truth: str, answer: str) -> float:
    return float(truth == answer)


def _anls(truth: str, answer: str) -> float:
    """DocVQA's average normalised Levenshtein similarity."""
    longer = max(len(truth), len(answer))
    edits = Levenshtein.distance(truth, answer, score_cutoff=longer // 2) if longer < 2 * len(truth) else longer
    return 1 - edits / longer if 2 * edits < longer else 0.0


def _cer(truth: str, answer: str) -> float:
    """One less the character error rate."""
    edits = Levenshtein.distance(truth, answer, score_cutoff=len(truth)) if len(answer) < 2 * len(truth) else len(truth)
    return max(0.0, 1 - edits / len(truth))


_METRICS: dict[str, Callable[[str, str], float]] = {"exact": _exact, "anls": _anls, "cer": _cer}


@dataclass(frozen=True)
class TextMatch(BuiltIn):
    metric: str = "exact"

    def __post_init__(self) -> None:
        if self.metric not in list(_METRICS):
            raise ValueError(f"metric: should be exact, anls or cer, not {self.metric!r}")

    def __call__(self, sample: Sample) -> float:
        truths, answer = self._truths(sample), extract(sample.response)
        # Text that was read from a picture may itself hold "Answer:" or a box.
        readings = {plain_text(text) for text in (answer.whole, answer.written, answer.stated)} if answer else ()
        return max((_METRICS[self.metric](truth, text) for truth in truths for text in readings), default=0.0)

    def answer(self, sample: Sample) -> str | None:
        return answer.stated if (answer := extract(sample.response)) else None

    def _truths(self, sample: Sample) -> list[str]:
        written = written_truths(sample.ground_truth)
        if any(len(truth) > MAX_TRUTH_CHARS for truth in written):
            raise ValueError(f"it is over the limit of {MAX_TRUTH_CHARS:,} characters")
        return [plain_text(_unboxed(truth)) for truth in written]

    def check_truth(self, row: Sample) -> None:
        self._truths(row)

    def true_response(self, row: Sample) -> str:
        return f"<answer>{written_truths(row.ground_truth)[0]}</answer>"


def _unboxed(truth: str) -> str:
    answer = extract(truth) if truth.startswith(r"\boxed") and truth.endswith("}") else None
    return answer.written if answer else truth
