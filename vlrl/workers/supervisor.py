"""Pools of worker processes, run by one background thread. Rewards and tools both run this way."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from vlrl.errors import RunError
from vlrl.system.futures import running_future
from vlrl.workers.child import Launch
from vlrl.workers.driver import DriverPool
from vlrl.workers.pool import Call, Pool, PoolSpec
from vlrl.workers.protocol import ItemResults
from vlrl.workers.sharing import shared_pools

CHECK_SECONDS = 0.1


class Supervisor:
    """Runs the worker pools on a background event loop. Workers load in the background too, unless `workers` is 0."""

    def __init__(self, kind: str, specs: Mapping[str, PoolSpec]) -> None:
        """`kind` is what messages call the functions: reward or tool."""
        self._kind = kind
        launch = Launch()
        self._in_driver = {name: DriverPool(spec) for name, spec in specs.items() if not spec.limits.workers}
        self._pools: list[Pool] = []
        # For each name in `specs`, these are the pool that it shares, and the indices of its functions there.
        self._places: dict[str, tuple[Pool, list[int]]] = {}
        in_workers = {name: spec for name, spec in specs.items() if spec.limits.workers}
        for spec, places in shared_pools(in_workers):
            pool = Pool(spec, launch)
            self._pools.append(pool)
            for name, indices in places.items():
                self._places[name] = pool, indices
        self._unfinished: set[Future[Any]] = set()
        self._lock = threading.Lock()
        self._closed: RunError | None = None
        self._loop = asyncio.SelectorEventLoop()
        self._loop.set_exception_handler(self._break_down)
        for pool in self._pools:
            self._loop.call_soon(pool.start)
        self._loop.call_soon(self._check)
        self._thread = threading.Thread(target=self._run, name=f"vlrl-{kind}s", daemon=True)
        self._thread.start()

    def wait_ready(self) -> None:
        """Block until every worker has loaded its functions. If one cannot, raise a UserError."""
        for pool in self._pools:
            pool.ready.result()

    def submit(self, pool: str, calls: Sequence[tuple[int, Any]]) -> Future[list[ItemResults]]:
        """Queue calls, from any thread. Each is a function's index in its pool, and the argument."""
        future: Future[list[ItemResults]] = running_future()
        if not calls:
            future.set_result([])
            return future
        with self._lock:
            if self._closed:
                raise self._closed
            self._unfinished.add(future)
            if pool in self._places:
                shared, indices = self._places[pool]
                placed = [(indices[function], argument) for function, argument in calls]
                self._loop.call_soon_threadsafe(self._enqueue, shared, placed, future)
        if pool in self._in_driver:
            self._enqueue(self._in_driver[pool], calls, future)
        return future

    def close(self) -> None:
        """Kill the workers. Calls that have not ended fail with RunError."""
        self._stop(RunError(f"the {self._kind} workers have been stopped"))
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _stop(self, reason: RunError) -> None:
        with self._lock:
            if not self._closed:
                self._closed = reason
                self._loop.call_soon_threadsafe(self._loop.stop)

    def _break_down(self, _: object, context: dict[str, Any]) -> None:
        """Fail all pending calls after an error in this thread, so that no caller waits for ever."""
        error = RunError(f"the {self._kind} router failed: {context.get('exception') or context['message']!r}")
        error.__cause__ = context.get("exception")
        self._stop(error)

    def _run(self) -> None:
        self._loop.run_forever()
        for pool in self._pools:
            pool.close()
        for in_driver in self._in_driver.values():
            in_driver.close()
        self._loop.close()
        for future in [*self._unfinished, *(pool.ready for pool in self._pools)]:
            if not future.done():
                future.set_exception(self._closed)

    def _check(self) -> None:
        for pool in self._pools:
            pool.check()
        self._loop.call_later(CHECK_SECONDS, self._check)

    def _enqueue(self, pool: Pool | DriverPool, calls: Sequence[tuple[int, Any]], future: Future[Any]) -> None:
        results: dict[int, ItemResults] = {}

        def record(place: int, item_results: ItemResults) -> None:
            results[place] = item_results
            if len(results) == len(calls):
                self._unfinished.discard(future)
                future.set_result([results[place] for place in range(len(calls))])

        queued = []
        for place, (function, argument) in enumerate(calls):
            queued.append(Call(function, argument, on_done=partial(record, place)))
        pool.submit(queued)
