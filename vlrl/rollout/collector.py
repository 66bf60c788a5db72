"""Prompts in, scored groups out: each group streams from its engine to its rewards as soon as it is finished."""

import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from vlrl.config import Config
from vlrl.config.sections.rollout import EvalConfig, RolloutConfig
from vlrl.processing.prompts import PromptFormat
from vlrl.rollout.dispatcher import Dispatcher, Engines, Stopped
from vlrl.rollout.environments.base import Environment
from vlrl.rollout.episodes import Episodes, derived_seed
from vlrl.system.futures import BackgroundLoop, then
from vlrl.system.threads import release_compute_threads
from vlrl.types import Group, Prompt, Request, Sampling, ScoredGroup

T = TypeVar("T")
_POLL_SECONDS = 0.2
# An evaluation keeps this many sequences generating or queued, which is enough to fill every slot as it frees.
_EVAL_SEQUENCES_PER_REPLICA = 1024
# These are the limits on rows that wait their turn, behind a long answer or a slow reward.
_EVAL_HELD_BYTES = 4 << 30
_EVAL_HELD_ROWS_PER_REPLICA = 2048


@dataclass(frozen=True)
class PendingGroup:
    """One prompt on its way through an engine and the rewards."""

    generated: Future[Group]
    scored: Future[ScoredGroup]
    held_bytes: int


def sampling_for_training(config: Config) -> Sampling:
    return _sampling(config.rollout, config.rollout.max_completion_tokens, config.rollout.temperature)


def sampling_for_eval(config: Config) -> Sampling:
    return _sampling(config.eval, config.eval_completion_tokens, config.eval_temperature)


def _sampling(section: EvalConfig | RolloutConfig, max_completion_tokens: int, temperature: float) -> Sampling:
    return Sampling(
        completions_per_prompt=section.completions_per_prompt,
        max_completion_tokens=max_completion_tokens,
        temperature=temperature,
        top_p=section.top_p,
        top_k=section.top_k,
    )


class Collector:
    """Generates and scores groups, for training steps and for evaluations.

    A group meets three threads: the dispatcher's, which talks to the engines; this event loop's, which runs its
    episodes; and the supervisor's, which talks to the reward workers.
    """

    def __init__(
        self,
        config: Config,
        engines: Engines,
        prompt_format: PromptFormat,
        environments: Mapping[str, Environment],
        score: Callable[[Group, float], Future[ScoredGroup]],
    ) -> None:
        self.stop = threading.Event()
        self._config = config
        self._score = score
        self._loop = BackgroundLoop("vlrl-rollout")
        self._dispatcher = Dispatcher(engines, self.stop)
        self._episodes = Episodes(config.domains, environments, prompt_format, self._dispatcher, self._loop)
        self._synced_version: int | None = None  # It is None while the engines sleep.

    def start(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        progress: float,
        draw: tuple[int, int] = (0, 0),
        slots: Iterable[int] | None = None,
    ) -> list[PendingGroup]:
        """Queue prompts, from any thread. Their randomness follows from `draw` (a step and an attempt) and the slot."""
        if slots is None:
            slots = range(len(prompts))
        work = []
        for prompt, slot in zip(prompts, slots, strict=False):  # An evaluation's slots go on into its next batch.
            limit = self._config.domains[prompt.domain].max_completion_tokens or sampling.max_completion_tokens
            request = Request(slot=slot, prompt=prompt, seed=derived_seed(self._config.seed, *draw, slot))
            work.append((request, replace(sampling, max_completion_tokens=limit)))
        pending = []
        for prompt, generated in zip(prompts, self._episodes.start(work), strict=True):
            scored: Future[ScoredGroup] = then(generated, lambda group: self._score(group, progress))
            held_bytes = prompt.token_ids.nbytes + sum(item.frames.nbytes for item in prompt.media)
            pending.append(PendingGroup(generated, scored, held_bytes))
        return pending

    def evaluate(
        self, batches: Iterable[list[Prompt]], progress: float, indices: Iterable[int]
    ) -> Iterator[ScoredGroup]:
        """Yield the groups in order. `indices` gives each prompt's place among all the held-out rows.

        The draws depend on that place and not on the step, so `vlrl eval` repeats them, also when it resumes.
        """
        sampling = sampling_for_eval(self._config)
        max_sequences = _EVAL_SEQUENCES_PER_REPLICA * self._config.engine_role.replicas
        max_generating = max_sequences / sampling.completions_per_prompt
        max_held_rows = _EVAL_HELD_ROWS_PER_REPLICA * self._config.engine_role.replicas
        rows: deque[PendingGroup] = deque()
        slots = iter(indices)
        for prompts in batches:
            rows += self.start(prompts, sampling, progress, slots=slots)
            # Take in the next batch only once there is room for it.
            while True:
                while rows and rows[0].scored.done():
                    yield self.result(rows.popleft().scored)
                generating = [row.generated for row in rows if not row.generated.done()]
                held_bytes = sum(row.held_bytes for row in rows)
                if len(rows) > max_held_rows or held_bytes > _EVAL_HELD_BYTES:
                    self.result(rows[0].scored)  # Only the oldest row can leave, so wait for that one.
                elif len(generating) >= max_generating:
                    self._wait_for_any(generating)
                else:
                    break
        while rows:
            yield self.result(rows.popleft().scored)

    def run(self, work: Awaitable[T]) -> Future[T]:
        """Start a coroutine on the event loop of the episodes."""
        return self._loop.start(work)

    def result(self, future: Future[T]) -> T:
        """Wait for a future, unless the run is asked to stop."""
        self._wait_for_any([future])
        return future.result()

    def sync(self, version: int) -> None:
        """Give the engines these weights, unless they have them. Under lag, running requests go on with them."""
        if self.stop.is_set():
            raise Stopped
        if version != self._synced_version:
            self._dispatcher.sync(version)
            self._synced_version = version

    def release(self) -> None:
        """Hand the devices that the engines share to the trainer."""
        if self._config.engine_role.on_trainer_devices:
            self._synced_version = None
            self._dispatcher.release()

    def close(self) -> None:
        self.stop.set()
        self._loop.close()
        self._dispatcher.close()

    def _wait_for_any(self, futures: Sequence[Future[Any]]) -> None:
        """Wait until one of the futures has ended, and raise its failure if it has one."""
        release_compute_threads()
        while not self.stop.is_set():
            done, _ = wait(futures, _POLL_SECONDS, FIRST_COMPLETED)
            if done and not self.stop.is_set():
                for future in done:
                    future.result()
                return
        raise Stopped
