"""A host is a process that holds components by name. With one rank, the only host is this process."""

from collections.abc import Callable, Sequence
from typing import Any

from vlrl.protocols import Component, Components, Handle, Placement, Returned, WorkerGroup


class Host:
    """The components that live in one process."""

    def __init__(self) -> None:
        self.components: Components = {}

    def build(self, name: str, factory: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.components[name] = factory(self.components, *args, **kwargs)

    def call(self, name: str, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return getattr(self.components[name], method)(*args, **kwargs)

    def close(self) -> None:
        while self.components:
            _, component = self.components.popitem()  # The newest closes first.
            if hasattr(component, "close"):
                component.close()


class LocalWorkerGroup(WorkerGroup[Component]):
    """One copy of a component, in this process. Calls run at once."""

    size = 1

    def __init__(self, host: Host, name: str) -> None:
        self._host = host
        self._name = name

    def submit(self, rank: int, method: Callable[..., Returned], /, *args: Any, **kwargs: Any) -> Handle[Returned]:
        return Handle(self._host.call(self._name, method.__name__, args, kwargs))

    def wait(self, handles: Sequence[Handle[Any]], count: int | None = None) -> list[int]:
        return list(range(len(handles)))

    def fetch(self, handles: Sequence[Handle[Returned]]) -> list[Returned]:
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
        self, role: str, name: str, factory: Callable[..., Returned], /, *args: Any, **kwargs: Any
    ) -> WorkerGroup[Returned]:
        self._host.build(name, factory, args, kwargs)
        return LocalWorkerGroup(self._host, name)

    def close(self) -> None:
        self._host.close()
