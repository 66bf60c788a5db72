"""Loading a domain's rewards or tools and calling them, in a worker process or in the driver."""

import asyncio
import inspect
import pickle
import reprlib
import threading
from collections.abc import Awaitable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from vlrl.errors import UserError
from vlrl.system.secrets import redacted
from vlrl.workers.protocol import Function, ItemResults, Task, describe, timed_out


class LoadedFunctions:
    """Plain functions run on the caller's thread, `async def` ones on an event loop in another."""

    def __init__(self, functions: Sequence[Function], passing: tuple[type[BaseException], ...] = ()) -> None:
        """Whatever a function raises becomes its call's error. Only the exceptions in `passing` are raised on."""
        self._functions = functions
        self._passing = passing
        self._loaded = [self._load(function) for function in functions]
        self.is_async = [_is_async(loaded) for loaded in self._loaded]
        self._loop = asyncio.new_event_loop()
        self._running: set[Future[Any]] = set()  # The loop holds its tasks only weakly.
        self._thread = threading.Thread(target=self._loop.run_forever, name="vlrl-async-calls", daemon=True)
        self._thread.start()

    def _load(self, function: Function) -> Any:
        try:
            return function.load()
        except self._passing:
            raise
        except BaseException as error:
            reason = f" {error}" if isinstance(error, UserError) else f"\n{describe(error)}"
            raise UserError(f"cannot load {function.label}:{reason}") from error

    def call(self, task: Task) -> ItemResults:
        argument, items = _unpacked(task)
        try:
            returned = self._loaded[task.function](argument)
            if inspect.isawaitable(returned):
                returned = self._on_loop(_wait(returned)).result()
            return self._results(task, items, returned if isinstance(argument, list) else [returned])
        except self._passing:
            raise
        except BaseException as error:
            return [self._functions[task.function].failure(error)] * len(items)

    def start(self, task: Task, timeout_seconds: float) -> Future[ItemResults]:
        """Begin an `async def` function, which is cancelled when it is late."""
        return self._on_loop(self._call_async(task, timeout_seconds))

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _on_loop(self, work: Any) -> Future[Any]:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        self._running.add(future)
        future.add_done_callback(self._running.discard)
        return future

    async def _call_async(self, task: Task, timeout_seconds: float) -> ItemResults:
        argument, items = _unpacked(task)
        limit = asyncio.timeout(timeout_seconds)
        try:
            async with limit:
                returned = await self._loaded[task.function](argument)
            return self._results(task, items, returned if isinstance(argument, list) else [returned])
        except BaseException as error:
            if limit.expired():
                return [timed_out(timeout_seconds)] * len(items)
            return [self._functions[task.function].failure(error)] * len(items)

    def _results(self, task: Task, items: list[Any], returned: Any) -> ItemResults:
        if isinstance(returned, str | Mapping) or not hasattr(returned, "__len__") or len(returned) != len(items):
            error = f"returned {reprlib.repr(returned)}, which is not a list of {len(items)} scores"
            return [redacted(error)] * len(items)
        function = self._functions[task.function]
        loaded = self._loaded[task.function]
        return [function.result(loaded, item, value) for item, value in zip(items, returned, strict=True)]


def _is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _unpacked(task: Task) -> tuple[Any, list[Any]]:
    """The function's argument, and its items in a list that the function cannot empty."""
    argument = pickle.loads(task.argument)
    items = list(argument) if isinstance(argument, list) else [argument]
    return argument, items


async def _wait(awaitable: Awaitable[Any]) -> Any:
    return await awaitable
