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
    """To standard error. If nobody reads that any more, a worker's print must still succeed."""
    while data := os.read(output, 1 << 16):
        with suppress(OSError):
            while data:
                data = data[os.write(2, data) :]


def _end_with_run(worker: int) -> None:
    os.read(0, 1)
    with suppress(ProcessLookupError):
        os.kill(worker, signal.SIGKILL)


def _end_orphans() -> None:
    """Killing one makes its children ours in turn."""
    with suppress(OSError):
        while True:
            with open(f"/proc/self/task/{os.getpid()}/children") as file:
                for pid in file.read().split():
                    os.kill(int(pid), signal.SIGKILL)
            os.wait()


def main() -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU):
        if signal.getsignal(number) != signal.SIG_IGN:  # the worker inherits an ignored signal, but not a handler
            signal.signal(number, lambda *_: None)
    if sys.platform == "linux":  # orphans, such as a daemon that a reward started, then become our children
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    output, theirs = os.pipe()
    files: list[tuple[object, ...]] = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
    files += [(os.POSIX_SPAWN_DUP2, theirs, 1), (os.POSIX_SPAWN_DUP2, theirs, 2)]
    worker = os.posix_spawn(sys.argv[2], sys.argv[2:], os.environ, file_actions=files)
    os.close(theirs)
    os.close(int(sys.argv[1]))
    relay = threading.Thread(target=_relay, args=(output,), daemon=True)
    relay.start()
    threading.Thread(target=_end_with_run, args=(worker,), daemon=True).start()
    while (ended := os.wait())[0] != worker:
        pass
    _end_orphans()
    relay.join(_LAST_OUTPUT_SECONDS)
    with suppress(OSError):
        os.write(1, str(os.waitstatus_to_exitcode(ended[1])).encode())
    os.killpg(0, signal.SIGKILL)  # where there is no /proc, this is what ends the worker's children


if __name__ == "__main__":
    main()
