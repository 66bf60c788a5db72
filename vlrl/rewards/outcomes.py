"""Summing a domain's rewards into one Outcome."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from vlrl.grading.extract import final_answer
from vlrl.rewards.checked_score import MAX_ANSWER_CHARS, MAX_REWARD, CheckedScore
from vlrl.rewards.registry import BUILT_INS, built_ins, may_judge_answer
from vlrl.types import Box, Outcome, Sample, last_success

if TYPE_CHECKING:
    from vlrl.config.sections.domains import DomainConfig, RewardConfig

_FULL_MARKS = 1 - 1e-6


class _Scored(NamedTuple):
    """One of a domain's rewards, and what it made of a sample."""

    reward: RewardConfig
    score: CheckedScore


def combine(domain: DomainConfig, sample: Sample, scores: Sequence[CheckedScore | str]) -> Outcome:
    """`scores` holds each reward's score or error, in the config's order. A sample that has failed needs none."""
    if sample._error:
        return replace(_failed(domain, sample, sample._error), masked=True)  # `on_error` is only about rewards.
    if not domain.rewards:
        return Outcome(response=sample.response, reward=0.0, has_rewards=False, answer=_answer_of(sample))
    applying = []
    for reward, score in zip(domain.rewards, scores, strict=True):
        if isinstance(score, str):
            return _failed(domain, sample, f"{reward.label}: {score}")
        if score.applies:
            applying.append(_Scored(reward, score))
    if all(reward.only_if_correct for reward, _ in applying):  # This is also true if no reward applies.
        return Outcome(response=sample.response, reward=0.0, masked=True)

    graders = _graders(applying)
    correct = _is_correct(sample, applying, graders)
    total = 0.0
    parts: dict[str, float] = {}
    for reward, score in applying:
        value = 0.0 if reward.only_if_correct and not correct else score.value
        total += reward.weight * value
        parts[reward.label] = value
        parts |= {f"{reward.label}/{name}": part for name, part in score.parts.items()}
    if not abs(total) <= MAX_REWARD:  # NaN fails this comparison too.
        return _failed(domain, sample, f"the weighted sum of the rewards is {total:g}, beyond ±{MAX_REWARD:g}")

    graders_first = [*graders, *(score for _, score in applying)]
    with_boxes = next((score for score in graders_first if score.true_boxes is not None), graders_first[0])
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


def _graders(applying: Sequence[_Scored]) -> list[CheckedScore]:
    """The scores that decide whether the answer is correct. Neither their order nor their names play a part."""
    verdicts = [scored for scored in applying if scored.score.correct is not None]
    if verdicts:
        # A grader of weight 0 is only logged, so it decides only where no other does.
        weighted = [score for reward, score in verdicts if reward.weight]
        return weighted or [score for _, score in verdicts]
    if any(scored.reward.type == "environment" and scored.reward.weight for scored in applying):
        return []  # The environment reported no success, and full marks for something else do not make one.
    users_own = [scored for scored in applying if scored.reward.type not in BUILT_INS]
    return [score for reward, score in users_own if reward.weight > 0 and may_judge_answer(reward)]


def _is_correct(sample: Sample, applying: Sequence[_Scored], graders: Sequence[CheckedScore]) -> bool | None:
    """It is None if nothing in the domain judges the answer."""
    success = last_success(sample.turns)
    if success is not None and all(score.correct is None for score in graders):
        return success  # The domain has an environment, but does not list its reward.
    if graders:
        return all(_finds_correct(score) for score in graders)
    if any(reward.type in BUILT_INS and may_judge_answer(reward) for reward, _ in applying):
        return False  # The environment never reported success.
    return None


def _finds_correct(score: CheckedScore) -> bool:
    """A user's reward that returns a bare number finds an answer correct by giving it full marks."""
    if score.correct is None:
        return score.value >= _FULL_MARKS
    return score.correct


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
            boxes = reward.true_boxes(sample)
            if boxes is not None:
                return boxes
    return None
