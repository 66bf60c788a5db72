"""The two seams of the loop: where completions come from, and where a part runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, NotRequired, ParamSpec, Protocol, TypedDict, TypeVar

from vlrl.types import Group, Request, Sampling

POLL_SECONDS = 0.25  # also how long a sync, a new request or a stop may wait for an engine
Part = TypeVar("Part", covariant=True)
Result = TypeVar("Result")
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
    rank_offset: NotRequired[int]  # the rank of the receiving replica's first worker


class BucketHandle(TypedDict, total=False):
    """Says where one bucket of weights can be read. On every route but `memory`, it is plain JSON."""

    label: str  # the same in a retried request
    tensors: Mapping[str, Any]  # memory: the tensors themselves
    path: str  # files
    layout: BucketLayout  # ipc and nccl
    bytes: int  # ipc
    handles: dict[str, list[Any]]  # ipc: CUDA's handle, by the GPU's UUID
    group: NcclGroup  # nccl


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
class Handle(Generic[Result]):
    """A call that has started. On Ray both fields are object references, and the result stays where it was made."""

    result: Any
    receipt: Any = None  # ready, or failed, when the result is


class WorkerGroup(Protocol[Part]):
    """The copies of one part, one per rank: in this process, or in Ray actors.

    A method is named as in `workers.call(Backend.step, rate)`, so that mypy checks it. Each copy runs its override.
    """

    size: int

    def submit(
        self, rank: int, method: Callable[Concatenate[Part, P], Result], /, *args: P.args, **kwargs: P.kwargs
    ) -> Handle[Result]:
        """Start a call."""

    def wait(self, handles: Sequence[Handle[Any]], count: int | None = None) -> list[int]:
        """Block until `count` calls (by default all) have ended, and give their indices. Any failure raises at once."""

    def fetch(self, handles: Sequence[Handle[Result]]) -> list[Result]: ...

    def forward(self, handles: Sequence[Handle[Result]]) -> list[Result]:
        """Wait for results that the driver only passes on. Only a later call to a worker group can read them."""

    def call(
        self, method: Callable[Concatenate[Part, P], Result], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[Result]:
        """The same call on every rank."""
        return self.fetch([self.submit(rank, method, *args, **kwargs) for rank in range(self.size)])


Parts = dict[str, Any]  # those in one process, by name


class Placement(Protocol):
    """Where parts run: in this process, or on Ray."""

    def worker_group(
        self,
        role: str,
        name: str,
        factory: Callable[Concatenate[Parts, P], Result],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> WorkerGroup[Result]:
        """Build the part `name` in each process of `role`. `factory` first gets the parts that are already there."""
