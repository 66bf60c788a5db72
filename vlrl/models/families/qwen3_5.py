"""Qwen3.5, dense and with experts: gated DeltaNet in three layers of four, gated attention, and Qwen3-VL's tower."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vlrl.models.experts import has_experts, routed_mlp
from vlrl.models.families.qwen3_vl import Qwen3VL
from vlrl.models.layers import Mixer, Mlp, dense_mlp, rotate
from vlrl.models.own_pass import OwnLayers


class _Decoder(OwnLayers):
    """The language model, which is the same with a vision tower and without."""

    runs_on_megatron = False
    rotates_by_axis = True
    normalises_heads = True

    def mixer(self, layer: nn.Module) -> Mixer:
        return _DELTA_NET if hasattr(layer, "linear_attn") else _GATED_ATTENTION

    def mlp(self, layer: nn.Module) -> Mlp:
        return _with_shared_expert if has_experts(layer) else dense_mlp


class Qwen35(_Decoder, Qwen3VL):
    """It takes images and clips as Qwen3-VL does, but has no DeepStack."""

    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5", "qwen3_5_moe")

    @property
    def feature_depth(self) -> int:
        return 1


class Qwen35Text(_Decoder):
    """The language model alone, whose files may keep the names that it has beside a tower."""

    model_types = ("qwen3_5_text", "qwen3_5_moe_text")

    def module_name(self, stored_name: str) -> str:
        return super().module_name(stored_name).replace("model.language_model.", "model.", 1)


def _before_attention(layer: Any, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """The query's projection also gives a gate, which scales the result of attention."""
    attention = layer.self_attn
    normed = layer.input_layernorm(hidden)
    query, gate = attention.q_proj(normed).unflatten(1, (-1, 2, attention.head_dim)).unbind(2)
    key = attention.k_proj(normed).unflatten(1, (-1, attention.head_dim))
    value = attention.v_proj(normed).unflatten(1, (-1, attention.head_dim))
    query = _rotate_start(attention.q_norm(query), cos, sin)
    key = _rotate_start(attention.k_norm(key), cos, sin)
    return query, key, value, gate


def _rotate_start(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Only the first part of each head carries a position."""
    rotated_size = cos.shape[1]
    start, rest = heads.split([rotated_size, heads.shape[2] - rotated_size], 2)
    return torch.cat([rotate(start, cos, sin), rest], 2)


def _after_attention(layer: Any, attended: Tensor, gate: Tensor) -> Tensor:
    return layer.self_attn.o_proj((attended * gate.sigmoid()).flatten(1))


def _before_recurrence(layer: Any, hidden: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
    mixer = layer.linear_attn
    normed = layer.input_layernorm(hidden)
    log_decay = -mixer.A_log.float().exp() * F.softplus(mixer.in_proj_a(normed).float() + mixer.dt_bias)
    write_strength = mixer.in_proj_b(normed).sigmoid()
    gate = mixer.in_proj_z(normed)
    return mixer.in_proj_qkv(normed), log_decay, write_strength, gate


def _after_recurrence(layer: Any, recalled: Tensor, gate: Tensor) -> Tensor:
    mixer = layer.linear_attn
    return mixer.out_proj(mixer.norm(recalled, gate.view_as(recalled)).flatten(1))


def _with_shared_expert(mlp: Any, hidden: Tensor) -> Tensor:
    """Every token also passes through one shared expert, as far as a gate lets it."""
    routed = routed_mlp(mlp, hidden)
    shared = mlp.shared_expert_gate(hidden).sigmoid() * mlp.shared_expert(hidden)
    return routed + shared


_GATED_ATTENTION = Mixer(_before_attention, _after_attention)
_DELTA_NET = Mixer(_before_recurrence, _after_recurrence)
