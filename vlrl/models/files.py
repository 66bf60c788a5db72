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
from vlrl.models.expert_layouts import ExpertPlace, are_transposed, is_fused, place_in_fused

NamedTensors = Iterable[tuple[str, torch.Tensor]]
SHARD_BYTES = 2 << 30
INDEX_NAME = "model.safetensors.index.json"


def read_json(path: Path) -> dict[str, Any]:
    """Read one of a model's JSON files. The result is empty if the model has no such file."""
    try:
        return json.loads(path.read_text("utf-8-sig")) if path.is_file() else {}
    except ValueError as error:
        raise UserError(f"{path}: not valid JSON: {error}") from error


class _StoredTensor(NamedTuple):
    """One tensor in a file."""

    path: Path
    name: str
    shape: list[int]
    is_float32: bool
    place: ExpertPlace | None
    """Where it lies in the tensor of all the layer's experts, if it is one expert's matrix."""

    def read(self, index: tuple[slice, ...] = ()) -> torch.Tensor:
        with safe_open(self.path, "pt") as file:
            return file.get_slice(self.name)[index] if index else file.get_tensor(self.name)


def _tensors_in(path: Path) -> list[_StoredTensor]:
    """Read the header of one file."""
    tensors = []
    try:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                header = file.get_slice(name)
                is_float32 = header.get_dtype() == "F32"
                tensors.append(_StoredTensor(path, name, header.get_shape(), is_float32, place_in_fused(name)))
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path}: cannot be read as safetensors weights: {error}") from error
    return tensors


class StoredWeights:
    """A folder's weights, with the names and shapes of transformers' modules. Only what is asked for gets read."""

    def __init__(self, folder: Path, module_name: Callable[[str], str]) -> None:
        self._folder = folder
        self._unused: dict[str, torch.Tensor] = {}
        self._float32_vectors: dict[str, torch.Tensor] = {}
        # Each weight is one stored tensor, except for experts that are stored one by one.
        self._pieces: dict[str, list[_StoredTensor]] = {}
        shards = set(read_json(folder / INDEX_NAME).get("weight_map", {}).values()) or {"model.safetensors"}
        self._tensors = [tensor for shard in sorted(shards) for tensor in _tensors_in(folder / shard)]
        for tensor in self._tensors:
            self._pieces.setdefault(module_name(tensor.name), []).append(tensor)
        for pieces in self._pieces.values():
            pieces.sort(key=lambda piece: piece.place or ())
        self.count = sum(math.prod(tensor.shape) for tensor in self._tensors)  # This is the number of parameters.
        self.transposes_experts = are_transposed({name: pieces[0].shape for name, pieces in self._pieces.items()})

    def __iter__(self) -> Iterator[str]:
        return iter(self._pieces)

    def stored_names(self) -> dict[str, str]:
        """Each weight's name in the files. Experts are left out, since they may be stored in many pieces."""
        return {name: pieces[0].name for name, pieces in self._pieces.items() if not is_fused(name)}

    def shape(self, name: str) -> list[int]:
        pieces = self._pieces[name]
        first = pieces[0]
        if first.place:  # If a matrix is missing, this gives a shape that no config calls for.
            expert_count = len({piece.place.expert for piece in pieces if piece.place})
            row_count = sum(piece.shape[0] for piece in pieces)
            return [expert_count, row_count // expert_count, *first.shape[1:]]
        if self.transposes_experts and is_fused(name):
            expert_count, width, row_count = first.shape
            return [expert_count, row_count, width]
        return first.shape

    def read(self, name: str, shape: Sequence[int], index: tuple[slice, ...] = (slice(None),)) -> torch.Tensor:
        """Read a weight, or the slice `index` of it. Experts can be sliced only along their first axis."""
        if name not in self._pieces:
            raise UserError(f"{self._folder}: the weights lack {name}, which config.json calls for")
        pieces = self._pieces[name]
        first = pieces[0]
        stored_shape = self.shape(name)
        if stored_shape != list(shape):
            raise UserError(f"{first.path}: {first.name} is {stored_shape}, but config.json calls for {list(shape)}")
        if first.place:
            experts = range(shape[0])[index[0]]
            matrices = [piece.read() for piece in pieces if piece.place and piece.place.expert in experts]
            return torch.cat(matrices).view(len(experts), *shape[1:])
        if self.transposes_experts and is_fused(name):
            return first.read(index).mT
        return first.read(index)

    def hold_unused(self, used_names: Iterable[str]) -> None:
        """Read what the model does not hold but its export needs, so that `in_this_layout` needs no folder."""
        for name in self._pieces.keys() - {*used_names, "lm_head.weight"}:
            for piece in self._pieces[name]:
                self._unused[piece.name] = piece.read().clone()
        # Some models are published in bfloat16 with a few vectors in float32, such as Qwen3.5's rates of decay.
        if not all(tensor.is_float32 for tensor in self._tensors if len(tensor.shape) > 1):
            for tensor in self._tensors:
                if tensor.is_float32 and len(tensor.shape) == 1:
                    self._float32_vectors[tensor.name] = tensor.read().clone()

    def in_this_layout(self, weights: NamedTensors, transpose_experts: bool = False) -> NamedTensors:
        """Yield a model's weights as this folder stores them, and then its tensors that the model does not use."""
        unwritten = dict(self._pieces)
        for name, tensor in weights:
            pieces = unwritten.pop(name)
            first = pieces[0]
            if first.place:
                matrices = tensor.flatten(0, 1).chunk(len(pieces))
                for piece, matrix in zip(pieces, matrices, strict=True):
                    yield piece.name, matrix.clone()
            elif is_fused(name) and (self.transposes_experts or transpose_experts):
                yield first.name, tensor.mT
            elif first.name in self._float32_vectors:
                yield first.name, _with_original_digits(tensor, self._float32_vectors[first.name])
            else:
                yield first.name, tensor
            if name.endswith("embed_tokens.weight"):
                embedding = tensor
        for name, pieces in unwritten.items():
            for piece in pieces:
                if name == "lm_head.weight":  # The head is tied to the embedding, but the folder stores both.
                    yield piece.name, embedding.clone()
                else:
                    yield piece.name, self._unused[piece.name]


def _with_original_digits(trained: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    """`trained` in float32. Each value that training has not moved gets back the digits that loading rounded away."""
    trained = trained.cpu()
    is_unchanged = original.to(trained.dtype) == trained
    return torch.where(is_unchanged, original, trained.float())


def buckets(weights: NamedTensors, max_bytes: int) -> Iterator[dict[str, torch.Tensor]]:
    """Group tensors into buckets of at most `max_bytes`. A larger tensor gets a bucket of its own."""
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
    except SafetensorError as error:  # A full disk arrives as this type.
        raise OSError(f"{path}: {error}") from error


def write_weights(weights: NamedTensors, folder: Path, shard_bytes: int = SHARD_BYTES) -> None:
    """Write shard by shard, so that memory holds one shard and not the model."""
    folder.mkdir(parents=True, exist_ok=True)
    shard_of: dict[str, str] = {}
    total_bytes = 0
    on_cpu = ((name, tensor.cpu()) for name, tensor in weights)
    for number, bucket in enumerate(buckets(on_cpu, shard_bytes), 1):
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
