"""The worked example, run through real workers."""

from pathlib import Path

import pytest

from vlrl import Sample
from vlrl.config.sections.domains import DomainConfig
from vlrl.rewards import Router

EXAMPLES = Path(__file__).parents[2] / "examples"


def score(domain, truth, responses):
    messages = ({"role": "user", "content": "Which animal?"},)
    with Router({"d": domain}) as router:
        router.wait_ready()
        samples = [Sample(response=response, ground_truth=truth, messages=messages) for response in responses]
        return router.submit("d", samples).result()


def test_ocr():
    domain = DomainConfig(rewards=[{"type": f"{EXAMPLES}/ocr_reward.py:ocr", "ignore_case": True}], workers=1)
    outcomes = score(domain, "sitting", ["<think>hm</think><answer> Sitting\n</answer>", "kitten", "", "s" * 10**6])
    assert [outcome.reward for outcome in outcomes] == pytest.approx([1, 1 - 3 / 7, 0, 0])
    assert [outcome.parts["ocr/exact"] for outcome in outcomes] == [1, 0, 0, 0]
