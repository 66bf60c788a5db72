"""Worker processes: fresh interpreters that never import the user's script and never outlive it."""

import os
import subprocess
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from vlrl.errors import RunError, UserError

MAX_AUTO_WORKERS = 16
T = TypeVar("T")


def auto_worker_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_AUTO_WORKERS)


class WorkerPool:
    """Runs module-level functions in up to `size` processes, started on demand. Any thread may submit."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._threads = ThreadPoolExecutor(size, "vlrl-data")  # each talks to a process of its own
        self._own = threading.local()
        self._lock = threading.Lock()
        self._workers: list[tuple[subprocess.Popen[bytes], Connection]] = []
        self._closed = False

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        return self._threads.submit(self._call, function, args)

    def map(self, function: Callable[..., T], calls: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        """Results in order, with few enough in flight that memory stays flat."""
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
            for process, _ in self._workers:
                process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process, connection in self._workers:
            process.wait()
            connection.close()

    def _call(self, function: Callable[..., T], args: tuple[Any, ...]) -> T:
        if getattr(self._own, "worker", None) is None:
            self._own.worker = self._start()
        process, connection = self._own.worker
        try:
            connection.send((function, args))
            result, error = connection.recv()
        except (EOFError, OSError):
            self._own.worker = None
            process.kill()
            raise RunError(
                f"A data worker died (exit status {process.wait()}) in {function.__name__}. "
                "If the machine ran out of memory, lower data.workers."
            ) from None
        if error:
            raise error
        return result

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        with self._lock:
            if self._closed:
                raise RunError("The data workers are closed.")
            ours, theirs = Pipe()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", f"import {__name__} as w; w.serve({theirs.fileno()}, {os.getpid()})"],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # out of reach of the terminal's Ctrl-C
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OMP_NUM_THREADS": "1"},
                )
            self._workers.append((process, ours))
            return process, ours


def serve(descriptor: int, parent_pid: int) -> None:
    """A worker's main function. Calls run in the main thread, because math-verify uses signals."""
    threading.Thread(target=_exit_with, args=(parent_pid,), daemon=True).start()
    connection = Connection(descriptor)
    try:
        while True:
            connection.send(_answer(*connection.recv()))
    except (EOFError, ConnectionError):
        os._exit(0)


def _answer(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, Exception | None]:
    try:
        return function(*args), None
    except (UserError, RunError) as error:
        return None, error
    except Exception:
        return None, RunError(f"A data worker failed:\n{traceback.format_exc()}")


def _exit_with(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(0.5)
    os._exit(1)
