"""A worker's program. Plain functions run in turn on the main thread, where signals can interrupt them."""

import os
import queue
import signal
import socket
import threading
import traceback
from concurrent.futures import Future
from functools import partial
from typing import Any

from vlrl.errors import UserError
from vlrl.workers.calls import LoadedFunctions
from vlrl.workers.protocol import (
    ItemResults,
    Ready,
    Setup,
    Task,
    encode,
    received_messages,
    restore_python_path,
)


class Worker:
    """Answers its pool's tasks until its socket closes."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.sending = threading.Lock()
        self.messages = received_messages(connection)
        self.setup: Setup = next(self.messages)
        self.in_turn: queue.SimpleQueue[Task] = queue.SimpleQueue()

    def run(self) -> None:
        restore_python_path(self.setup.python_path)
        try:
            functions = LoadedFunctions(self.setup.functions)
        except UserError as error:
            self._send(str(error))
            return
        threading.Thread(target=self._route, args=(functions,), daemon=True).start()
        self._send(Ready(functions.is_async))
        while True:
            task = self.in_turn.get()
            self._send((task.id, functions.call(task)))

    def _send(self, message: Any) -> None:
        with self.sending:
            self.connection.sendall(encode(message))

    def _answer(self, task_id: int, finished: Future[ItemResults]) -> None:
        self._send((task_id, finished.result()))

    def _route(self, functions: LoadedFunctions) -> None:
        try:
            for tasks in self.messages:
                for task in tasks:
                    if functions.is_async[task.function]:
                        started = functions.start(task, self.setup.timeout_seconds)
                        started.add_done_callback(partial(self._answer, task.id))
                    else:
                        self.in_turn.put(task)
        except ConnectionError:
            pass  # The pool is gone.
        except Exception:
            traceback.print_exc()
        os._exit(1)


def serve(descriptor: int) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # The trainer decides when to stop.
    Worker(socket.socket(fileno=descriptor)).run()
