"""Python's garbage collector."""

import gc

_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000


def collect_less_often() -> None:
    """Call this before importing torch, in a process that vlrl owns.

    At Python's default of 700 allocations, about a fifth of that import is spent looking for garbage.
    """
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
