"""What a domain's rewards add up to for one response."""

import pytest

from vlrl import Sample, Score
from vlrl.config.sections.domains import DomainConfig
from vlrl.rewards.outcomes import combine
from vlrl.rewards.results import checked
from vlrl.types import Box


def outcome_of(scores, response="r", **sample):
    sample = Sample(response=response, **sample)
    results = [score if isinstance(score, str) else checked(score, sample, None) for score in scores.values()]
    return combine(DomainConfig(rewards=list(scores)), sample, results)


@pytest.mark.parametrize(
    ("scores", "correct"),
    [
        ({"format": Score(1), "accuracy": Score(0)}, False),
        ({"accuracy": Score(1), "format": Score(0), "mine.py:brevity": Score(0.2)}, True),
        ({"mine.py:boxes": Score(0.9, {"accuracy": 1, "format": 0})}, True),
        ({"format": Score(1)}, True),
        ({"accuracy": Score(1), "mine.py:judge": Score(5, correct=False)}, False),
        ({"mine.py:judge": Score(0.3, correct=True)}, True),
        ({"accuracy": Score(1), "mine.py:judge": "it crashed"}, False),
    ],
)
def test_which_answers_are_correct(scores, correct):
    assert outcome_of(scores).correct is correct


def test_a_users_boxes_are_kept_for_ap_and_drawings():
    cat = {"bbox_2d": [20, 10, 100, 50], "label": "cat"}
    score = Score(0.5, true_boxes=[cat], predicted_boxes=[cat, {"bbox_2d": [0, 0, 2, 1], "label": "dog"}])
    found = outcome_of({"mine.py:boxes": score}, original_sizes=((200, 100),))
    assert found.true_boxes == (Box("cat", (100, 100, 500, 500)),)
    assert found.predicted_boxes == (*found.true_boxes, Box("dog", (0, 0, 10, 10)))
    assert "image" in outcome_of({"mine.py:boxes": score}).error
