"""Workers and their queue: time limits, retries and replacement. All of it runs on the supervisor's loop."""

from __future__ import annotations

import asyncio
import itertools
import math
import pickle
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from vlrl.errors import UserError
from vlrl.workers.child import Launch
from vlrl.workers.process import WorkerProcess
from vlrl.workers.protocol import Function, ItemResults, Ready, Setup, Task, timed_out

START_SECONDS = 600.0
CANCEL_SECONDS = 1.0  # A worker cancels a late `async def` call itself, and is killed only if that fails.
FIRST_BACKOFF_SECONDS = 0.25
MAX_DOUBLINGS = 6
GROW_AFTER_SECONDS = 1.0
SHRINK_AFTER_SECONDS = 60.0


class Limits(NamedTuple):
    """How many workers a pool has, and what it allows each call."""

    workers: int
    """At 0, the functions run in the driver."""
    concurrency: int
    """How many `async def` calls each worker may have in flight."""
    timeout_seconds: float
    retries: int

    @classmethod
    def of(cls, section: Any) -> Limits:
        """Read them from a section of the config that has these keys."""
        return cls(section.workers, section.concurrency, section.timeout_seconds, section.retries)


class PoolSpec(NamedTuple):
    """The functions that a pool of workers runs, and its limits."""

    key: str
    """The functions' key in the config, which messages name."""
    limits: Limits
    functions: Sequence[Function]
    members: Sequence[PoolSpec] = ()
    """The domains' own specs, if they have been merged into this one."""
    max_workers: int = 0
    """While calls wait, the pool may grow from `limits.workers` to this size."""


@dataclass(eq=False)
class Call:
    """One function, on one item or on a list of them, such as a group's samples."""

    function: int
    argument: Any
    on_done: Callable[[ItemResults], None]
    id: int = field(default_factory=itertools.count().__next__)
    failures: int = 0
    deadline: float = math.inf

    def task(self) -> Task:
        return Task(self.id, self.function, pickle.dumps(self.argument, pickle.HIGHEST_PROTOCOL))


@dataclass(eq=False)
class _Worker:
    """A worker process, and the calls that it has been given."""

    process: WorkerProcess = field(init=False)
    start_deadline: float = field(default_factory=lambda: time.monotonic() + START_SECONDS)
    last_busy: float = field(default_factory=time.monotonic)
    ready: bool = False
    runs_suspect: bool = False
    """Whether it is running, with no other, a call that may have killed a worker."""
    in_turn: deque[Call] = field(default_factory=deque)
    """Its plain calls. Only the first is running."""
    awaited: dict[int, Call] = field(default_factory=dict)
    """Its `async def` calls by id. All are running."""

    @property
    def running(self) -> list[Call]:
        return [*itertools.islice(self.in_turn, 1), *self.awaited.values()]


