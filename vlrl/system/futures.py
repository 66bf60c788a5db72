"""Chaining futures, with no reference cycles.

A finished future keeps its callbacks. In a cycle, as asyncio's own bridges make, each group's images would stay in
memory until a full garbage collection, which in a process that has imported torch is rare.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")


def running_future() -> Future[Any]:
    """A future that whoever waits for it cannot cancel."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def finished(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future


def then(first: Future[T], step: Callable[[T], Future[U] | U]) -> Future[U]:
    """Run `step` on the result of `first`, in the thread that sets it. A failure of either becomes the result's."""
    result: Future[U] = running_future()
    first.add_done_callback(lambda done: _settle(result, lambda: step(done.result())))
    return result


def _settle(result: Future[T], compute: Callable[[], Future[T] | T]) -> None:
    try:
        value = compute()
    except BaseException as error:
        result.set_exception(error)
    else:
        if isinstance(value, Future):
            value.add_done_callback(lambda done: _settle(result, done.result))
        else:
            result.set_result(value)


def start_on(loop: asyncio.AbstractEventLoop, work: Awaitable[T]) -> Future[T]:
    """Run `work` on another thread's event loop. Cancelling the result cancels it."""
    result: Future[T] = Future()
    running: list[asyncio.Future[T]] = []  # It is emptied at the end, which breaks the cycle.

    def start() -> None:
        running.append(asyncio.ensure_future(work))
        running[0].add_done_callback(finish)

    def finish(task: asyncio.Future[T]) -> None:
        running.clear()
        if result.set_running_or_notify_cancel():
            _settle(result, task.result)

    def cancel_task() -> None:
        if running:
            running[0].cancel()

    def cancel(done: Future[T]) -> None:
        if done.cancelled():
            loop.call_soon_threadsafe(cancel_task)

    loop.call_soon_threadsafe(start)
    result.add_done_callback(cancel)
    return result


async def awaited(future: Future[T]) -> T:
    """Wait for another thread's future, on this event loop."""
    if future.done():
        return future.result()
    loop = asyncio.get_running_loop()
    done = asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(done.set)

    future.add_done_callback(wake)
    await done.wait()
    return future.result()


class BackgroundLoop:
    """An event loop in a thread of its own. Closing it cancels whatever still runs there."""

    def __init__(self, thread_name: str) -> None:
        self._loop = asyncio.SelectorEventLoop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name=thread_name, daemon=True)
        self._thread.start()

    def start(self, work: Awaitable[T]) -> Future[T]:
        """Run `work` on the loop, from any thread. Cancelling the result cancels it."""
        return start_on(self._loop, work)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())
