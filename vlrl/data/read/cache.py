"""The cache folder: where it is, how entries are named, and how they appear whole or not at all."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from vlrl.errors import UserError
from vlrl.system.atomic import new_file, remove_leftovers
from vlrl.workers.jobs import reporting

CACHE_FORMAT = 11  # Raise it when an entry's layout, or what the check accepts, changes.


def cache_folder(configured: str | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "vlrl"
    return Path(configured or os.environ.get("VLRL_CACHE_DIR") or default).expanduser().absolute() / "data"


def cache_key(*parts: Any) -> str:
    text = json.dumps([CACHE_FORMAT, _vlrl_version(), parts], default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def file_stamp(path: str) -> tuple[int, int, int] | None:
    """Changes when the file does: ctime catches a copy that keeps the size and mtime."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """One writer at a time. What a killed writer left is removed by the next, and never read."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _acquired(FileLock(path.with_suffix(".lock"))):
            remove_leftovers(path.parent, path.name)
            with new_file(path) as partial, partial.open("wb") as file:
                yield file
                if not file.tell():  # A writer that found the entry already made writes nothing.
                    partial.unlink()
    except OSError as error:
        raise UserError(
            f"Cannot write the data cache in {path.parent}: {error.strerror or error}. "
            "Set data.cache_dir to a writable folder with room for a copy of the data."
        ) from error


def _acquired(lock: FileLock) -> AbstractContextManager[Any]:
    """Wait for the lock, and report progress meanwhile, so that the pool does not take the wait for a hang."""
    attempts = reporting(itertools.count())
    while True:
        next(attempts)
        with suppress(Timeout):
            return lock.acquire(timeout=0.2)


@cache
def _vlrl_version() -> str:
    try:
        return metadata.version("vlrl")
    except metadata.PackageNotFoundError:
        return ""
