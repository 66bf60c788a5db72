"""The program of a worker that holds instances. Each has a thread of its own, so a slow one holds up no other."""

import os
import signal
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vlrl.errors import UserError
from vlrl.system.secrets import redacted
from vlrl.workers.instances import CLOSE, LOADED_ID, InstanceAnswer, InstanceCall
from vlrl.workers.protocol import describe, encode, received_messages, restore_python_path


class _Instance:
    """One object, and the thread that runs its calls in order."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make
        self._target: Any = None
        self.thread = ThreadPoolExecutor(1)
        self.is_busy = False

    def answer(self, call: InstanceCall) -> InstanceAnswer:
        self.is_busy = True
        try:
            if self._target is None:
                self._target = self._make()
            return InstanceAnswer(call.id, getattr(self._target, call.method)(*call.arguments))
        except BaseException as error:
            return InstanceAnswer(call.id, error=_described(error))
        finally:
            self.is_busy = False


def _described(error: BaseException) -> str:
    return redacted(str(error)) if isinstance(error, UserError) else describe(error)


def serve(descriptor: int) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # The trainer decides when to stop.
    connection = socket.socket(fileno=descriptor)
    sending = threading.Lock()

    def send(answer: InstanceAnswer) -> None:
        message = encode(answer)
        with sending:
            connection.sendall(message)

    def run(instance: _Instance, call: InstanceCall) -> None:
        send(instance.answer(call))

    messages = received_messages(connection)
    factory, python_path = next(messages)
    restore_python_path(python_path)
    try:
        make = factory.load()
    except BaseException as error:
        send(InstanceAnswer(LOADED_ID, error=_described(error)))
        return
    send(InstanceAnswer(LOADED_ID))

    instances: dict[int, _Instance] = {}
    for call in messages:
        instance = instances.setdefault(call.instance_id, _Instance(make))
        if call.method == CLOSE and instance.is_busy:  # Its own thread is stuck in a call that timed out.
            threading.Thread(target=run, args=(instance, call), daemon=True).start()
        else:
            instance.thread.submit(run, instance, call)
        if call.method == CLOSE:
            instances.pop(call.instance_id).thread.shutdown(wait=False)
    os._exit(0)  # A stuck thread would keep the interpreter from ending.
