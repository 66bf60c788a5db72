"""A pool of processes that read, check and load rows."""

import logging
import os
import socket
import struct
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from vlrl.errors import RunError, UserError
from vlrl.workers.child import Child, Launch

MAX_AUTO_WORKERS = 16
_REPORT_SECONDS = 0.25
_to_pool: list[Connection] = []  # In a worker, this holds its connection. Elsewhere it is empty.
T = TypeVar("T")


def auto_worker_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_AUTO_WORKERS)


class WorkerPool:
    """Runs module-level functions in up to `size` processes, started on demand. Any thread may submit."""

    def __init__(self, size: int, timeout_seconds: float = 60) -> None:
        """A call that crashes its worker, or shows no progress for `timeout_seconds`, is tried once more."""
        self.size = size
        self._timeout_seconds = timeout_seconds
        self._threads = ThreadPoolExecutor(size, "vlrl-data")  # Each talks to a process of its own.
        self._per_thread = threading.local()
        self._lock = threading.Lock()
        self._workers: list[tuple[Child, Connection]] = []
        self._closed = False

    def submit(self, function: Callable[..., T], *args: Any, about: str = "") -> Future[T]:
        return self._threads.submit(self._call, function, args, about or f"in {function.__name__}")

    def map(self, function: Callable[..., T], calls: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        """Yield the results in order, with so few calls in flight that memory stays flat."""
        pending: deque[Future[T]] = deque()
        for args in calls:
            pending.append(self.submit(function, *args))
            if len(pending) > 2 * self.size:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for child, _ in self._workers:
                child.kill()
        self._threads.shutdown(cancel_futures=True)
        for _, connection in self._workers:
            connection.close()

    def _call(self, function: Callable[..., T], args: tuple[Any, ...], about: str, is_retry: bool = False) -> T:
        if getattr(self._per_thread, "worker", None) is None:
            self._per_thread.worker = self._start()
        child, connection = self._per_thread.worker
        try:
            connection.send((function, args))
            answer = connection.recv()
            while answer is None:  # None is only a sign of progress.
                answer = connection.recv()
        except (EOFError, OSError) as failure:
            self._per_thread.worker = None
            ending = child.kill()
            if isinstance(failure, BlockingIOError):
                fault = f"hung for {self._timeout_seconds:g} s (data.timeout_seconds) {about}"
                fix = "Check the files and the disk that they are on; raise the limit if they are only slow."
            else:
                fault = f"died ({ending}) {about}"
                fix = "If the machine ran out of memory, lower data.workers."
            if is_retry or self._closed:
                raise RunError(f"A data worker {fault}, and so did the one before it. {fix}") from failure
            logging.getLogger("vlrl").warning("A data worker %s; another takes its place", fault)
            return self._call(function, args, about, is_retry=True)
        result, error = answer
        if error:
            raise error
        return result

    def _start(self) -> tuple[Child, Connection]:
        with self._lock:
            if self._closed:
                raise RunError("The data workers are closed.")
            child = Child(__name__, Launch(environment=os.environ | {"OMP_NUM_THREADS": "1"}))
            _set_timeout(child.socket, self._timeout_seconds)
            worker = child, Connection(child.socket.detach())
            self._workers.append(worker)
            return worker


def _set_timeout(connection: socket.socket, seconds: float) -> None:
    """Set the kernel's own timeouts, which also end a wait in the middle of a message."""
    microseconds = round(min(seconds, 1e9) * 1e6) + 1  # A timeout of 0 would mean none.
    timeval = struct.pack("ll", *divmod(microseconds, 10**6))
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)


def reporting(items: Iterable[T]) -> Iterator[T]:
    """Iterate in a worker, and report progress to the pool at each item, so that it is not taken to hang."""
    reported = time.monotonic()
    for item in items:
        if _to_pool and time.monotonic() - reported > _REPORT_SECONDS:
            _to_pool[0].send(None)
            reported = time.monotonic()
        yield item


def serve(descriptor: int) -> None:
    """A worker's main function. Calls run in the main thread, because math-verify uses signals."""
    connection = Connection(descriptor)
    _to_pool.append(connection)
    try:
        while True:
            function, args = connection.recv()
            connection.send(_answer(function, args))
    except (EOFError, ConnectionError):
        os._exit(0)


def _answer(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, Exception | None]:
    try:
        return function(*args), None
    except (UserError, RunError) as error:
        return None, error
    except Exception:
        return None, RunError(f"A data worker failed:\n{traceback.format_exc()}")
