"""Files and folders that are either whole or absent, whenever the process or the machine stops."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_FULL_BELOW_BYTES = 1 << 16
_FULL_MESSAGES = "No space left|Disk quota exceeded"


def _hidden(path: Path, state: str) -> Path:
    return path.with_name(f".{path.name}.{state}")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Add `path` to an OSError that names no file, as that of a full disk does not."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.filename:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


@contextmanager
def new_file(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a hidden path to write, which then takes the place of `path`. If nothing is written, `path` stays.

    A file that is not `durable` skips the wait for the disk, and may be lost if the machine stops.
    """
    partial = _hidden(path, f"{os.getpid()}.partial")
    try:
        with naming(path):
            yield partial
            if not partial.exists():
                return
            if durable:
                _flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_file(path: Path, content: str | bytes, durable: bool = True) -> None:
    with new_file(path, durable) as partial:
        partial.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a hidden folder to fill, which then takes the place of `path`."""
    partial = _hidden(path, "partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        with naming(path):
            yield partial
            for written in [*partial.rglob("*"), partial]:
                _flush(written)
        old = _hide(path)  # It is deleted last, since that can take minutes.
        partial.rename(path)
        _flush(path.parent)
        shutil.rmtree(old, ignore_errors=True)
    except Exception as error:
        # torch, safetensors and tokenizers each report a full disk as an error of another type.
        is_full = shutil.disk_usage(path.parent).free < _FULL_BELOW_BYTES or re.search(_FULL_MESSAGES, str(error))
        if is_full and not getattr(error, "errno", None):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path)) from error
        raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def filled_folder(path: Path, last: str) -> Iterator[Path]:
    """Like `new_folder`, but an empty folder at `path` stays itself, since it may be a mounted volume.

    Its entries then appear one by one, with the entry `last` at the end.
    """
    if not path.exists():
        with new_folder(path) as partial:
            yield partial
        return
    staging = path / ".incoming"
    with new_folder(staging) as partial:
        yield partial
    for entry in sorted(staging.iterdir(), key=lambda entry: entry.name == last):
        entry.rename(path / entry.name)
    staging.rmdir()


def _hide(path: Path) -> Path:
    doomed = _hidden(path, "removed.partial")
    if path.exists():
        shutil.rmtree(doomed, ignore_errors=True)
        path.rename(doomed)
    return doomed


def remove_folder(path: Path) -> None:
    """Rename, then delete, so that a half-deleted folder never passes for a whole one."""
    if path.exists():
        shutil.rmtree(_hide(path))


def remove_leftovers(folder: Path, prefix: str) -> None:
    """Delete the partial files that killed writers left of the entries whose names start with `prefix`."""
    for path in folder.glob(f".{prefix}*partial"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
