"""`workers: 0`: rewards and tools run in the driver, one call at a time, where a debugger can stop in them."""

import bdb
import threading

from vlrl.errors import RunError, UserError
from vlrl.workers.calls import LoadedFunctions
from vlrl.workers.pool import Call, PoolSpec


class DriverPool:
    """The pool for `workers: 0`. Calls run on the thread that submits them, with no time limit."""

    def __init__(self, spec: PoolSpec) -> None:
        self._retries = spec.limits.retries
        self._lock = threading.Lock()
        try:
            self._functions = LoadedFunctions(spec.functions, passing=(KeyboardInterrupt, bdb.BdbQuit))
        except UserError as error:
            raise UserError(f"{spec.key}: {error}") from error

    def submit(self, calls: list[Call]) -> None:
        with self._lock:
            for call in calls:
                for _ in range(self._retries + 1):
                    try:
                        results = self._functions.call(call.task())
                    except bdb.BdbQuit as error:
                        raise RunError("the debugger was quit inside a reward or tool") from error
                    if not any(isinstance(result, str) for result in results):
                        break
                call.on_done(results)

    def close(self) -> None:
        self._functions.close()
