"""The parent of every worker that child.py starts. It ends the worker and all that it started.

It is run as a script, and imports little. Usage: guard.py SOCKET PROGRAM [ARGUMENT ...]. A worker stuck in C code can
notice nothing, so it is this process that waits for its standard input to close, as it does however the run ends. It
prints the worker's exit status.
"""

import ctypes
import os
import signal
import sys
import threading
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36
_LAST_OUTPUT_SECONDS = 1


def _relay(output: int) -> None:
    """Copy its output to standard error. If nobody reads that any more, a worker's print must still succeed."""
    while data := os.read(output, 1 << 16):
        with suppress(OSError):
            while data:
                written_bytes = os.write(2, data)
                data = data[written_bytes:]


def _end_with_run(worker: int) -> None:
    os.read(0, 1)  # This returns when the run closes our standard input, or dies.
    with suppress(ProcessLookupError):
        os.kill(worker, signal.SIGKILL)


def _end_orphans() -> None:
    """Kill our children until none is left. Killing one makes its children ours in turn."""
    with suppress(OSError):
        while True:
            with open(f"/proc/self/task/{os.getpid()}/children") as file:
                for pid in file.read().split():
                    os.kill(int(pid), signal.SIGKILL)
            os.wait()


def _wait_for(worker: int) -> int:
    """Return the worker's wait status. Orphans that end before it are reaped meanwhile."""
    while True:
        pid, wait_status = os.wait()
        if pid == worker:
            return wait_status


def main() -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU):
        if signal.getsignal(number) != signal.SIG_IGN:  # The worker inherits an ignored signal, but not a handler.
            signal.signal(number, lambda *_: None)
    if sys.platform == "linux":  # Orphans, such as a daemon that a reward started, then become our children.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    _, socket_descriptor, *command = sys.argv
    output, workers_end = os.pipe()
    redirections: list[tuple[object, ...]] = [
        (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
        (os.POSIX_SPAWN_DUP2, workers_end, 1),
        (os.POSIX_SPAWN_DUP2, workers_end, 2),
    ]
    worker = os.posix_spawn(command[0], command, os.environ, file_actions=redirections)
    os.close(workers_end)
    os.close(int(socket_descriptor))
    relay = threading.Thread(target=_relay, args=(output,), daemon=True)
    relay.start()
    threading.Thread(target=_end_with_run, args=(worker,), daemon=True).start()
    wait_status = _wait_for(worker)
    _end_orphans()
    relay.join(_LAST_OUTPUT_SECONDS)
    with suppress(OSError):
        os.write(1, str(os.waitstatus_to_exitcode(wait_status)).encode())
    os.killpg(0, signal.SIGKILL)  # Where there is no /proc, this is what ends the worker's children.


if __name__ == "__main__":
    main()
