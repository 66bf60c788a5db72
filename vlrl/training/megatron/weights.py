"""Where each Hugging Face tensor lies among Megatron's fused and sharded weights, in both directions."""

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

    view: Tensor  # into Megatron's weight; its elements are in the Hugging Face tensor's order
    axis: int | None = None  # along which tensor-parallel ranks split the tensor


def shards(stage: Any, family: Family) -> Iterator[tuple[str, Shard]]:
    """This rank's, by Hugging Face name. Valid until the weights move, as they do when DDP wraps them."""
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
    gate, up = layer.mlp.linear_fc1.weight.chunk(2)  # each rank fuses its own halves
    found = {
        "input_layernorm.weight": Shard(layer.input_layernorm.weight),
        "post_attention_layernorm.weight": Shard(layer.pre_mlp_layernorm.weight),
        "self_attn.o_proj.weight": Shard(attention.linear_proj.weight, 1),
        "mlp.gate_proj.weight": Shard(gate, 0),
        "mlp.up_proj.weight": Shard(up, 0),
        "mlp.down_proj.weight": Shard(layer.mlp.linear_fc2.weight, 1),
    }
    # Megatron interleaves by key-value head: its queries, its key, its value.
    rows = [family.text.num_attention_heads // family.text.num_key_value_heads * size, size, size]
    for kind, fused in attention.linear_qkv.named_parameters():
        for letter, part in zip("qkv", fused.unflatten(0, (-1, sum(rows))).split(rows, dim=1), strict=True):
            found[f"self_attn.{letter}_proj.{kind}"] = Shard(part, 0)
    if layer.config.qk_layernorm:
        found["self_attn.q_norm.weight"] = Shard(attention.q_layernorm.weight)
        found["self_attn.k_norm.weight"] = Shard(attention.k_layernorm.weight)
    return found


def _shard_shape(shape: torch.Size, axis: int) -> list[int]:
    ranks = parallel_state.get_tensor_model_parallel_world_size()
    return [-(-side // ranks) if index == axis else side for index, side in enumerate(shape)]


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
        part = slice(rank * size, min(shape[shard.axis], (rank + 1) * size))
        found = stored.read(name, shape, (slice(None),) * shard.axis + (part,))
        padded[: len(found)] = found
        shard.view.copy_(padded.view_as(shard.view))
        # Megatron sets this flag only when it initialises a weight; the gradient's norm depends on it.
        (shard.view if shard.view._base is None else shard.view._base).tensor_model_parallel = True  # type: ignore[attr-defined]


@torch.no_grad()
def gather(stage: Any, family: Family, shapes: Mapping[str, torch.Size]) -> Iterator[tuple[str, Tensor]]:
    """Every tensor, whole, on every rank, one at a time."""
    local_shards = dict(shards(stage, family))
    like = next(stage.parameters())
    tensor_group = parallel_state.get_tensor_model_parallel_group()
    pipeline_group = parallel_state.get_pipeline_model_parallel_group()
    held: list[Any] = [list(local_shards)] * pipeline_group.size()
    if pipeline_group.size() > 1:
        dist.all_gather_object(held, list(local_shards), pipeline_group)
    owners = {name: rank for rank, names in enumerate(held) for name in names}
    for name, shape in shapes.items():
        if owners[name] != pipeline_group.rank():
            whole = like.new_empty(shape)
        elif (axis := local_shards[name].axis) is None or tensor_group.size() == 1:
            whole = local_shards[name].view.detach().reshape(shape)
        else:
            part = local_shards[name].view.reshape(_shard_shape(shape, axis)).contiguous()
            dist.all_gather(parts := [torch.empty_like(part) for _ in range(tensor_group.size())], part, tensor_group)
            whole = torch.cat(parts, axis)[: shape[0]]
        # A copy: a view would carry DDP's whole flat buffer into files and IPC handles.
        whole = whole.clone(memory_format=torch.contiguous_format)
        if pipeline_group.size() > 1:
            dist.broadcast(whole, group=pipeline_group, group_src=owners[name])
        yield name, whole
