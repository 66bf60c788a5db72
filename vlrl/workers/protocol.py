"""The messages between a pool and its workers. Each is a pickle, preceded by its length.

A worker is first sent a `Setup`. It answers `Ready`, or with text that says why it could not start. Then it is sent
lists of `Task`, and answers each task with its id and its `ItemResults`.
"""

import os
import pickle
import socket
import struct
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from vlrl.system.secrets import redacted

_LENGTH = struct.Struct("<Q")
READ_BYTES = 1 << 16
MAX_ERROR_CHARS = 4000

ItemResults = list[Any]
"""The result for each item of a task's argument. Text in place of a result is an error."""


class Function(Protocol):
    """A reward or a tool, as it is sent to a worker."""

    @property
    def label(self) -> str: ...

    @property
    def user_code(self) -> str:
        """The file, module or entry point that it comes from. Empty if it is built in."""

    def load(self) -> Callable[[Any], Any]:
        """Import it. What is returned may be `async`."""

    def result(self, loaded: Any, item: Any, returned: Any, /) -> Any:
        """Turn what it returned for one item into plain data with no class of the user's, or say what is wrong."""

    def failure(self, error: BaseException) -> Any:
        """The result of a call that raised."""


class Setup(NamedTuple):
    """The first message to a worker."""

    functions: Sequence[Function]
    timeout_seconds: float
    python_path: str | None
    """The parent's own PYTHONPATH, for the programs that a reward starts."""


class Ready(NamedTuple):
    """A worker's answer once it has loaded its functions."""

    is_async: list[bool]
    """For each function, whether it is `async def`."""


class Task(NamedTuple):
    """One call for a worker to make."""

    id: int
    function: int
    argument: bytes
    """An item or a list of items. Each call has a pickle of its own, so that none sees another's changes."""


def encode(message: Any) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


def take_messages(buffer: bytearray) -> Iterator[Any]:
    """Remove and yield the messages that have arrived whole."""
    while len(buffer) >= _LENGTH.size:
        (body_bytes,) = _LENGTH.unpack_from(buffer)
        end = _LENGTH.size + body_bytes
        if len(buffer) < end:
            return
        body = buffer[_LENGTH.size : end]
        del buffer[:end]
        yield pickle.loads(body)


def received_messages(connection: socket.socket) -> Iterator[Any]:
    """A worker's messages, until the other end closes."""
    buffer = bytearray()
    while data := connection.recv(READ_BYTES):
        buffer += data
        yield from take_messages(buffer)


def restore_python_path(parents_own: str | None) -> None:
    """A worker starts with its parent's whole import path. Programs that a user's code starts should not get that."""
    os.environ.pop("PYTHONPATH", None)
    if parents_own is not None:
        os.environ["PYTHONPATH"] = parents_own


def timed_out(seconds: float) -> str:
    return f"timed out after {seconds:g} s (timeout_seconds)"


def describe(error: BaseException) -> str:
    """The traceback, without the frame that caught it, and without the environment's secrets."""
    frames = error.__traceback__.tb_next if error.__traceback__ else None
    text = "".join(traceback.format_exception(type(error), error, frames)).strip()
    return redacted(text)[-MAX_ERROR_CHARS:]
