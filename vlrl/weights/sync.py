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
    """Make one handle for all of an engine's workers. An engine is given several only under IPC."""
    by_gpu = {}
    for bucket_handle in bucket_handles:
        by_gpu.update(bucket_handle.get("handles", {}))
    if not by_gpu:
        return bucket_handles[0]
    return bucket_handles[0] | {"handles": by_gpu}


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
        if self._route == "shared":  # The engines already run on the new weights.
            engines.call(EngineControl.begin_update)
            engines.call(EngineControl.finish_update, version, {})
            return
        self._senders.call(WeightSender.begin, version)
        engines.call(EngineControl.begin_update)
        self._send_buckets(engines)
        checksums = self._senders.call(WeightSender.checksums)[0]
        engines.call(EngineControl.finish_update, version, checksums)
        if self._offload == "all":
            self._policy.call(Offloading.offload_weights)

    def _send_buckets(self, engines: WorkerGroup[EngineControl]) -> None:
        while True:
            by_rank = self._senders.call(WeightSender.next_bucket)
            bucket_handles = [bucket_handle for bucket_handle in by_rank if bucket_handle is not None]
            if not bucket_handles:
                return
            if self._route != "memory":  # On that route, each sender has handed its bucket over itself.
                self._deliver(engines, bucket_handles)

    def _deliver(self, engines: WorkerGroup[EngineControl], bucket_handles: list[BucketHandle]) -> None:
        try:
            calls = []
            for replica in range(engines.size):
                calls.append(engines.submit(replica, EngineControl.receive, self._addressed(bucket_handles, replica)))
            engines.fetch(calls)
        except RunError:
            self._senders.call(WeightSender.raise_for_failure)  # The engines would see a sender's failure as silence.
            raise

    def _addressed(self, bucket_handles: list[BucketHandle], replica: int) -> list[BucketHandle]:
        """Under IPC, a replica gets those of the ranks on its GPUs. Under NCCL, it is told its place in the group."""
        first_worker = replica * self._workers_per_engine
        if self._route == "ipc":
            return bucket_handles[first_worker : first_worker + self._workers_per_engine]
        from_rank_0 = bucket_handles[0]
        if self._route == "nccl":
            group = from_rank_0["group"] | {"rank_offset": 1 + first_worker}
            return [from_rank_0 | {"group": group}]
        return [from_rank_0]
