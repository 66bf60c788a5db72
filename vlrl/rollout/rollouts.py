"""The source of groups for `vlrl train`: the policy's own samples, up to `max_lag_steps` ahead of the trainer."""

import time
from concurrent.futures import Future
from dataclasses import replace

from vlrl.config import Config
from vlrl.objective.advantages import overlong_penalty
from vlrl.rollout.collector import Collector, sampling_for_training
from vlrl.rollout.source import Draw, StepGroups
from vlrl.system.futures import awaited
from vlrl.types import ScoredGroup


class Rollouts:
    """Each step is one coroutine on the collector's event loop, so steps draw their prompts in order."""

    def __init__(self, config: Config, collector: Collector, draw: Draw, total_steps: int) -> None:
        self._config = config
        self._collector = collector
        self._draw = draw
        self._total_steps = total_steps
        self._started: dict[int, Future[StepGroups]] = {}

    def publish(self, version: int) -> None:
        self._collector.sync(version)

    def take(self, step: int) -> StepGroups:
        # The engines hold version `step - 1`, so every step up to this one is within the lag.
        last_step = min(self._total_steps, step + self._config.rollout.max_lag_steps)
        for later in range(step, last_step + 1):
            if later not in self._started:
                self._started[later] = self._collector.run(self._collect(later))
        return self._collector.result(self._started.pop(step))

    async def _collect(self, step: int) -> StepGroups:
        """Dynamic sampling draws again until enough groups have rewards that differ, or its attempts run out."""
        wanted = self._config.rollout.prompts_per_step
        seconds = {"data": 0.0, "generate": 0.0, "score": 0.0}
        drawn: list[ScoredGroup] = []
        for attempt in range(self._config.grpo.dynamic_sampling_attempts):
            drawn += await self._attempt(step, attempt, seconds)
            varied = [group for group in drawn if group.rewards_differ]
            if len(varied) >= wanted:
                return StepGroups(varied[:wanted], drawn, seconds)
        return StepGroups(drawn[:wanted], drawn, seconds)

    async def _attempt(self, step: int, attempt: int, seconds: dict[str, float]) -> list[ScoredGroup]:
        """Draw, generate and score one batch of prompts, and add each stage's time to `seconds`."""
        began = time.perf_counter()
        prompts = self._draw(step, attempt)
        drawn_at = time.perf_counter()

        progress = (step - 1) / self._total_steps
        pending = self._collector.start(prompts, sampling_for_training(self._config), progress, draw=(step, attempt))
        for row in pending:
            await awaited(row.generated)
        generated_at = time.perf_counter()
        groups = [await awaited(row.scored) for row in pending]

        seconds["data"] += drawn_at - began
        seconds["generate"] += generated_at - drawn_at
        seconds["score"] += time.perf_counter() - generated_at
        return [self._with_length_penalty(group) for group in groups]

    def _with_length_penalty(self, group: ScoredGroup) -> ScoredGroup:
        buffer = self._config.grpo.overlong_buffer
        if not buffer:
            return group
        limit = self._config.completion_tokens(group.prompt.domain)
        outcomes = []
        for completion, outcome in zip(group.completions, group.outcomes, strict=True):
            penalty = overlong_penalty(len(completion.token_ids), limit, buffer)
            parts = {**outcome.parts, "overlong": penalty}
            outcomes.append(replace(outcome, reward=outcome.reward + penalty, parts=parts))
        return replace(group, outcomes=tuple(outcomes))
