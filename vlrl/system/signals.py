"""The signals that ask a run to stop."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

# These come from a terminal that closes, or are the warnings that Slurm, LSF and Grid Engine give before a limit.
WARNING_SIGNALS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, *WARNING_SIGNALS)


@contextmanager
def handling(numbers: Iterable[signal.Signals], handler: Callable[[int, Any], Any] | signal.Handlers) -> Iterator[None]:
    """Handle these signals within the block. It does nothing outside the main thread, or to nohup's SIGHUP."""
    before = {}
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not is_under_nohup:
                before[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
