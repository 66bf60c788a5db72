"""What a domain's rewards add up to for one response."""

import itertools
import sys

import pytest

from vlrl import Sample, Score
from vlrl.config.sections.domains import DomainConfig
from vlrl.rewards.checked_score import checked
from vlrl.rewards.outcomes import combine
from vlrl.rewards.registry import Reward
from vlrl.types import Box, Turn


def outcome_of(scores, response="r", settings=None, **sample):
    """`scores` holds what each reward returned, or its error as text. `settings` holds other keys of some rewards."""
    sample = Sample(response=response, **sample)
    results = [score if isinstance(score, str) else checked(score, sample, None) for score in scores.values()]
    rewards = [{"type": kind, **(settings or {}).get(kind, {})} for kind in scores]
    return combine(DomainConfig(rewards=rewards), sample, results)


RIGHT = Score(1, correct=True)
WRONG = Score(0, correct=False)


@pytest.mark.parametrize(
    ("scores", "correct"),
    [
        ({"format": Score(1), "accuracy": WRONG}, False),
        ({"mine.py:brevity": Score(1), "accuracy": WRONG}, False),
        ({"accuracy": RIGHT, "format": Score(0), "mine.py:brevity": Score(0.2)}, True),
        ({"mine.py:boxes": Score(0.2, {"accuracy": 1})}, False),
        ({"format": Score(1)}, None),
        ({"environment": Score(-0.3), "mine.py:brevity": Score(1)}, False),
        ({"environment": RIGHT, "mine.py:brevity": Score(0)}, True),
        ({"format": Score(0), "mine.py:exact": Score(1)}, True),
        ({"mine.py:brevity": Score(1), "mine.py:exact": Score(0)}, False),
        ({"mine.py:brevity": Score(1), "mine.py:format_of_date": Score(0)}, False),
        ({"accuracy": RIGHT, "mine.py:judge": Score(5, correct=False)}, False),
        ({"mine.py:judge": Score(0.3, correct=True)}, True),
        ({"accuracy": RIGHT, "mine.py:judge": "it crashed"}, False),
    ],
)
def test_graders_say_what_is_correct_in_any_order(scores, correct):
    for order in itertools.permutations(scores.items()):
        assert outcome_of(dict(order)).correct is correct


def test_a_grader_that_is_only_logged_yields_to_one_that_counts():
    assert outcome_of({"accuracy": WRONG, "mine.py:judge": RIGHT}, settings={"accuracy": {"weight": 0}}).correct


@pytest.mark.parametrize("kind", ["accuracy", "math", "text", "gsm8k"])
@pytest.mark.parametrize(("answer", "correct"), [("4", True), ("5", False)])
def test_a_built_in_grader_gives_its_verdict(kind, answer, correct):
    reward = Reward(kind, {})
    sample = Sample(response=f"#### {answer}" if kind == "gsm8k" else rf"\boxed{{{answer}}}", ground_truth="4")
    loaded = reward.load()
    assert reward.result(loaded, sample, loaded(sample)).correct is correct


@pytest.mark.parametrize(("verdict", "total"), [(RIGHT, 1.5), (WRONG, 0)])
def test_any_reward_can_be_paid_only_if_the_answer_is_correct(verdict, total):
    settings = {"mine.py:brevity": {"only_if_correct": True, "weight": 0.5}}
    assert outcome_of({"mine.py:brevity": Score(1), "accuracy": verdict}, settings=settings).reward == total


def test_a_failed_reward_is_masked_by_default():
    assert outcome_of({"mine.py:judge": "it crashed"}).masked


def test_a_reward_too_large_to_average_is_an_error():
    assert "beyond" in outcome_of({"mine.py:worst": Score(-sys.float_info.max)}).error


def test_a_users_boxes_are_kept_for_ap_and_drawings():
    cat = {"bbox_2d": [20, 10, 100, 50], "label": "cat"}
    score = Score(0.5, true_boxes=[cat], predicted_boxes=[cat, {"bbox_2d": [0, 0, 2, 1], "label": "dog"}])
    boxed = outcome_of({"mine.py:boxes": score}, original_sizes=((200, 100),))
    assert boxed.true_boxes == (Box("cat", (100, 100, 500, 500)),)
    assert boxed.predicted_boxes == (*boxed.true_boxes, Box("dog", (0, 0, 10, 10)))
    assert "image" in outcome_of({"mine.py:boxes": score}).error


@pytest.mark.parametrize(("success", "reward"), [(False, 3), (True, 0.2)])
def test_a_steps_success_decides_without_the_environment_reward(success, reward):
    turns = (Turn(text="left", success=success),)
    assert outcome_of({"mine.py:coins": Score(reward)}, turns=turns).correct is success
