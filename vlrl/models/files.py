"""Hugging Face model folders: reading parts of their weights, and writing new ones."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from vlrl.errors import UserError
from vlrl.models.expert_layouts import are_transposed, is_fused, place_in_fused

NamedTensors = Iterable[tuple[str, torch.Tensor]]
SHARD_BYTES = 2 << 30
INDEX_NAME = "model.safetensors.index.json"


def read_json(path: Path) -> dict[str, Any]:
    """A model's JSON file; empty if it has none."""
    try:
        return json.loads(path.read_text("utf-8-sig")) if path.is_file() else {}
    except ValueError as error:
        raise UserError(f"{path}: not valid JSON: {error}") from error


class _Stored(NamedTuple):
    """One tensor in a file."""

    place: tuple[int, int] | None  # if it is one expert's matrix, in the tensor of all experts
    path: Path
    name: str
    shape: list[int]

    def read(self, index: tuple[slice, ...] = ()) -> torch.Tensor:
        with safe_open(self.path, "pt") as file:
            return file.get_slice(self.name)[index] if index else file.get_tensor(self.name)


class StoredWeights:
    """A folder's tensors, with the names and shapes of transformers' modules. Only what is indexed gets read."""

    def __init__(self, folder: Path, module_name: Callable[[str], str]) -> None:
        self._folder = folder
        self._held: dict[str, torch.Tensor] = {}
        self._parts: dict[str, list[_Stored]] = {}
        shards = set(read_json(folder / INDEX_NAME).get("weight_map", {}).values()) or {"model.safetensors"}
        for path in (folder / shard for shard in sorted(shards)):
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118
                        part = _Stored(place_in_fused(name), path, name, file.get_slice(name).get_shape())
                        self._parts.setdefault(module_name(name), []).append(part)
            except (OSError, SafetensorError) as error:
                raise UserError(f"{path}: cannot be read as safetensors weights: {error}") from error
        for parts in self._parts.values():
            parts.sort(key=lambda part: part.place or ())
        self.count = sum(math.prod(part.shape) for parts in self._parts.values() for part in parts)  # single weights
        self.transposes_experts = are_transposed({name: parts[0].shape for name, parts in self._parts.items()})

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def shape(self, name: str) -> list[int]:
        first, *_ = parts = self._parts[name]
        if first.place:  # with a matrix missing, this is no shape that a config calls for
            experts = len({part.place[0] for part in parts if part.place})
            return [experts, sum(part.shape[0] for part in parts) // experts, *first.shape[1:]]
        return [first.shape[i] for i in (0, 2, 1)] if self.transposes_experts and is_fused(name) else first.shape

    def read(self, name: str, shape: Sequence[int], index: tuple[slice, ...] = (slice(None),)) -> torch.Tensor:
        """Experts can be indexed along their first axis only."""
        if name not in self._parts:
            raise UserError(f"{self._folder}: the weights lack {name}, which config.json calls for")
        first, *_ = parts = self._parts[name]
        if (found := self.shape(name)) != list(shape):
            raise UserError(f"{first.path}: {first.name} is {found}, but config.json calls for {list(shape)}")
        if first.place:
            experts = range(shape[0])[index[0]]
            matrices = [part.read() for part in parts if part.place and part.place[0] in experts]
            return torch.cat(matrices).view(len(experts), *shape[1:])
        return first.read(index).mT if self.transposes_experts and is_fused(name) else first.read(index)

    def hold_unused(self, used_names: Iterable[str]) -> None:
        """Read the tensors that the model does not use, so that `in_this_layout` no longer needs the folder."""
        unused_names = self._parts.keys() - {*used_names, "lm_head.weight"}
        self._held = {part.name: part.read().clone() for name in unused_names for part in self._parts[name]}

    def in_this_layout(self, weights: NamedTensors, transpose_experts: bool = False) -> NamedTensors:
        """A model's weights as this folder stores them, with its tensors that the model does not use."""
        unwritten = dict(self._parts)
        for name, tensor in weights:
            first, *_ = parts = unwritten.pop(name)
            if first.place:
                matrices = tensor.flatten(0, 1).chunk(len(parts))
                yield from ((part.name, matrix.clone()) for part, matrix in zip(parts, matrices, strict=True))
            else:
                transposed = is_fused(name) and (self.transposes_experts or transpose_experts)
                yield first.name, tensor.mT if transposed else tensor
            if name.endswith("embed_tokens.weight"):
                embedding = tensor
        for name, parts in unwritten.items():
            for part in parts:
                # A head that is left over is tied, and was stored all the same.
                yield part.name, embedding.clone() if name == "lm_head.weight" else self._held[part.name]


def buckets(weights: NamedTensors, max_bytes: int) -> Iterator[dict[str, torch.Tensor]]:
    """Runs of tensors, each run within `max_bytes` unless it is one larger tensor."""
    bucket: dict[str, torch.Tensor] = {}
    size_bytes = 0
    for name, tensor in weights:
        if bucket and size_bytes + tensor.nbytes > max_bytes:
            yield bucket
            bucket = {}
            size_bytes = 0
        bucket[name] = tensor
        size_bytes += tensor.nbytes
    if bucket:
        yield bucket


def write_tensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    try:
        save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:  # a full disk arrives as this type
        raise OSError(f"{path}: {error}") from error


def write_weights(weights: NamedTensors, folder: Path, shard_bytes: int = SHARD_BYTES) -> None:
    """Write shard by shard, so that memory holds one shard and not the model."""
    folder.mkdir(parents=True, exist_ok=True)
    shard_of: dict[str, str] = {}
    total_bytes = 0
    for number, bucket in enumerate(buckets(((name, tensor.cpu()) for name, tensor in weights), shard_bytes), 1):
        shard = f"model-{number:05d}.safetensors"
        write_tensors(bucket, folder / shard)
        shard_of |= dict.fromkeys(bucket, shard)
        total_bytes += sum(tensor.nbytes for tensor in bucket.values())
        bucket.clear()
    if len(set(shard_of.values())) == 1:
        (folder / shard).rename(folder / "model.safetensors")
    else:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": shard_of}
        (folder / INDEX_NAME).write_text(json.dumps(index, indent=1))
