"""Where each Hugging Face tensor lies among Megatron's fused and sharded weights, in both directions."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from vlrl.models.family import Family
from vlrl.models.files import StoredWeights


@dataclass(frozen=True)
class Shard:
    """This rank's part of one Hugging Face tensor."""

    view: Tensor
    """A view into Megatron's weight, whose elements are in the Hugging Face tensor's order."""
    axis: int | None = None
    """The axis along which the tensor-parallel ranks split the tensor. With None, each holds all of it."""


def shards(stage: Any, family: Family) -> Iterator[tuple[str, Shard]]:
    """This rank's shards, by Hugging Face name. They hold until the weights move, as they do when DDP wraps them."""
    gpt = stage.gpt
    decoder = family.decoder_name
    embedding = f"{decoder}.embed_tokens.weight"
    if gpt.pre_process:
        yield embedding, Shard(gpt.embedding.word_embeddings.weight, 0)
    if gpt.post_process:
        yield f"{decoder}.norm.weight", Shard(gpt.decoder.final_layernorm.weight)
        if gpt.output_layer.weight is not None:
            name = embedding if gpt.share_embeddings_and_output_weights else "lm_head.weight"
            yield name, Shard(gpt.output_layer.weight, 0)
    for name, tower in zip(family.vision_names, stage.towers, strict=False):
        yield from ((weight_name, Shard(weight)) for weight_name, weight in tower.named_parameters(name))
    for layer in gpt.decoder.layers:
        for name, shard in _layer_shards(layer, family).items():
            yield f"{decoder}.layers.{layer.layer_number - 1}.{name}", shard


def _layer_shards(layer: Any, family: Family) -> dict[str, Shard]:
    attention = layer.self_attention
    size = family.head_size
    gate, up = layer.mlp.linear_fc1.weight.chunk(2)  # Each rank fuses its own halves.
    by_name = {
        "input_layernorm.weight": Shard(layer.input_layernorm.weight),
        "post_attention_layernorm.weight": Shard(layer.pre_mlp_layernorm.weight),
        "self_attn.o_proj.weight": Shard(attention.linear_proj.weight, 1),
        "mlp.gate_proj.weight": Shard(gate, 0),
        "mlp.up_proj.weight": Shard(up, 0),
        "mlp.down_proj.weight": Shard(layer.mlp.linear_fc2.weight, 1),
    }
    # Megatron's fused matrix has a block for each key-value head, with that head's queries, its key and its value.
    queries_per_head = family.text.num_attention_heads // family.text.num_key_value_heads
    row_counts = [queries_per_head * size, size, size]
    for kind, fused in attention.linear_qkv.named_parameters():
        blocks = fused.unflatten(0, (-1, sum(row_counts)))
        for letter, rows in zip("qkv", blocks.split(row_counts, dim=1), strict=True):
            by_name[f"self_attn.{letter}_proj.{kind}"] = Shard(rows, 0)
    if layer.config.qk_layernorm:
        by_name["self_attn.q_norm.weight"] = Shard(attention.q_layernorm.weight)
        by_name["self_attn.k_norm.weight"] = Shard(attention.k_layernorm.weight)
    return by_name


def _shard_shape(shape: torch.Size, axis: int) -> list[int]:
    ranks = parallel_state.get_tensor_model_parallel_world_size()
    sides = list(shape)
    sides[axis] = math.ceil(shape[axis] / ranks)
    return sides


@torch.no_grad()
def load(stage: Any, family: Family, shapes: Mapping[str, torch.Size], stored: StoredWeights) -> None:
    """Each rank reads only its own slices. Rows that pad the vocabulary are zero."""
    rank = parallel_state.get_tensor_model_parallel_rank()
    for name, shard in shards(stage, family):
        shape = shapes[name]
        if shard.axis is None:
            shard.view.copy_(stored.read(name, shape))
            continue
        padded = torch.zeros(_shard_shape(shape, shard.axis), dtype=shard.view.dtype)
        size = padded.shape[shard.axis]
        index = [slice(None)] * (shard.axis + 1)
        index[shard.axis] = slice(rank * size, min(shape[shard.axis], (rank + 1) * size))
        own_slice = stored.read(name, shape, tuple(index))
        padded[: len(own_slice)] = own_slice
        shard.view.copy_(padded.view_as(shard.view))
        # Megatron sets this flag only when it initialises a weight, and the gradient's norm depends on it.
        weight: Any = shard.view if shard.view._base is None else shard.view._base
        weight.tensor_model_parallel = True


@torch.no_grad()
def gather(stage: Any, family: Family, shapes: Mapping[str, torch.Size]) -> Iterator[tuple[str, Tensor]]:
    """Yield every tensor, whole, on every rank, one at a time."""
    local_shards = dict(shards(stage, family))
    any_weight = next(stage.parameters())
    pipeline_group = parallel_state.get_pipeline_model_parallel_group()
    names_by_stage: list[Any] = [list(local_shards)] * pipeline_group.size()
    if pipeline_group.size() > 1:
        dist.all_gather_object(names_by_stage, list(local_shards), pipeline_group)
    owners = {name: rank for rank, names in enumerate(names_by_stage) for name in names}
    for name, shape in shapes.items():
        if owners[name] == pipeline_group.rank():
            # A view would carry DDP's whole flat buffer into files and IPC handles, so this makes a copy.
            whole = _joined(local_shards[name], shape).clone(memory_format=torch.contiguous_format)
        else:
            whole = any_weight.new_empty(shape)
        if pipeline_group.size() > 1:
            dist.broadcast(whole, group=pipeline_group, group_src=owners[name])
        yield name, whole


def _joined(shard: Shard, shape: torch.Size) -> Tensor:
    """Join this stage's tensor-parallel shards, without the rows that pad the vocabulary."""
    group = parallel_state.get_tensor_model_parallel_group()
    if shard.axis is None or group.size() == 1:
        return shard.view.detach().reshape(shape)
    own = shard.view.reshape(_shard_shape(shape, shard.axis)).contiguous()
    by_rank = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(by_rank, own, group)
    return torch.cat(by_rank, shard.axis)[: shape[0]]
