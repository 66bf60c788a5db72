"""The two rewards of yamls/video_r1_7b.yaml that vlrl has no built-in for."""

import re
from collections import Counter
from collections.abc import Sequence

from rapidfuzz.distance import LCSseq

import vlrl


def rouge(sample: vlrl.Sample) -> float:
    """The mean F-score of ROUGE-1, ROUGE-2 and ROUGE-L. Words are not stemmed."""
    truth = _words(_tagged(sample.ground_truth))
    answer = _words(_tagged(sample.response))
    scores = [_f_score(LCSseq.similarity(truth, answer), len(truth), len(answer))]
    for length in (1, 2):
        true_runs = _runs(truth, length)
        answer_runs = _runs(answer, length)
        shared_runs = true_runs & answer_runs
        scores.append(_f_score(shared_runs.total(), true_runs.total(), answer_runs.total()))
    return sum(scores) / len(scores)


def closeness(sample: vlrl.Sample) -> float:
    """One less the answer's relative error, and no less than 0."""
    truth = float(_tagged(sample.ground_truth).replace(",", ""))
    try:
        answer = float(_tagged(sample.response).replace(",", ""))
    except ValueError:
        return 0.0
    relative_error = abs(answer - truth) / (abs(truth) + 1e-9)
    return 1 - relative_error if relative_error < 1 else 0.0


def _tagged(text: str) -> str:
    """The last `<answer>` block. Video-R1 writes its truths in one too."""
    blocks = re.findall(r"<answer>((?:(?!<answer>).)*?)</answer>", text, re.DOTALL)
    return blocks[-1].strip() if blocks else ""


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def _runs(words: Sequence[str], length: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(words[start : start + length]) for start in range(len(words) - length + 1))


def _f_score(shared: int, true_count: int, answer_count: int) -> float:
    return 2 * shared / (true_count + answer_count) if shared else 0.0
