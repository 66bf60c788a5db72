"""Objects that keep a state between calls, such as an episode's environment. Each lives in one worker process.

Unlike the calls of pool.py, these are never tried again: a call that failed may have changed the state.
"""

import asyncio
import itertools
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from vlrl.errors import UserError
from vlrl.system.futures import BackgroundLoop
from vlrl.workers.child import Launch
from vlrl.workers.pool import START_SECONDS
from vlrl.workers.process import WorkerProcess
from vlrl.workers.protocol import timed_out

CLOSE = "close"  # This method ends an instance.
LOADED_ID = 0  # A worker's answer with this id says that it has loaded, or why it could not.
_LAST_CLOSES_SECONDS = 5.0


class Factory(Protocol):
    """What each worker is sent, so that it can make instances."""

    def load(self) -> Callable[[], Any]:
        """Import the user's code, and return what makes an instance."""


class InstanceCall(NamedTuple):
    """A message to a worker. The first call to an instance makes it."""

    id: int
    instance_id: int
    method: str
    arguments: tuple[Any, ...]


class InstanceAnswer(NamedTuple):
    """A message from a worker, with the id of the call that it answers."""

    id: int
    result: Any = None
    error: str | None = None


@dataclass(eq=False)
class _Worker:
    process: WorkerProcess = field(init=False)
    loaded: asyncio.Future[InstanceAnswer]
    waiting: dict[int, asyncio.Future[InstanceAnswer]]
    """The answers that it still has to give, by the id of their call."""
    instance_ids: set[int] = field(default_factory=set)
    is_retired: bool = False
    """A retired worker takes no new instances, and is killed once its own have closed."""
    ending: str | None = None
    """Why it is gone, once it is."""


class InstancePool:
    """Many instances share a worker, each with a thread of its own there. Any thread may call."""

    def __init__(self, key: str, factory: Factory, workers: int, timeout_seconds: float) -> None:
        """`key` is the factory's place in the config, for messages."""
        self._key = key
        self._factory = factory
        self._size = workers
        self._timeout_seconds = timeout_seconds
        self._launch = Launch()
        self._ids = itertools.count(1)
        self._workers: list[_Worker] = []
        self._homes: dict[int, _Worker] = {}  # This gives the worker of each instance.
        self._closing: set[Future[InstanceAnswer]] = set()
        self._loop = BackgroundLoop("vlrl-instances")
        self._ready = self._loop.start(self._start())

    def wait_ready(self) -> None:
        """Block until every worker has loaded the factory. If one cannot, raise a UserError."""
        self._ready.result()

    def new_instance(self) -> int:
        return next(self._ids)

    def call(self, instance_id: int, method: str, *arguments: Any) -> Future[InstanceAnswer]:
        """An exception, a crash or a timeout comes back as the answer's `error`."""
        future = self._loop.start(self._call(InstanceCall(next(self._ids), instance_id, method, arguments)))
        if method == CLOSE:
            self._closing.add(future)
            future.add_done_callback(self._closing.discard)
        return future

    def close(self) -> None:
        wait(list(self._closing), _LAST_CLOSES_SECONDS)
        self._loop.start(self._kill_all()).result()
        self._loop.close()

    async def _start(self) -> None:
        self._replenish()
        for worker in list(self._workers):
            error = await self._load_error(worker)
            if error:
                raise UserError(f"{self._key}: {error}")

    async def _kill_all(self) -> None:
        for worker in list(self._workers):
            self._lose(worker, "the run has stopped")

    async def _call(self, call: InstanceCall) -> InstanceAnswer:
        worker = self._home_of(call.instance_id)
        try:
            error = await self._load_error(worker) or worker.ending
            if error:
                return InstanceAnswer(call.id, error=error)
            answer = asyncio.get_running_loop().create_future()
            worker.waiting[call.id] = answer
            worker.process.send(call)
            async with asyncio.timeout(self._timeout_seconds):
                return await answer
        except TimeoutError:
            # A thread cannot be killed alone, and the worker's other instances may be healthy.
            worker.is_retired = True
            return InstanceAnswer(call.id, error=f"{call.method} {timed_out(self._timeout_seconds)}")
        finally:
            worker.waiting.pop(call.id, None)
            if call.method == CLOSE:
                self._forget(call.instance_id, worker)

    async def _load_error(self, worker: _Worker) -> str | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(START_SECONDS):
                await asyncio.shield(worker.loaded)
        if not worker.loaded.done():
            self._lose(worker, f"it did not load in {START_SECONDS:g} s")
        return worker.loaded.result().error

    def _home_of(self, instance_id: int) -> _Worker:
        if instance_id not in self._homes:
            self._replenish()
            home = min(self._active_workers(), key=lambda worker: len(worker.instance_ids))
            home.instance_ids.add(instance_id)
            self._homes[instance_id] = home
        return self._homes[instance_id]

    def _forget(self, instance_id: int, worker: _Worker) -> None:
        del self._homes[instance_id]
        worker.instance_ids.remove(instance_id)
        if worker.is_retired and not worker.instance_ids:
            self._lose(worker, "it was replaced")

    def _active_workers(self) -> list[_Worker]:
        return [worker for worker in self._workers if not worker.is_retired]

    def _replenish(self) -> None:
        while len(self._active_workers()) < self._size:
            self._workers.append(self._new_worker())

    def _new_worker(self) -> _Worker:
        loaded = asyncio.get_running_loop().create_future()
        worker = _Worker(loaded, waiting={LOADED_ID: loaded})

        def receive(answer: InstanceAnswer) -> None:
            waiting = worker.waiting.pop(answer.id, None)
            if waiting and not waiting.done():  # A call that timed out may still answer.
                waiting.set_result(answer)

        worker.process = WorkerProcess("vlrl.workers.instance_host", self._launch, receive, lambda: self._lose(worker))
        worker.process.send((self._factory, self._launch.environment.get("PYTHONPATH")))
        return worker

    def _lose(self, worker: _Worker, reason: str | None = None) -> None:
        if worker.ending:
            return
        how_it_ended = worker.process.kill()
        worker.ending = reason or f"its worker crashed ({how_it_ended})"
        self._workers.remove(worker)
        for call_id, waiting in worker.waiting.items():
            if not waiting.done():
                waiting.set_result(InstanceAnswer(call_id, error=worker.ending))
