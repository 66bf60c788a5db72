"""Weights from the trainer's ranks to the engines, in bounded buckets. The driver passes only their addresses."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from vlrl.config import Config
from vlrl.errors import UserError, require_extra
from vlrl.models.files import buckets, checksum, write_tensors
from vlrl.placement.local import Parts
from vlrl.placement.transfer_gpu import IpcSender, NcclSender
from vlrl.protocols import Parcel, Team

# shared: the engine runs on the trainer's own tensors. memory: it has a copy in the same process.
Route = Literal["shared", "memory", "files", "ipc", "nccl"]
BUCKET_BYTES = 512 << 20
_CHECKSUM_ROWS = 4096  # at a time, since a GPU widens them to 64 bits first


def choose_route(config: Config, device_type: str) -> Route:
    rollout = config.rollout
    route = _default_route(config, device_type) if rollout.weight_transfer == "auto" else rollout.weight_transfer
    if route in ("ipc", "nccl") and device_type != "cuda":
        raise UserError(f"rollout.weight_transfer: {route} needs GPUs; on a CPU use auto or files")
    if route == "nccl":
        require_extra("vllm", "vllm", "sending weights over NCCL (rollout.weight_transfer: files does not)")
    return route


def _default_route(config: Config, device_type: str) -> Route:
    rollout = config.rollout
    if rollout.engine == "embedded" and rollout.colocate:
        return "shared" if config.train.backend == "torch" and config.train.ranks == 1 else "memory"
    if device_type != "cuda":
        return "files"
    if rollout.engine == "embedded":
        raise UserError("on GPUs of its own, the embedded engine needs rollout.weight_transfer: files; or use vllm")
    return "ipc" if rollout.on_trainer_devices else "nccl"


def matrix_checksum(matrix: Tensor) -> int:
    return sum(map(checksum, matrix.split(_CHECKSUM_ROWS)))


def merged(parcels: Sequence[Parcel]) -> Parcel:
    """Every rank's parcel as one, for all of an engine's workers. Only IPC takes more than rank 0's."""
    handles = {gpu: handle for parcel in parcels for gpu, handle in parcel.get("handles", {}).items()}
    return parcels[0] | {"handles": handles} if handles else parcels[0]


class WeightSender:
    """Lives beside each rank of the policy. All ranks gather every bucket."""

    def __init__(self, parts: Parts, route: Route, folder: Path) -> None:
        self._parts, self._route, self._folder = parts, route, folder.absolute()
        self._backend = parts["policy"]
        self._config: Config = self._backend.spec.config
        rank, worker_count = self._backend.rank, self._config.engine_replicas * self._config.rollout.parallel.tensor
        self._link: IpcSender | NcclSender | None = None
        if route == "ipc" and rank < worker_count:  # memory that is shared and never opened would never be freed
            self._link = IpcSender()
        elif route == "nccl" and rank == 0:
            self._link = NcclSender(worker_count)
        self._parcels: Iterator[Parcel] = iter(())
        self._checksums: dict[str, int] = {}

    def begin(self, version: int) -> None:
        self.close()
        self._make_room()
        self._checksums = {}
        gathered = enumerate(buckets(self._weights(), BUCKET_BYTES))
        self._parcels = (self._send(bucket, f"version-{version}-{number:04d}") for number, bucket in gathered)

    def next_parcel(self) -> Parcel | None:
        """The engines have taken the one before."""
        if self._link:
            self._link.settle()
        if (parcel := next(self._parcels, None)) is None:
            self._make_room()
        return parcel

    def checksums(self) -> dict[str, int]:
        return self._checksums

    def close(self) -> None:
        if self._backend.rank == 0:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _make_room(self) -> None:
        if self._config.beside_vllm:  # it is about to wake, and cannot use what this process has cached
            torch.cuda.empty_cache()

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        tied = self._backend.family.config.tie_word_embeddings
        for name, tensor in self._backend.weights():
            if tensor.ndim == 2 and self._backend.rank == 0:
                self._checksums[name] = matrix_checksum(tensor)
            yield name, tensor
            if tied and name.endswith("embed_tokens.weight"):
                yield "lm_head.weight", tensor.clone()  # vLLM may hold a tied head as a tensor of its own

    def _send(self, bucket: dict[str, Tensor], label: str) -> Parcel:
        if self._route == "memory":
            if "engine" in self._parts:
                self._parts["engine"].receive([{"tensors": bucket}])
            return {}
        if self._route != "files":
            return {"label": label, **(self._link.send(bucket) if self._link else {})}
        path = self._folder / f"{label}.safetensors"
        if self._backend.rank == 0:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_tensors(bucket, path)
        return {"label": label, "path": str(path)}


class WeightSync:
    """The driver's side. It also offloads the trainer, in the order that leaves the engines the most room."""

    def __init__(self, config: Config, route: Route, policy: Team, senders: Team) -> None:
        self._route, self._policy, self._senders = route, policy, senders
        self._offload, self._workers_per_engine = config.train_offload, config.rollout.parallel.tensor

    def push(self, engines: Team, version: int) -> None:
        if self._offload != "none":
            self._policy.call("offload_optimizer")
        if self._route != "shared":
            self._senders.call("begin", version)
        engines.call("begin_update")
        checksums = {}
        if self._route != "shared":
            while (parcels := self._senders.call("next_parcel"))[0] is not None:
                if self._route != "memory":
                    ranks = range(engines.size)
                    engines.fetch([engines.submit(rank, "receive", self._addressed(parcels, rank)) for rank in ranks])
            checksums = self._senders.call("checksums")[0]
        engines.call("finish_update", version, checksums)
        if self._offload == "all" and self._route != "shared":
            self._policy.call("offload_weights")

    def _addressed(self, parcels: list[Parcel], replica: int) -> list[Parcel]:
        """Under NCCL, each replica is told where its workers stand in the group."""
        if self._route != "nccl":
            return parcels
        return [parcels[0] | {"group": parcels[0]["group"] | {"rank_offset": 1 + replica * self._workers_per_engine}}]
