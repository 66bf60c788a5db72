"""Torch's CPU threads."""

import ctypes

_SOFT_PAUSE = 1  # OpenMP's omp_pause_soft: the pool starts again when it is next needed


def release_compute_threads() -> None:
    """End the calling thread's OpenMP pool, before it waits for another thread that computes.

    With two pools there are more threads than cores, and OpenMP then puts them to sleep after every operator.
    """
    pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    if pause:
        pause(_SOFT_PAUSE)
