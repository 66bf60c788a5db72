"""A reward for reading text in pictures: 1 less the edit distance per character.

rewards: [{type: "examples/ocr_reward.py:ocr", ignore_case: true}]
"""

from vlrl import Sample, Score


def ocr(sample: Sample, ignore_case: bool = False) -> Score:
    answer = sample.response.rpartition("<answer>")[2].partition("</answer>")[0]
    read, truth = (" ".join(text.split()) for text in (answer, str(sample.ground_truth)))
    if ignore_case:
        read, truth = read.casefold(), truth.casefold()
    length = max(len(truth), 1)
    # From twice the truth's length the score is 0 anyway, so a rambling response costs no time.
    mistakes = edit_distance(read, truth) if len(read) < 2 * length else length
    return Score(max(0.0, 1 - mistakes / length), {"exact": read == truth})


def edit_distance(a: str, b: str) -> int:
    above = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        row = [i]
        for j, y in enumerate(b):
            row.append(min(above[j] + (x != y), above[j + 1] + 1, row[j] + 1))
        above = row
    return above[-1]
