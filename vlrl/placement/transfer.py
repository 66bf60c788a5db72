"""Weights from the trainer's ranks to the engines, in bounded buckets. The driver passes only their addresses."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from torch import Tensor

from vlrl.config import Config
from vlrl.errors import UserError
from vlrl.models.files import buckets, checksum, write_tensors
from vlrl.placement.local import Parts
from vlrl.protocols import Parcel, Team

# shared: the engine runs on the trainer's own tensors. memory: it has a copy in the same process.
Route = Literal["shared", "memory", "files", "ipc", "nccl"]
BUCKET_BYTES = 512 << 20
# One matrix of every layer of both towers, under a name that engines do not fuse with others.
_CHECKED_SUFFIXES = ("o_proj.weight", "attn.proj.weight", "out_proj.weight")


def choose_route(config: Config, device_type: str) -> Route:
    rollout = config.rollout
    if rollout.weight_transfer != "auto":
        if rollout.weight_transfer != "files" and device_type != "cuda":
            raise UserError(
                f"rollout.weight_transfer: {rollout.weight_transfer} needs GPUs; on a CPU use auto or files"
            )
        return rollout.weight_transfer
    if rollout.engine == "embedded" and rollout.colocate:
        return "shared" if config.train.backend == "torch" and config.train.ranks == 1 else "memory"
    if device_type != "cuda":
        return "files"
    if rollout.engine == "embedded":
        raise UserError("on GPUs of its own, the embedded engine needs rollout.weight_transfer: files; or use vllm")
    return "ipc" if rollout.on_trainer_devices else "nccl"


class WeightSender:
    """Lives beside each rank of the policy. All ranks gather every bucket."""

    def __init__(self, parts: Parts, route: Route, folder: Path) -> None:
        self._parts, self._route, self._folder = parts, route, folder
        self._backend = parts["policy"]
        self._parcels: Iterator[Parcel] = iter(())
        self._checksums: dict[str, int] = {}

    def begin(self, version: int) -> None:
        self.close()
        self._checksums = {}
        gathered = enumerate(buckets(self._weights(), BUCKET_BYTES))
        self._parcels = (self._send(bucket, f"version-{version}-{number:04d}") for number, bucket in gathered)

    def next_parcel(self) -> Parcel | None:
        return next(self._parcels, None)

    def checksums(self) -> dict[str, int]:
        return self._checksums

    def close(self) -> None:
        if self._backend.rank == 0:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        tied = self._backend.family.config.tie_word_embeddings
        for name, tensor in self._backend.weights():
            if name.endswith(_CHECKED_SUFFIXES) and self._backend.rank == 0:
                self._checksums[name] = checksum(tensor)
            yield name, tensor
            if tied and name.endswith("embed_tokens.weight"):
                yield "lm_head.weight", tensor.clone()  # vLLM may hold a tied head as a tensor of its own

    def _send(self, bucket: dict[str, Tensor], label: str) -> Parcel:
        if self._route == "memory":
            if "engine" in self._parts:
                self._parts["engine"].receive([{"tensors": bucket}])
            return {}
        path = self._folder / f"{label}.safetensors"
        if self._backend.rank == 0:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_tensors(bucket, path)
        return {"path": str(path)}


class WeightSync:
    """The driver's side. It also offloads the trainer, in the order that leaves the engines the most room."""

    def __init__(self, config: Config, route: Route, policy: Team, senders: Team) -> None:
        self._route, self._policy, self._senders = route, policy, senders
        self._offload = config.train_offload

    def push(self, engines: Team, version: int) -> None:
        if self._offload != "none":
            self._policy.call("offload_optimizer")
        engines.call("begin_update")
        checksums = {}
        if self._route != "shared":
            self._senders.call("begin", version)
            while (parcels := self._senders.call("next_parcel"))[0] is not None:
                if self._route != "memory":
                    engines.call("receive", parcels)
            checksums = self._senders.call("checksums")[0]
        engines.call("finish_update", version, checksums)
        if self._offload == "all" and self._route != "shared":
            self._policy.call("offload_weights")