class Pool:
    """Gives calls to worker processes, enforces their time limits, and replaces workers that die."""

    def __init__(self, spec: PoolSpec, launch: Launch) -> None:
        self.ready: Future[None] = Future()
        self._spec = spec
        self._limits = spec.limits
        self._launch = launch
        self._workers: list[_Worker] = []
        self._is_async: list[bool] = []
        self._start_failure = ""
        self._backlog_since = time.monotonic()
        self._batches: deque[list[Call]] = deque()  # A group's calls travel in one message.
        self._async_calls: deque[Call] = deque()
        # These were running together when their worker was lost. Each is run again alone, to find the one at fault.
        self._suspects: deque[Call] = deque()

    def start(self) -> None:
        for _ in range(self._limits.workers):
            self._start_worker()

    def submit(self, calls: list[Call]) -> None:
        self._batches.append(calls)
        self._dispatch()

    def check(self) -> None:
        """Replace the workers that are late or dead."""
        for worker in list(self._workers):
            worker.process.check()
        now = time.monotonic()
        for worker in list(self._workers):
            if not worker.ready and now > worker.start_deadline:
                self._lose(worker, f"they did not load in {START_SECONDS:g} s")
            elif any(now > call.deadline for call in worker.running):
                self._lose(worker, f"{timed_out(self._limits.timeout_seconds)}; its worker was replaced")
        self._grow(now)
        self._shrink(now)

    def _grow(self, now: float) -> None:
        """Double the workers, within the limit, once calls have waited for a while although all workers are ready."""
        has_backlog = (self._batches or self._async_calls) and all(worker.ready for worker in self._workers)
        if not has_backlog:
            self._backlog_since = now
        elif now - self._backlog_since > GROW_AFTER_SECONDS and not self._start_failure:
            room = self._spec.max_workers - len(self._workers)
            for _ in range(min(len(self._workers), room)):
                self._start_worker()

    def _shrink(self, now: float) -> None:
        for worker in self._workers[::-1]:
            if worker.running or not worker.ready:
                worker.last_busy = now
            elif now - worker.last_busy > SHRINK_AFTER_SECONDS and len(self._workers) > self._limits.workers:
                self._workers.remove(worker)
                worker.process.kill()

    def close(self) -> None:
        while self._workers:
            self._workers.pop().process.kill()

    def _start_worker(self) -> None:
        worker = _Worker()
        try:
            on_message = partial(self._receive, worker)
            worker.process = WorkerProcess("vlrl.workers.main", self._launch, on_message, partial(self._lose, worker))
        except OSError as error:
            self._fail_to_start(f"cannot start a worker: {error}")
            return
        self._workers.append(worker)
        python_path = self._launch.environment.get("PYTHONPATH")
        worker.process.send(Setup(self._spec.functions, self._limits.timeout_seconds, python_path))

    def _fail_to_start(self, reason: str) -> None:
        self._start_failure = reason
        if self.ready.done():
            return
        keys_at_fault = []
        for member in self._spec.members:
            if any(f"{function.label}:" in reason for function in member.functions):
                keys_at_fault.append(member.key)
        key = " or ".join(keys_at_fault) or self._spec.key
        self.ready.set_exception(UserError(f"{key}: {reason}"))

    def _receive(self, worker: _Worker, message: Any) -> None:
        if isinstance(message, str):
            self._lose(worker, message)
        elif isinstance(message, Ready):
            worker.ready = True
            self._is_async = message.is_async
            if not self.ready.done() and all(other.ready for other in self._workers):
                self.ready.set_result(None)
        else:
            call_id, results = message
            call = worker.awaited.pop(call_id, None)
            if call is None:
                call = worker.in_turn.popleft()
                self._start_clock(worker)
            worker.runs_suspect = False
            self._finish(call, results)
        self._dispatch()

    def _lose(self, worker: _Worker, reason: str | None = None) -> None:
        self._workers.remove(worker)
        ending = worker.process.kill()
        if not worker.ready:
            self._fail_to_start(reason or f"a worker crashed while loading them ({ending})")
        else:
            running = worker.running
            if len(running) == 1:
                self._fail(running[0], reason or f"its worker crashed ({ending}) and was replaced")
            else:
                self._suspects += running
            not_started = list(worker.in_turn)[1:]
            if not_started:
                self._batches.appendleft(not_started)
            self._start_worker()
        self._dispatch()

    def _fail(self, call: Call, error: str) -> None:
        item_count = len(call.argument) if isinstance(call.argument, list) else 1
        self._finish(call, [error] * item_count)

    def _finish(self, call: Call, results: ItemResults) -> None:
        if call.failures < self._limits.retries and any(isinstance(result, str) for result in results):
            delay = FIRST_BACKOFF_SECONDS * 2 ** min(call.failures, MAX_DOUBLINGS)
            call.failures += 1
            asyncio.get_running_loop().call_later(delay, self.submit, [call])
        else:
            call.on_done(results)

    def _dispatch(self) -> None:
        if not self._workers:
            self._fail_all_waiting()
            return
        self._dispatch_suspects()
        if self._suspects:
            return  # No other call starts until each suspect has a worker to itself.
        free = [worker for worker in self._workers if worker.ready and not worker.runs_suspect]
        self._dispatch_batches(free)
        self._dispatch_async_calls(free)

    def _fail_all_waiting(self) -> None:
        for call in itertools.chain(self._suspects, self._async_calls, *self._batches):
            self._fail(call, self._start_failure)
        self._suspects = deque()
        self._async_calls = deque()
        self._batches = deque()

    def _dispatch_suspects(self) -> None:
        for worker in self._workers:
            if self._suspects and worker.ready and not worker.running:
                worker.runs_suspect = True
                self._send(worker, [self._suspects.popleft()])

    def _dispatch_batches(self, free: list[_Worker]) -> None:
        """Give each idle worker the plain calls of one batch. Its `async def` calls join their own queue."""
        for worker in free:
            while self._batches and not worker.in_turn:
                batch = self._batches.popleft()
                self._async_calls += [call for call in batch if self._is_async[call.function]]
                plain_calls = [call for call in batch if not self._is_async[call.function]]
                if plain_calls:
                    self._send(worker, plain_calls)

    def _dispatch_async_calls(self, free: list[_Worker]) -> None:
        while self._async_calls and free:
            worker = min(free, key=lambda worker: len(worker.awaited))
            if len(worker.awaited) >= self._limits.concurrency:
                break
            self._send(worker, [self._async_calls.popleft()])

    def _send(self, worker: _Worker, calls: list[Call]) -> None:
        worker.last_busy = time.monotonic()
        worker.process.send([call.task() for call in calls])
        if self._is_async[calls[0].function]:
            (call,) = calls
            call.deadline = time.monotonic() + self._limits.timeout_seconds + CANCEL_SECONDS
            worker.awaited[call.id] = call
        else:
            worker.in_turn += calls
            self._start_clock(worker)

    def _start_clock(self, worker: _Worker) -> None:
        if worker.in_turn:
            worker.in_turn[0].deadline = time.monotonic() + self._limits.timeout_seconds
