"""Prompts in, scored groups out: generation streams into scoring, up to `max_lag_steps` ahead of the trainer."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from vlrl.config.schema import Config, EvalConfig, RolloutConfig
from vlrl.objective.advantages import overlong_penalty
from vlrl.processing.prompts import PromptFormat
from vlrl.rollout.dispatcher import Dispatcher, Engines, Stopped
from vlrl.rollout.episodes import Episodes, derived_seed
from vlrl.rollout.tools.toolbox import Toolbox
from vlrl.system.futures import then
from vlrl.system.threads import release_compute_threads
from vlrl.types import Group, Prompt, Request, Sampling, ScoredGroup

T = TypeVar("T")
Draw = Callable[[int, int], list[Prompt]]  # the prompts of a step and attempt
_POLL_SECONDS = 0.2
_EVAL_SEQUENCES_PER_REPLICA = 1024  # generating or queued: enough to fill every slot as it frees
_EVAL_HELD_BYTES = 4 << 30  # of rows that wait their turn behind a long answer


@dataclass(frozen=True)
class Rollout:
    """One step's scored groups, and the time that each stage took."""

    groups: list[ScoredGroup]  # to train on
    drawn: list[ScoredGroup]  # all that were scored: more than `groups` under dynamic sampling
    seconds: dict[str, float]


@dataclass(frozen=True)
class _Pending:
    """One prompt on its way through an engine and the rewards."""

    generated: Future[Group]
    scored: Future[ScoredGroup]
    held_bytes: int


class _Attempt(NamedTuple):
    """One draw of a step's prompts. Dynamic sampling makes several."""

    pending: list[_Pending]
    times: list[float]  # when it began, and when each stage so far ended


def sampling_for_eval(config: Config) -> Sampling:
    return _sampling(config.eval, config.eval_completion_tokens)


def _sampling(section: EvalConfig | RolloutConfig, max_completion_tokens: int) -> Sampling:
    return Sampling(
        completions_per_prompt=section.completions_per_prompt,
        max_completion_tokens=max_completion_tokens,
        temperature=section.temperature,
        top_p=section.top_p,
        top_k=section.top_k,
    )


