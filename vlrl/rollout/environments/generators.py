"""Gives each episode in a worker its own copy of the global generators of `random` and `numpy.random`.

Many environments call `random.seed(seed)` in `reset`. With one generator for the worker, episodes that run at once
would take each other's numbers, so a group's hidden states would differ and no run could be repeated.
"""

import functools
import random
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import numpy as np

_GENERATOR_CLASSES: dict[ModuleType, Any] = {random: random.Random, np.random: np.random.RandomState}
# Unlike a thread's local, a context variable follows an `async` method to the worker's event loop.
_episode_generators: ContextVar[dict[str, Any] | None] = ContextVar("episode_generators", default=None)


@functools.cache
def redirect_global_generators() -> None:
    """Call this only in a worker, and before the user's code is imported, since that may import functions by name."""
    for module, generator_class in _GENERATOR_CLASSES.items():
        for name in module.__all__:
            if hasattr(generator_class, name):
                setattr(module, name, functools.partial(_draw, module.__name__, name, getattr(module, name)))


def start_episode_generators() -> None:
    """From now on, the calling thread draws from generators of its own. They start unseeded, as in a new process."""
    generators = {module.__name__: generator_class() for module, generator_class in _GENERATOR_CLASSES.items()}
    _episode_generators.set(generators)


def _draw(module_name: str, name: str, shared_function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    generators = _episode_generators.get()
    if generators is None:
        return shared_function(*args, **kwargs)
    return getattr(generators[module_name], name)(*args, **kwargs)
