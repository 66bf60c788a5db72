"""The trainer's side of a weight sync: gathering buckets, and putting each on its route."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import torch
from torch import Tensor

from vlrl.config import Config
from vlrl.models.expert_layouts import is_fused
from vlrl.models.files import buckets, write_tensors
from vlrl.protocols import BucketHandle, Components, EngineControl
from vlrl.weights.checksums import checksum
from vlrl.weights.gpu_routes import IpcSender, NcclSender
from vlrl.weights.routes import Route

BUCKET_BYTES = 512 << 20


class WeightSender:
    """Lives beside each rank of the policy. All ranks gather every bucket."""

    def __init__(self, components: Components, route: Route, folder: Path) -> None:
        self._components = components
        self._route = route
        self._folder = folder.absolute()
        self._backend = components["policy"]
        config: Config = self._backend.spec.config
        engine = config.engine_role
        self._engine = engine
        self._names = self._backend.spec.model.names_for_vllm() if engine.kind.takes_published_weights else {}
        rank = self._backend.rank
        self._link: IpcSender | NcclSender | None = None
        # Only ranks with an engine's worker on their GPU share memory, since what is never opened is never freed.
        if route == "ipc" and rank < engine.device_count:
            self._link = IpcSender()
        elif route == "nccl" and rank == 0:
            server_host = urlsplit(config.rollout.server.url).hostname if engine.kind.runs_in == "server" else None
            self._link = NcclSender(engine.device_count, server_host)
        self._bucket_handles: Iterator[BucketHandle] = iter(())
        self._checksums: dict[str, int] = {}

    def begin(self, version: int) -> None:
        self.close()
        self._make_room()
        self._checksums = {}
        gathered = enumerate(buckets(self._weights(), BUCKET_BYTES))
        self._bucket_handles = (self._send(bucket, f"version-{version}-{number:04d}") for number, bucket in gathered)

    def next_bucket(self) -> BucketHandle | None:
        """Send the next bucket, once the engines have taken the one before. After the last, this returns None."""
        if self._link:
            self._link.settle()
        bucket_handle = next(self._bucket_handles, None)
        if bucket_handle is None:
            self._make_room()
        return bucket_handle

    def raise_for_failure(self) -> None:
        if isinstance(self._link, NcclSender):
            self._link.raise_for_failure()

    def checksums(self) -> dict[str, int]:
        return self._checksums

    def close(self) -> None:
        if self._backend.rank == 0:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _make_room(self) -> None:
        if self._engine.takes_turns:  # The engine is about to wake, and cannot use what this process has cached.
            torch.cuda.empty_cache()

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        tied = self._backend.family.config.tie_word_embeddings
        transposes = self._backend.family.transposes_experts and self._engine.kind.takes_published_weights
        for name, tensor in self._backend.weights():
            sent_name = self._names.get(name, name)
            if self._backend.rank == 0:
                self._checksums[sent_name] = checksum(tensor)
            yield sent_name, tensor.mT if transposes and is_fused(name) else tensor
            if tied and name.endswith("embed_tokens.weight"):
                yield "lm_head.weight", tensor.clone()  # vLLM may hold a tied head as a tensor of its own.

    def _send(self, bucket: dict[str, Tensor], label: str) -> BucketHandle:
        if self._route == "memory":
            if "engine" in self._components:
                engine: EngineControl = self._components["engine"]
                engine.receive([{"tensors": bucket}])
            return {}
        if self._route == "files":
            path = self._folder / f"{label}.safetensors"
            if self._backend.rank == 0:
                self._folder.mkdir(parents=True, exist_ok=True)
                write_tensors(bucket, path)
            return {"label": label, "path": str(path)}
        if self._link:
            return self._link.send(bucket) | {"label": label}
        return {"label": label}  # This rank only helps to gather the bucket.
