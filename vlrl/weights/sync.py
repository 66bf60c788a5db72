"""Weights from the trainer's ranks to the engines, in bounded buckets. The driver passes only their addresses."""

from collections.abc import Sequence
from typing import Protocol

from vlrl.config import Config
from vlrl.errors import RunError
from vlrl.protocols import EngineControl, Parcel, Team
from vlrl.weights.routes import Route
from vlrl.weights.sender import WeightSender


class Offloading(Protocol):
    """What a sync needs of the training backend."""

    def offload_optimizer(self) -> None: ...

    def offload_weights(self) -> None: ...


def merged(parcels: Sequence[Parcel]) -> Parcel:
    """One parcel for all of an engine's workers. Only under IPC does it get several."""
    handles = {gpu: handle for parcel in parcels for gpu, handle in parcel.get("handles", {}).items()}
    return parcels[0] | {"handles": handles} if handles else parcels[0]


class WeightSync:
    """The driver's side. It also offloads the trainer, in the order that leaves the engines the most room."""

    def __init__(self, config: Config, route: Route, policy: Team[Offloading], senders: Team[WeightSender]) -> None:
        self._route = route
        self._policy = policy
        self._senders = senders
        self._offload = config.policy_role.offload
        self._workers_per_engine = config.engine_role.devices_per_replica

    def push(self, engines: Team[EngineControl], version: int) -> None:
        if self._offload != "none":
            self._policy.call(Offloading.offload_optimizer)
        if self._route != "shared":
            self._senders.call(WeightSender.begin, version)
        engines.call(EngineControl.begin_update)
        checksums = {}
        if self._route != "shared":
            while parcels := [parcel for parcel in self._senders.call(WeightSender.next_parcel) if parcel is not None]:
                if self._route != "memory":
                    self._deliver(engines, parcels)
            checksums = self._senders.call(WeightSender.checksums)[0]
        engines.call(EngineControl.finish_update, version, checksums)
        if self._offload == "all" and self._route != "shared":
            self._policy.call(Offloading.offload_weights)

    def _deliver(self, engines: Team[EngineControl], parcels: list[Parcel]) -> None:
        try:
            engines.fetch(
                [engines.submit(i, EngineControl.receive, self._addressed(parcels, i)) for i in range(engines.size)]
            )
        except RunError:
            self._senders.call(WeightSender.raise_for_failure)  # which the engines would see only as silence
            raise

    def _addressed(self, parcels: list[Parcel], replica: int) -> list[Parcel]:
        """Under IPC, a replica gets those of the ranks on its GPUs. Under NCCL, it is told its place in the group."""
        first_worker = replica * self._workers_per_engine
        if self._route == "ipc":
            return parcels[first_worker : first_worker + self._workers_per_engine]
        if self._route == "nccl":
            return [parcels[0] | {"group": parcels[0]["group"] | {"rank_offset": 1 + first_worker}}]
        return parcels[:1]
