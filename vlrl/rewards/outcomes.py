"""Summing a domain's rewards into one Outcome."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from vlrl.grading.extract import final_answer
from vlrl.rewards.registry import built_ins, pays_for_tool_use
from vlrl.rewards.results import MAX_ANSWER_CHARS, Result
from vlrl.types import Box, Outcome, Sample

if TYPE_CHECKING:
    from vlrl.config.sections.domains import DomainConfig, RewardConfig


def combine(domain: DomainConfig, sample: Sample, results: Sequence[Result | str]) -> Outcome:
    """`results` holds each reward's result or error, in the config's order."""
    applying: list[tuple[RewardConfig, Result]] = []
    for reward, result in zip(domain.rewards, results, strict=True):
        if isinstance(result, str):
            return _failed(domain, sample, f"{reward.label}: {result}")
        if result.applies:
            applying.append((reward, result))
    judging = [(reward, result) for reward, result in applying if not pays_for_tool_use(reward)]
    if not (applied := [result for _, result in sorted(judging, key=lambda pair: _is_format(pair[0]))]):
        return Outcome(
            response=sample.response, reward=0.0, masked=bool(domain.rewards), has_rewards=bool(domain.rewards)
        )
    total, correct = 0.0, _is_correct(applied)
    parts: dict[str, float] = {}
    for reward, result in applying:
        value, label = result.value * (correct or not pays_for_tool_use(reward)), reward.label
        total += reward.weight * value
        parts |= {label: value} | {f"{label}/{name}": part for name, part in result.parts.items()}
    if not math.isfinite(total):
        return _failed(domain, sample, f"the weighted sum of the rewards is {total}")
    with_boxes = next((result for result in applied if result.true_boxes is not None), applied[0])
    return Outcome(
        response=sample.response,
        reward=total,
        parts=parts,
        correct=correct,
        answer=applied[0].answer,
        true_boxes=with_boxes.true_boxes,
        predicted_boxes=with_boxes.predicted_boxes,
    )


def _is_format(reward: RewardConfig) -> bool:
    return "format" in (reward.type, *reward.label.lower().split("_"))


def _is_correct(results: Sequence[Result]) -> bool:
    """The first reward that reports correctness decides. If none does, the first reward must have full marks."""
    if said := [result.correct for result in results if result.correct is not None]:
        return said[0]
    return results[0].parts.get("accuracy", results[0].value) >= 1 - 1e-6


def _failed(domain: DomainConfig, sample: Sample, error: str) -> Outcome:
    true, answer = _true_boxes(domain, sample), final_answer(sample.response)
    return Outcome(
        response=sample.response,
        reward=0.0,
        error=error,
        masked=domain.on_error == "mask",
        answer=answer and answer[-MAX_ANSWER_CHARS:],
        true_boxes=true,
        predicted_boxes=None if true is None else (),
    )


def _true_boxes(domain: DomainConfig, sample: Sample) -> tuple[Box, ...] | None:
    """The true boxes of a sample whose reward failed. They count as missed, or errors would raise the AP."""
    with suppress(ValueError, TypeError):
        for _, reward in built_ins(domain):
            if (boxes := reward.true_boxes(sample)) is not None:
                return boxes
    return None