class Collector:
    """The loop's source of scored groups, for training steps and evaluations."""

    def __init__(
        self,
        config: Config,
        engines: Engines,
        prompt_format: PromptFormat,
        toolbox: Toolbox,
        score: Callable[[Group, float], Future[ScoredGroup]],
    ) -> None:
        self._config, self._score = config, score
        self.stop = threading.Event()
        self._dispatcher = Dispatcher(engines, self.stop)
        self._episodes = Episodes(config, prompt_format, self._dispatcher, toolbox)
        # Steps are drawn and queued in order by one thread. Each then has a thread that waits for its groups.
        self._draw_thread = ThreadPoolExecutor(1, "vlrl-draw")
        self._step_threads = ThreadPoolExecutor(config.rollout.max_lag_steps + 1, "vlrl-rollout")
        self._ahead: dict[int, Future[Rollout]] = {}

    def take(self, step: int, total_steps: int, draw: Draw) -> Rollout:
        """The engines hold version `step - 1`, so every step that starts now is within the lag."""
        for later in range(step, min(total_steps, step + self._config.rollout.max_lag_steps) + 1):
            if later not in self._ahead:
                start = partial(self._start_attempt, draw, later, (later - 1) / total_steps)
                self._ahead[later] = self._step_threads.submit(self._collect, self._draw_thread.submit(start, 0), start)
        return self._result(self._ahead.pop(step))

    def evaluate(self, batches: Iterable[list[Prompt]], progress: float) -> Iterator[ScoredGroup]:
        """In row order. The draws depend on the row and not on the step, so `vlrl eval` repeats them."""
        sampling, first_slot = sampling_for_eval(self._config), 0
        max_generating = _EVAL_SEQUENCES_PER_REPLICA * self._config.engine_replicas / sampling.completions_per_prompt
        rows: deque[_Pending] = deque()
        for prompts in batches:
            rows += self._start(prompts, first_slot, (0, 0), sampling, progress)
            first_slot += len(prompts)
            while True:
                while rows and rows[0].scored.done():
                    yield self._result(rows.popleft().scored)
                generating = [row.generated for row in rows if not row.generated.done()]
                if sum(row.held_bytes for row in rows) > _EVAL_HELD_BYTES:
                    self._result(rows[0].scored)
                elif len(generating) >= max_generating:
                    self._wait(generating, FIRST_COMPLETED)
                else:
                    break
        while rows:
            yield self._result(rows.popleft().scored)

    def release(self) -> None:
        """Hand the devices that the engines share to the trainer."""
        if self._config.rollout.on_trainer_devices:
            self._dispatcher.release()

    def sync(self, version: int) -> None:
        """Under lag, requests that are running go on with the new weights."""
        if self.stop.is_set():
            raise Stopped
        self._dispatcher.sync(version)

    def close(self) -> None:
        self.stop.set()
        self._step_threads.shutdown(cancel_futures=True)
        self._draw_thread.shutdown(cancel_futures=True)
        self._episodes.close()
        self._dispatcher.close()

    def _wait(self, futures: Sequence[Future[Any]], until: str = FIRST_EXCEPTION) -> None:
        """For all of them, or for one. Raises the failure of any that has ended."""
        release_compute_threads()
        while not self.stop.is_set():
            done, running = wait(futures, _POLL_SECONDS, until)
            if self.stop.is_set():
                break
            for future in done:
                future.result()
            if not running or (done and until == FIRST_COMPLETED):
                return
        raise Stopped

    def _result(self, future: Future[T]) -> T:
        self._wait([future])
        return future.result()

    def _start(
        self, prompts: Sequence[Prompt], first_slot: int, draw: tuple[int, int], sampling: Sampling, progress: float
    ) -> list[_Pending]:
        work = []
        for slot, prompt in enumerate(prompts, first_slot):
            limit = self._config.domains[prompt.domain].max_completion_tokens or sampling.max_completion_tokens
            request = Request(slot=slot, prompt=prompt, seed=derived_seed(self._config.seed, *draw, slot))
            work.append((request, replace(sampling, max_completion_tokens=limit)))
        return [
            _Pending(
                generated,
                then(generated, lambda group: self._score(group, progress)),
                prompt.token_ids.nbytes + sum(image.nbytes for image in prompt.images),
            )
            for prompt, generated in zip(prompts, self._episodes.start(work), strict=True)
        ]

    def _start_attempt(self, draw: Draw, step: int, progress: float, attempt: int) -> _Attempt:
        began, rollout = time.perf_counter(), self._config.rollout
        prompts = draw(step, attempt)
        times, sampling = [began, time.perf_counter()], _sampling(rollout, rollout.max_completion_tokens)
        return _Attempt(self._start(prompts, 0, (step, attempt), sampling, progress), times)

    def _collect(self, first: Future[_Attempt], start: Callable[[int], _Attempt]) -> Rollout:
        wanted, attempts = self._config.rollout.prompts_per_step, self._config.grpo.dynamic_sampling_attempts
        seconds = {"data": 0.0, "generate": 0.0, "score": 0.0}
        drawn: list[ScoredGroup] = []
        for attempt in range(attempts):
            pending, times = self._result(self._draw_thread.submit(start, attempt) if attempt else first)
            for futures in ([row.generated for row in pending], [row.scored for row in pending]):
                self._wait(futures)
                times.append(time.perf_counter())
            for stage, (began, ended) in zip(seconds, itertools.pairwise(times), strict=True):
                seconds[stage] += ended - began
            drawn += [self._penalised(row.scored.result()) for row in pending]
            varied = [group for group in drawn if group.rewards_differ]
            if len(varied) >= wanted:
                return Rollout(varied[:wanted], drawn, seconds)
        return Rollout(drawn[:wanted], drawn, seconds)

    def _penalised(self, group: ScoredGroup) -> ScoredGroup:
        buffer = self._config.grpo.overlong_buffer
        if not buffer:
            return group
        outcomes, limit = [], self._config.completion_tokens(group.prompt.domain)
        for completion, outcome in zip(group.completions, group.outcomes, strict=True):
            penalty = overlong_penalty(len(completion.token_ids), limit, buffer)
            outcomes.append(
                replace(outcome, reward=outcome.reward + penalty, parts={**outcome.parts, "overlong": penalty})
            )
        return replace(group, outcomes=tuple(outcomes))
