"""How a transformer layer is run: compiled or not, and with which activation checkpointing.

In vlrl's own forward pass, a layer is cut in two where tokens see one another. The halves see only a count of
tokens, so each compiles once for all layers and lengths, and what mixes the tokens between them can work on a pack or
on a cache. A family chooses each decoder layer's `Mixer` and MLP.
"""

import threading
from collections.abc import Callable, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Mix = Callable[[Tensor, Tensor, Tensor], Tensor]  # This is attention or a recurrence, over a pack or a cache.
Mlp = Callable[[Any, Tensor], Tensor]  # This runs a layer's `mlp` module.
Fuser = Callable[[Callable[..., Any]], Callable[..., Any]]


class Mixer(NamedTuple):
    """A kind of token mixer, as the work on either side of its `Mix`."""

    before: Callable[..., Sequence[Tensor]]
    """Takes the layer, the hidden states and the rotation. Returns the three inputs of the mix, and then any gate."""
    after: Callable[..., Tensor]
    """Takes the layer, the mix's output and any gate. Returns what is added to the hidden states."""


_compile_once = cache(partial(torch.compile, dynamic=True))
_this_thread = threading.local()


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    if not hasattr(_this_thread, "configured"):  # Torch keeps these settings for each thread.
        from torch._dynamo import config
        from torch.fx.experimental import _config as shapes

        # Variants add up (gradients on or off, frozen or not, strides), and past the limit torch stops compiling.
        config.recompile_limit = 64
        shapes.use_duck_shape = False  # Otherwise sizes that are equal at first would have to stay equal.
        _this_thread.configured = True
    return _compile_once(function)


@dataclass(frozen=True)
class LayerRunner:
    """How layers are run: with which activation checkpointing, and whether through `torch.compile`."""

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
        mix: Mix,
    ) -> Tensor:
        def whole(hidden: Tensor) -> Tensor:
            first, second, third, *gate = self.fused(before)(layer, hidden, *rotation)
            mixed = self.mixed(mix, first, second, third)
            return self.fused(after)(layer, hidden, mixed, *gate)

        if self.recompute == "full":
            return _recomputed(whole, hidden)
        return whole(hidden)

    def mixed(self, mix: Mix, *inputs: Tensor) -> Tensor:
        """Selective recomputation covers just this step of a layer."""
        if self.recompute == "selective":
            return _recomputed(mix, *inputs)
        return mix(*inputs)

    def adopt(self, layer: nn.Module) -> None:
        """Apply these settings to a layer that keeps transformers' own forward pass.

        Its attention cannot be compiled along with the rest, so its MLP and its norms are compiled one by one.
        """
        if self.compile:
            for part in layer.modules():
                if type(part).__name__.endswith(("MLP", "RMSNorm")):
                    part.forward = partial(_compiled_forward, part)
        if self.recompute == "full":
            layer.forward = partial(_recomputed, layer.forward)

    def decoder_forward(self, layer: nn.Module, mixer: Mixer, mlp: Mlp) -> Callable[..., Tensor]:
        """Takes the hidden states, the rotation and a `Mix`."""
        return partial(self.run, mixer.before, _second_half(mixer, mlp), layer)


@cache
def _second_half(mixer: Mixer, mlp: Mlp) -> Callable[..., Tensor]:
    def second_half(layer: Any, hidden: Tensor, *mixed: Tensor) -> Tensor:
        hidden = hidden + mixer.after(layer, *mixed)
        return hidden + mlp(layer.mlp, layer.post_attention_layernorm(hidden))

    return second_half


def _recomputed(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Keep nothing for the backward pass, which calls the function again."""
    if not torch.is_grad_enabled():
        return function(*arguments, **keywords)
    context = copy_context()  # It holds the pass's attention function, which the second call needs too.

    def in_context(*inputs: Any) -> Any:
        return context.copy().run(function, *inputs, **keywords)

    return checkpoint(in_context, *arguments, use_reentrant=False, preserve_rng_state=False)


def _compiled_forward(module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    return compiled(type(module).forward)(module, *arguments, **keywords)


def layer_stack(module: nn.Module) -> list[nn.Module]:
    """The layers of a decoder or a tower: its largest list of modules. It is empty if there is none."""
    stacks = [part for part in module.modules() if isinstance(part, nn.ModuleList)]
    return list(max(stacks, key=_weight_count, default=[]))


def _weight_count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    quarter_turn = torch.cat([-second, first], dim=-1)
    rotated = heads * cos[:, None] + quarter_turn * sin[:, None]
    return rotated.to(heads.dtype)


def _before_attention(layer: Any, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    attention = layer.self_attn
    normed = layer.input_layernorm(hidden)
    by_head = (-1, attention.head_dim)
    query = attention.q_proj(normed).unflatten(1, by_head)
    key = attention.k_proj(normed).unflatten(1, by_head)
    value = attention.v_proj(normed).unflatten(1, by_head)
    if hasattr(attention, "q_norm"):
        query = attention.q_norm(query)
        key = attention.k_norm(key)
    return rotate(query, cos, sin), rotate(key, cos, sin), value


def _after_attention(layer: Any, attended: Tensor) -> Tensor:
    return layer.self_attn.o_proj(attended.flatten(1))


ATTENTION = Mixer(_before_attention, _after_attention)


def dense_mlp(mlp: Any, hidden: Tensor) -> Tensor:
    return mlp(hidden)
