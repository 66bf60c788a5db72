"""A host is a process that holds parts by name. With one rank, the only host is this process."""

from collections.abc import Callable, Sequence
from typing import Any

from vlrl.protocols import Handle, Part, Parts, Placement, Result, WorkerGroup


class Host:
    """The parts that live in one process."""

    def __init__(self) -> None:
        self.parts: Parts = {}

    def build(self, name: str, factory: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.parts[name] = factory(self.parts, *args, **kwargs)

    def call(self, name: str, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return getattr(self.parts[name], method)(*args, **kwargs)

    def close(self) -> None:
        while self.parts:
            part = self.parts.popitem()[1]
            if hasattr(part, "close"):
                part.close()


class LocalWorkerGroup(WorkerGroup[Part]):
    """One copy of a part, in this process. Calls run at once."""

    size = 1

    def __init__(self, host: Host, name: str) -> None:
        self._host = host
        self._name = name

    def submit(self, rank: int, method: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Handle[Result]:
        return Handle(self._host.call(self._name, method.__name__, args, kwargs))

    def wait(self, handles: Sequence[Handle[Any]], count: int | None = None) -> list[int]:
        return list(range(len(handles)))

    def fetch(self, handles: Sequence[Handle[Result]]) -> list[Result]:
        return [handle.result for handle in handles]

    forward = fetch


class EmptyWorkerGroup(LocalWorkerGroup[Any]):
    """A role that the run does not need. A call on every rank does nothing."""

    size = 0

    def __init__(self) -> None:
        super().__init__(Host(), "")


class LocalPlacement(Placement):
    """Every role in this process."""

    def __init__(self) -> None:
        self._host = Host()

    def worker_group(
        self, role: str, name: str, factory: Callable[..., Result], /, *args: Any, **kwargs: Any
    ) -> WorkerGroup[Result]:
        self._host.build(name, factory, args, kwargs)
        return LocalWorkerGroup(self._host, name)

    def close(self) -> None:
        self._host.close()
