"""One worker process, as an event loop sees it."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vlrl.workers.child import Child, Launch
from vlrl.workers.protocol import READ_BYTES, encode, take_messages


class WorkerProcess:
    """Exchanges messages with a child without ever blocking the event loop."""

    def __init__(
        self, module: str, launch: Launch, on_message: Callable[[Any], None], on_exit: Callable[[], None]
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_message = on_message
        self._on_exit = on_exit
        self._incoming = bytearray()
        self._outgoing = bytearray()
        environment = {"OPENBLAS_NUM_THREADS": "1"} | launch.environment
        self._child = Child(module, replace(launch, environment=environment))
        self._socket = self._child.socket
        self._socket.setblocking(False)
        self._loop.add_reader(self._socket, self._read)

    def send(self, message: Any) -> None:
        """Send without blocking, since a stuck worker may have stopped reading."""
        self._outgoing += encode(message)
        self._write()

    def check(self) -> None:
        """Notice an exit even while the worker's own children hold its socket open."""
        if self._child.has_ended() and not self._read():
            self._on_exit()

    def kill(self) -> str:
        """End the worker and its children, and say how it ended."""
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        return self._child.kill()

    def _write(self) -> None:
        try:
            sent_bytes = self._socket.send(self._outgoing)
            del self._outgoing[:sent_bytes]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._outgoing.clear()  # Reading will notice that the worker has ended.
        if self._outgoing:
            self._loop.add_writer(self._socket, self._write)
        else:
            self._loop.remove_writer(self._socket)

    def _read(self) -> bool:
        """Handle what has arrived, and say whether there was anything."""
        try:
            data = self._socket.recv(READ_BYTES)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        self._incoming += data
        for message in take_messages(self._incoming):
            self._on_message(message)
        if not data:
            self._on_exit()
        return True
