"""The roles of a run, with every `auto` and every inherited value filled in."""

from dataclasses import dataclass
from typing import Literal

from vlrl.config.engines import ENGINES, EngineKind, Reservation
from vlrl.config.sections.base import Auto
from vlrl.config.sections.rollout import RolloutConfig
from vlrl.config.sections.training import BackendName, Parallel, ReferenceConfig, TrainConfig

Offload = Literal["none", "optimizer", "all"]


@dataclass(frozen=True, kw_only=True)
class EngineRole:
    """How the generating model runs."""

    kind: EngineKind
    replicas: int
    devices_per_replica: int
    on_trainer_devices: bool
    reservation: Reservation | None

    @classmethod
    def resolve(cls, rollout: RolloutConfig, train: TrainConfig) -> "EngineRole":
        kind = ENGINES[rollout.engine]
        on_trainer_devices = rollout.colocate and kind.runs_in != "server"
        if rollout.replicas != "auto":
            replicas = rollout.replicas
        elif on_trainer_devices:
            replicas = max(1, train.ranks // rollout.parallel.tensor)
        else:
            replicas = 1
        return cls(
            kind=kind,
            replicas=replicas,
            devices_per_replica=rollout.parallel.tensor,
            on_trainer_devices=on_trainer_devices,
            reservation=kind.reservation(rollout) if kind.reservation else None,
        )

    @property
    def device_count(self) -> int:
        return self.replicas * self.devices_per_replica

    @property
    def in_trainer_process(self) -> bool:
        return self.on_trainer_devices and self.kind.runs_in == "trainer"

    @property
    def takes_turns(self) -> bool:
        """Whether the engine and the trainer take turns at the same GPUs' memory, so that each must make room."""
        return self.on_trainer_devices and self.reservation is not None


@dataclass(frozen=True, kw_only=True)
class ModelRole:
    """How the policy runs, or how the models that only score tokens do: the reference and a teacher."""

    section: Literal["train", "reference"]
    """The section that has its keys, which messages name."""
    backend: BackendName
    ranks: int
    parallel: Parallel
    max_tokens_per_pack: int | Auto
    offload: Offload
    """What waits in host RAM while the role is idle."""

    @classmethod
    def of_policy(cls, train: TrainConfig, engine: EngineRole) -> "ModelRole":
        offload: Offload = "all" if engine.takes_turns else "none"
        if train.offload != "auto":
            offload = train.offload
        return cls(
            section="train",
            backend=train.backend,
            ranks=train.ranks,
            parallel=train.parallel,
            max_tokens_per_pack=train.max_tokens_per_pack,
            offload=offload,
        )

    @classmethod
    def of_reference(cls, reference: ReferenceConfig, train: TrainConfig, engine: EngineRole) -> "ModelRole":
        backend = reference.backend or train.backend
        inherited_parallel = train.parallel if backend == "megatron" else Parallel()
        offload: Offload = "all" if engine.takes_turns and reference.colocate else "none"
        if reference.offload != "auto":
            offload = reference.offload
        return cls(
            section="reference",
            backend=backend,
            ranks=reference.ranks or train.ranks,
            parallel=reference.parallel or inherited_parallel,
            max_tokens_per_pack=reference.max_tokens_per_pack or train.max_tokens_per_pack,
            offload=offload,
        )

    @property
    def offloads_weights(self) -> bool:
        return self.offload == "all"
