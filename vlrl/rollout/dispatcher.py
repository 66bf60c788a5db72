"""The one thread that talks to the engines. Any thread may hand it requests at any time, and gets futures back."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, Protocol

from vlrl.system.futures import running_future
from vlrl.types import Group, Request, Sampling


class Stopped(Exception):
    """The run was asked to stop while it waited for groups."""


class Engines(Protocol):
    """All of a run's generation replicas, driven as one."""

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> None: ...
    def poll(self) -> list[Group]: ...
    def abort(self) -> None: ...
    def release(self) -> None: ...
    def sync(self, version: int) -> None: ...


class _Caller(NamedTuple):
    slot: int
    future: Future[Group]


class Dispatcher:
    """Calls run in order, between polls, so a sync or a new request waits for one poll and not for a rollout."""

    def __init__(self, engines: Engines, stop: threading.Event) -> None:
        self._engines = engines
        self._stop = stop
        self._thread = ThreadPoolExecutor(1, "vlrl-engine")
        # The slots of two steps would clash, so the engines know each request by a ticket instead.
        self._tickets = itertools.count()
        self._waiting: dict[int, _Caller] = {}
        self._polling = False

    def generate(self, work: Sequence[tuple[Request, Sampling]]) -> list[Future[Group]]:
        """The engines get all of it before they next generate, so that their batches do not depend on timing."""
        futures: list[Future[Group]] = [running_future() for _ in work]

        def submit() -> None:
            by_sampling: dict[Sampling, list[Request]] = defaultdict(list)
            for (request, sampling), future in zip(work, futures, strict=True):
                ticket = next(self._tickets)
                self._waiting[ticket] = _Caller(request.slot, future)
                by_sampling[sampling].append(replace(request, slot=ticket))
            for sampling, requests in by_sampling.items():
                self._engines.submit(requests, sampling)
            if not self._polling:
                self._poll_next()

        self._thread.submit(self._guarded, submit)
        return futures

    def release(self) -> None:
        self._thread.submit(self._engines.release).result()

    def sync(self, version: int) -> None:
        self._thread.submit(self._engines.sync, version).result()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._fail(Stopped())

    def _poll_next(self) -> None:
        self._thread.submit(self._guarded, self._poll)
        self._polling = True

    def _poll(self) -> None:
        self._polling = False
        if self._stop.is_set():
            raise Stopped
        for group in self._engines.poll():
            caller = self._waiting.pop(group.slot)
            caller.future.set_result(replace(group, slot=caller.slot))
        if self._waiting:
            self._poll_next()

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        with suppress(Exception):  # The first failure is the one to report.
            self._engines.abort()
        while self._waiting:
            _, caller = self._waiting.popitem()
            caller.future.set_exception(error)
