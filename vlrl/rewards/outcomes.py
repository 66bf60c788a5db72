"""Summing a domain's rewards into one Outcome."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from vlrl.grading.extract import final_answer
from vlrl.rewards.registry import BUILT_INS, built_ins, may_judge_answer
from vlrl.rewards.results import MAX_ANSWER_CHARS, MAX_REWARD, Result
from vlrl.types import Box, Outcome, Sample, last_success

if TYPE_CHECKING:
    from vlrl.config.sections.domains import DomainConfig, RewardConfig

_FULL_MARKS = 1 - 1e-6


class _Scored(NamedTuple):
    """One of a domain's rewards, and what it made of a sample."""

    reward: RewardConfig
    result: Result


def combine(domain: DomainConfig, sample: Sample, results: Sequence[Result | str]) -> Outcome:
    """`results` holds each reward's result or error, in the config's order."""
    if sample._error:
        return replace(_failed(domain, sample, sample._error), masked=True)  # whatever `on_error` says
    applying = []
    for reward, result in zip(domain.rewards, results, strict=True):
        if isinstance(result, str):
            return _failed(domain, sample, f"{reward.label}: {result}")
        if result.applies:
            applying.append(_Scored(reward, result))
    if not domain.rewards:
        return Outcome(response=sample.response, reward=0.0, has_rewards=False, answer=_answer_of(sample))
    if all(reward.only_if_correct for reward, _ in applying):  # also if none applies
        return Outcome(response=sample.response, reward=0.0, masked=True)

    graders = _graders(applying)
    correct = None
    success = last_success(sample.turns)
    if success is not None and all(result.correct is None for result in graders):
        correct = success  # The domain has an environment, but does not list its reward.
    elif graders:
        correct = all(map(_finds_correct, graders))
    elif any(reward.type in BUILT_INS and may_judge_answer(reward) for reward, _ in applying):
        correct = False  # an environment that never reported success
    total = 0.0
    parts: dict[str, float] = {}
    for reward, result in applying:
        value = 0.0 if reward.only_if_correct and not correct else result.value
        total += reward.weight * value
        parts[reward.label] = value
        parts |= {f"{reward.label}/{name}": part for name, part in result.parts.items()}
    if not abs(total) <= MAX_REWARD:
        return _failed(domain, sample, f"the weighted sum of the rewards is {total:g}, beyond ±{MAX_REWARD:g}")

    graders_first = [*graders, *(result for _, result in applying)]
    with_boxes = next((result for result in graders_first if result.true_boxes is not None), graders_first[0])
    return Outcome(
        response=sample.response,
        reward=total,
        parts=parts,
        correct=correct,
        answer=graders_first[0].answer,
        true_boxes=with_boxes.true_boxes,
        predicted_boxes=with_boxes.predicted_boxes,
    )


def unanswered(domain: DomainConfig, row: Sample) -> Outcome:
    """The outcome of a row that has no response."""
    return Outcome(response=None, reward=0.0, masked=True, correct=False, true_boxes=_true_boxes(domain, row))


def _graders(applying: Sequence[_Scored]) -> list[Result]:
    """The results that decide whether the answer is correct. Neither their order nor their names play a part."""
    verdicts = [scored for scored in applying if scored.result.correct is not None]
    if verdicts:
        # A grader of weight 0 is only logged, so it decides only where no other does.
        weighted = [result for reward, result in verdicts if reward.weight]
        return weighted or [result for _, result in verdicts]
    if any(scored.reward.type == "environment" and scored.reward.weight for scored in applying):
        return []  # The environment reported no success, and full marks for something else do not make one.
    users_own = [scored for scored in applying if scored.reward.type not in BUILT_INS]
    return [result for reward, result in users_own if reward.weight > 0 and may_judge_answer(reward)]


def _finds_correct(result: Result) -> bool:
    """A user's reward that returns a bare number finds an answer correct by giving it full marks."""
    if result.correct is None:
        return result.value >= _FULL_MARKS
    return result.correct


def _failed(domain: DomainConfig, sample: Sample, error: str) -> Outcome:
    true_boxes = _true_boxes(domain, sample)
    return Outcome(
        response=sample.response,
        reward=0.0,
        error=error,
        masked=domain.on_error == "mask",
        correct=False,
        answer=_answer_of(sample),
        true_boxes=true_boxes,
        predicted_boxes=None if true_boxes is None else (),
    )


def _answer_of(sample: Sample) -> str | None:
    answer = final_answer(sample.response)
    return answer and answer[-MAX_ANSWER_CHARS:]


def _true_boxes(domain: DomainConfig, sample: Sample) -> tuple[Box, ...] | None:
    """The true boxes of a sample that has no score. They count as missed, or failures would raise the AP."""
    with suppress(ValueError, TypeError):
        for _, reward in built_ins(domain):
            if (boxes := reward.true_boxes(sample)) is not None:
                return boxes
    return None
