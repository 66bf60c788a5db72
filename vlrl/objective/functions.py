"""Finding and calling a user's loss or advantage, with errors that name it."""

import inspect
import traceback
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch

from vlrl.errors import UserError, suggest
from vlrl.workers.user_code import check_named, load_named

_from_files: dict[str, Any] = {}  # held, so that editing a file does not change a run that is under way


def find_function(
    key: str, named: str, built_ins: Iterable[str], options: Mapping[str, Any], reload: bool
) -> Callable[[Any], Any]:
    """`reload` takes the function's file as it is now, which is for the start of a run."""
    if ":" not in named:
        raise UserError(f"{key}: unknown name {named!r}; {suggest(named, built_ins)} (write yours as file.py:name)")
    if reload or (function := _from_files.get(named)) is None:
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
            check_named(named)
        except ValueError as reason:
            raise UserError(f"{key}: {reason}") from reason
        raise


def call_checked(label: str, function: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return function(argument)
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        frames = error.__traceback__ and error.__traceback__.tb_next
        raise UserError(
            f"{label} failed:\n{''.join(traceback.format_exception(None, error, frames)).strip()}"
        ) from error
