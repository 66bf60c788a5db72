"""Two seams: the engine that generates completions, and the place where a component runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, NotRequired, ParamSpec, Protocol, TypedDict, TypeVar

from vlrl.types import Group, Request, Sampling

POLL_SECONDS = 0.25  # This is also how long a sync, a new request or a stop may wait for an engine.
Component = TypeVar("Component", covariant=True)
Returned = TypeVar("Returned")
P = ParamSpec("P")


class BucketLayout(TypedDict):
    """The tensors of a bucket of weights, in the terms of vLLM's update requests."""

    names: list[str]
    dtype_names: list[str]
    shapes: list[list[int]]


class NcclGroup(TypedDict):
    """How vLLM's workers join the trainer's NCCL group."""

    master_address: str
    master_port: int
    world_size: int
    rank_offset: NotRequired[int]
    """The rank of the receiving replica's first worker."""


class BucketHandle(TypedDict, total=False):
    """Says where one bucket of weights can be read. On every route but `memory`, it is plain JSON."""

    label: str
    """Names the bucket, so that an engine can recognise a request that is retried."""
    tensors: Mapping[str, Any]
    """On the `memory` route, the tensors themselves."""
    path: str
    """On the `files` route, the safetensors file."""
    layout: BucketLayout
    """On the `ipc` and `nccl` routes, the tensors that the bucket holds."""
    bytes: int
    """On the `ipc` route, the size of the shared memory."""
    handles: dict[str, list[Any]]
    """On the `ipc` route, CUDA's handle to that memory, by the GPU's UUID."""
    group: NcclGroup
    """On the `nccl` route, the group in which the bucket is broadcast."""


class EngineControl(Protocol):
    """The calls to an engine that return nothing."""

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> None:
        """Queue requests, also while others run. No two unfinished requests may have the same slot.

        A completion follows the prompt and the request's history, and holds only the new tokens.
        """

    def abort(self) -> None:
        """Drop every unfinished request."""

    def sleep(self) -> None:
        """Give the device's memory to the trainer. Weights may be lost, so an update follows before `wake`."""

    def begin_update(self) -> None:
        """Unfinished requests pause until `wake`. They go on with the new weights, and keep their first version."""

    def receive(self, bucket_handles: Sequence[BucketHandle]) -> None:
        """Take one bucket of weights, given each trainer rank's handle to it."""

    def finish_update(self, version: int, checksums: Mapping[str, int]) -> None:
        """Raise RunError unless the weights match `checksums`. Later requests reuse nothing from the old ones."""

    def wake(self) -> None: ...

    def close(self) -> None: ...


class Engine(EngineControl, Protocol):
    """One replica of the generating model. It starts awake, at version 0, and one thread calls it at a time."""

    def poll(self) -> list[Group]:
        """Generate until some groups have finished, or for about `POLL_SECONDS`."""


@dataclass(frozen=True)
class Handle(Generic[Returned]):
    """A call that has started. On Ray both fields are object references, and the result stays where it was made."""

    result: Any
    receipt: Any = None
    """It becomes ready when the result does, so the driver can wait for a call without fetching its result."""


class WorkerGroup(Protocol[Component]):
    """The copies of one component, one per rank: in this process, or in Ray actors.

    A method is named as in `workers.call(Backend.step, rate)`, so that mypy checks it. Each copy runs its override.
    """

    size: int

    def submit(
        self, rank: int, method: Callable[Concatenate[Component, P], Returned], /, *args: P.args, **kwargs: P.kwargs
    ) -> Handle[Returned]:
        """Start a call."""

    def wait(self, handles: Sequence[Handle[Any]], count: int | None = None) -> list[int]:
        """Block until `count` calls (by default all) have ended, and give their indices. Any failure raises at once."""

    def fetch(self, handles: Sequence[Handle[Returned]]) -> list[Returned]: ...

    def forward(self, handles: Sequence[Handle[Returned]]) -> list[Returned]:
        """Wait for results that the driver only passes on. Only a later call to a worker group can read them."""

    def call(
        self, method: Callable[Concatenate[Component, P], Returned], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[Returned]:
        """Make the same call on every rank, and return their results."""
        return self.fetch([self.submit(rank, method, *args, **kwargs) for rank in range(self.size)])


Components = dict[str, Any]
"""What one process holds, by name: `policy`, `reference`, `teacher`, `sender` or `engine`."""


class Placement(Protocol):
    """Where components run: in this process, or on Ray."""

    def worker_group(
        self,
        role: str,
        name: str,
        factory: Callable[Concatenate[Components, P], Returned],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> WorkerGroup[Returned]:
        """Build the component `name` in each process of `role`. The factory is given those that are already there."""
