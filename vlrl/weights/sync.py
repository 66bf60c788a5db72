"""Weights from the trainer's ranks to the engines, in bounded buckets. The driver passes only their addresses."""

from collections.abc import Sequence
from typing import Protocol

from vlrl.config import Config
from vlrl.errors import RunError
from vlrl.protocols import BucketHandle, EngineControl, WorkerGroup
from vlrl.weights.routes import Route
from vlrl.weights.sender import WeightSender


class Offloading(Protocol):
    """What a sync needs of the training backend."""

    def offload_optimizer(self) -> None: ...

    def offload_weights(self) -> None: ...


def merged(bucket_handles: Sequence[BucketHandle]) -> BucketHandle:
    """One handle for all of an engine's workers. Only under IPC does it get several."""
    handles = {
        gpu: handle for bucket_handle in bucket_handles for gpu, handle in bucket_handle.get("handles", {}).items()
    }
    return bucket_handles[0] | {"handles": handles} if handles else bucket_handles[0]


class WeightSync:
    """The driver's side. It also offloads the trainer, in the order that leaves the engines the most room."""

    def __init__(
        self, config: Config, route: Route, policy: WorkerGroup[Offloading], senders: WorkerGroup[WeightSender]
    ) -> None:
        self._route = route
        self._policy = policy
        self._senders = senders
        self._offload = config.policy_role.offload
        self._workers_per_engine = config.engine_role.devices_per_replica

    def push(self, engines: WorkerGroup[EngineControl], version: int) -> None:
        if self._offload != "none":
            self._policy.call(Offloading.offload_optimizer)
        if self._route != "shared":
            self._senders.call(WeightSender.begin, version)
        engines.call(EngineControl.begin_update)
        checksums = {}
        if self._route != "shared":
            while bucket_handles := [
                bucket_handle
                for bucket_handle in self._senders.call(WeightSender.next_bucket)
                if bucket_handle is not None
            ]:
                if self._route != "memory":
                    self._deliver(engines, bucket_handles)
            checksums = self._senders.call(WeightSender.checksums)[0]
        engines.call(EngineControl.finish_update, version, checksums)
        if self._offload == "all" and self._route != "shared":
            self._policy.call(Offloading.offload_weights)

    def _deliver(self, engines: WorkerGroup[EngineControl], bucket_handles: list[BucketHandle]) -> None:
        try:
            engines.fetch(
                [
                    engines.submit(i, EngineControl.receive, self._addressed(bucket_handles, i))
                    for i in range(engines.size)
                ]
            )
        except RunError:
            self._senders.call(WeightSender.raise_for_failure)  # which the engines would see only as silence
            raise

    def _addressed(self, bucket_handles: list[BucketHandle], replica: int) -> list[BucketHandle]:
        """Under IPC, a replica gets those of the ranks on its GPUs. Under NCCL, it is told its place in the group."""
        first_worker = replica * self._workers_per_engine
        if self._route == "ipc":
            return bucket_handles[first_worker : first_worker + self._workers_per_engine]
        if self._route == "nccl":
            return [bucket_handles[0] | {"group": bucket_handles[0]["group"] | {"rank_offset": 1 + first_worker}}]
        return bucket_handles[:1]
