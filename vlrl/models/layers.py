"""One forward pass for a transformer layer, over transformers' own modules.

A layer is cut in two around its attention. The halves see only a count of tokens, so each compiles once for all
layers and lengths, and the attention between them can be the packed one or a cache.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


_compile_once = cache(partial(torch.compile, dynamic=True))
_this_thread = threading.local()


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    if not hasattr(_this_thread, "configured"):  # torch keeps these settings by thread
        from torch._dynamo import config
        from torch.fx.experimental import _config as shapes

        # Variants add up (gradients on or off, frozen or not, strides), and past the limit torch stops compiling.
        config.recompile_limit = 64
        shapes.use_duck_shape = False  # or sizes that happen to be equal at first must stay equal
        _this_thread.configured = True
    return _compile_once(function)


@dataclass(frozen=True)
class LayerRunner:
    recompute: Literal["none", "selective", "full"] = "none"
    compile: bool = False

    def fused(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return compiled(function) if self.compile else function

    def run(
        self,
        before: Callable[..., Sequence[Tensor]],
        after: Callable[..., Tensor],
        layer: nn.Module,
        hidden: Tensor,
        rotation: Sequence[Tensor],
        attention: Attention,
    ) -> Tensor:
        recompute = self.recompute if torch.is_grad_enabled() else "none"

        def whole(hidden: Tensor) -> Tensor:
            heads = self.fused(before)(layer, hidden, *rotation)
            attended = _recomputed(attention, *heads) if recompute == "selective" else attention(*heads)
            return self.fused(after)(layer, hidden, attended)

        return _recomputed(whole, hidden) if recompute == "full" else whole(hidden)

    def run_decoder_layer(
        self, layer: nn.Module, hidden: Tensor, rotation: Sequence[Tensor], attention: Attention
    ) -> Tensor:
        return self.run(_before_attention, _after_attention, layer, hidden, rotation, attention)


def _recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return (heads * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]).to(heads.dtype)


def _before_attention(layer: Any, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    attention, normed = layer.self_attn, layer.input_layernorm(hidden)
    query, key, value = (
        project(normed).unflatten(1, (-1, attention.head_dim))
        for project in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query), attention.k_norm(key)
    return rotate(query, cos, sin), rotate(key, cos, sin), value


def _after_attention(layer: Any, hidden: Tensor, attended: Tensor) -> Tensor:
    hidden = hidden + layer.self_attn.o_proj(attended.flatten(1))
    return hidden + layer.mlp(layer.post_attention_layernorm(hidden))
