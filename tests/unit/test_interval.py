"""The `interval` reward."""

import pytest

from vlrl import Sample
from vlrl.rewards.interval import Interval


def scored(response, truth=(10, 20)):
    return Interval()(Sample(response=response, ground_truth=truth))


@pytest.mark.parametrize(
    "response",
    [
        "<think>From 1 to 3, then 7.</think><answer>15 to 20</answer>",
        "<answer>[15.0, 20]</answer>",
        '<answer>{"time": [15, 20]}</answer>',
        '```json\n[{"start_time": "00:15", "end_time": "00:20", "label": "car 2"}]\n```',
        "The event happens in 15.0 - 20.0 seconds.",
        "15s-20s",
        "from 0:15 to 00:00:20",
        "15000 to 20000 ms",
        r"Of the 3 scenes, it is \boxed{15, 20}",
    ],
)
def test_a_span_is_read_however_it_is_written(response):
    score = scored(response)
    assert (score.value, score.correct) == (0.5, True)


@pytest.mark.parametrize(
    "response",
    [
        "15",
        "20 to 10",
        "10 to 20, or 30 to 40",
        "[[10, 20], [0, 5]]",
        "<think>10 to 20",
        "[-10, 20]",
        "[10, 1e999]",
        "0 to 9",
    ],
)
def test_anything_but_one_overlapping_span_earns_nothing(response):
    score = scored(response)
    assert (score.value, score.correct) == (0, False)


@pytest.mark.parametrize(
    ("response", "truth"),
    [
        ("1m30s - 2m", [90, 120]),
        ("from 1 minute and 5.5 seconds to 1 minute 45 seconds", [65.5, 105]),
        ("59 min 50 s to 1h2m3s", [3590, 3723]),
        ("between 1 minute and 90 seconds", [60, 90]),
    ],
)
def test_a_time_may_have_several_units(response, truth):
    assert scored(response, truth).value == 1


def test_a_threshold_makes_the_reward_all_or_nothing():
    sample = Sample(response="0 to 15", ground_truth=[10, 20])
    assert [Interval(iou_threshold=threshold)(sample).value for threshold in (0.25, 0.3)] == [1, 0]


def test_a_small_overlap_is_rewarded_but_is_not_correct():
    score = scored("0 to 15")
    assert (score.value, score.correct) == (0.25, False)


@pytest.mark.parametrize(
    "truth", ["[10, 20]", "10-20", {"start": 10, "end": 20}, '<answer>{"time": [10, 20]}</answer>']
)
def test_a_truth_is_read_in_the_same_forms(truth):
    assert scored("10 to 20", truth).value == 1


@pytest.mark.parametrize("truth", [None, 12, [20, 10], [5, 5], "soon", [[0, 1], [2, 3]]])
def test_a_truth_that_is_not_one_span_is_refused(truth):
    with pytest.raises(ValueError, match="one span of seconds"):
        Interval().check_truth(Sample(response="", ground_truth=truth))
