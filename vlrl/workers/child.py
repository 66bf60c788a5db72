"""The one way to start a Python process, for data workers, reward workers and vLLM.

A child is a fresh interpreter that never imports the user's script. It is out of reach of the terminal's Ctrl-C, and
prints to standard error. Its parent is guard.py, so neither it nor anything that it starts outlives this process.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import IO

_GUARD = [sys.executable, "-I", "-S", os.path.join(os.path.dirname(__file__), "guard.py")]
_GUARD_SECONDS = 5
_guard_inputs: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()


def _close_guard_inputs() -> None:
    for pipe in list(_guard_inputs):
        pipe.close()


os.register_at_fork(after_in_child=_close_guard_inputs)  # A forked copy would hold the pipes open.


@dataclass(frozen=True)
class Launch:
    """Where a child starts. By default, as this process is now; keep one so that replacements find the same files."""

    folder: str = field(default_factory=os.getcwd)
    import_path: str = field(default_factory=lambda: os.pathsep.join(map(os.path.abspath, sys.path)))
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)


class Child:
    """A process that runs `module.serve(descriptor)`, where the descriptor is the other end of `socket`."""

    def __init__(self, module: str, launch: Launch) -> None:
        self.socket, childs_end = socket.socketpair()
        self._ending = ""
        self._killing = threading.Lock()
        with childs_end, ExitStack() as undo:
            undo.enter_context(self.socket)
            for end in (self.socket, childs_end):  # A user's call of socket.setdefaulttimeout must not apply.
                end.setblocking(True)
            descriptor = childs_end.fileno()
            # The child's own children must not hold the socket open, since its closing is how a death is noticed.
            program = f"import os; os.set_inheritable({descriptor}, False); import {module} as m; m.serve({descriptor})"
            self._guard = subprocess.Popen(
                [*_GUARD, str(descriptor), sys.executable, "-P", "-u", "-c", program],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                pass_fds=[descriptor],
                start_new_session=True,
                cwd=launch.folder,
                env=launch.environment | {"PYTHONPATH": launch.import_path},
            )
            undo.pop_all()
        assert self._guard.stdin is not None
        _guard_inputs.add(self._guard.stdin)

    def has_ended(self, within_seconds: float = 0) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._guard.wait(within_seconds)
        return self._guard.returncode is not None

    def kill(self) -> str:
        """End the child and all that it started, and say how it ended. Any thread may call it, also again."""
        with self._killing:
            self._ending = self._ending or self._end()
        return self._ending

    def _end(self) -> str:
        try:
            # This closes the guard's input, at which it ends the child and prints its exit status.
            printed_status, _ = self._guard.communicate(timeout=_GUARD_SECONDS)
        except subprocess.TimeoutExpired:
            printed_status = b""
        if not printed_status:  # The guard was stopped or killed, or the child waits for a lost disk.
            with suppress(ProcessLookupError):
                os.killpg(self._guard.pid, signal.SIGKILL)
        self.socket.close()
        status = int(printed_status) if printed_status else self._guard.wait()
        if status >= 0:
            return f"exit status {status}"
        return f"signal {-status}, {signal.strsignal(-status)}"
