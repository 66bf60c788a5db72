"""A reward of your own, with an option and a part: 1 less the edit distance per character.

The built-in {type: text, metric: cer} does the same, and always ignores case.

rewards: [{type: "examples/ocr_reward.py:ocr", ignore_case: true}]
"""

from rapidfuzz.distance import Levenshtein

from vlrl import Sample, Score


def ocr(sample: Sample, ignore_case: bool = False) -> Score:
    after_last_tag = sample.response.rpartition("<answer>")[2]
    answer = single_spaced(after_last_tag.partition("</answer>")[0])
    truth = single_spaced(str(sample.ground_truth))
    if ignore_case:
        answer = answer.casefold()
        truth = truth.casefold()
    length = max(len(truth), 1)
    # Counting stops at `length` mistakes, so that a rambling response costs no time.
    mistakes = Levenshtein.distance(answer, truth, score_cutoff=length)
    value = max(0.0, 1 - mistakes / length)
    return Score(value, parts={"exact": answer == truth})


def single_spaced(text: str) -> str:
    return " ".join(text.split())
