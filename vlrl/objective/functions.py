"""Finding and calling a user's loss or advantage, with errors that name it."""

import inspect
import traceback
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch

from vlrl.errors import UserError, suggest
from vlrl.workers.user_code import check_named, load_named

_from_files: dict[str, Any] = {}  # These are kept, so that editing a file does not change a run that is under way.


def find_function(
    key: str, named: str, built_ins: Iterable[str], options: Mapping[str, Any], reload: bool
) -> Callable[[Any], Any]:
    """Load the function and give it its options. A run starts with `reload`, which reads its file as it is now."""
    if ":" not in named:
        raise UserError(f"{key}: unknown name {named!r}; {suggest(named, built_ins)} (write yours as file.py:name)")
    function = _from_files.get(named)
    if reload or function is None:
        function = call_checked(f"{key}: importing {named}", partial(_load, key), named)
    if ".py:" in named:
        _from_files[named] = function
    try:
        inspect.signature(function).bind(None, **options)
    except TypeError as error:
        raise UserError(f"{key}: {named} cannot be called with one argument and {dict(options)}: {error}") from error
    return partial(function, **options)


def _load(key: str, named: str) -> Any:
    try:
        return load_named(named)
    except (OSError, ImportError, AttributeError, SyntaxError):
        try:
            check_named(named)  # It gives a better message for the common mistakes.
        except ValueError as reason:
            raise UserError(f"{key}: {reason}") from reason
        raise


def call_checked(label: str, function: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return function(argument)
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        users_frames = error.__traceback__.tb_next if error.__traceback__ else None
        details = "".join(traceback.format_exception(None, error, users_frames)).strip()
        raise UserError(f"{label} failed:\n{details}") from error
