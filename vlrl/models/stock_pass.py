"""transformers' own forward pass over a pack, with only the attention function replaced.

Norms, rotations, embeddings by layer and shared keys all stay transformers' business. This is right for any model whose
tokens see one another through attention alone.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from vlrl.models.attention import AttentionLayer
from vlrl.models.family import Family
from vlrl.models.layers import LayerRunner, layer_stack
from vlrl.models.mixing import Mixing, SlotFeatures
from vlrl.models.probe import PROBE, ProbedLayer, probe

# No mask function is registered under this name, so transformers builds no masks.
_PACKED = "vlrl"
# transformers calls one global function, so each pass leaves its own here. Not every model hands arguments down.
_attend_in_this_pass: ContextVar[Callable[..., Tensor]] = ContextVar("attend_in_this_pass")


def _packed_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, None]:
    return _attend_in_this_pass.get()(module, query, key, value), None


transformers.AttentionInterface.register(_PACKED, _packed_attention)


class StockPass:
    """Runs an unmodified transformers model on a flat run of tokens."""

    def __init__(self, family: Family, model: Any, runner: LayerRunner) -> None:
        self._family = family
        self._model = model
        self._runner = runner
        self._decoder = model.get_submodule(family.decoder_name)
        self._layers: dict[nn.Module, ProbedLayer] = {}
        self.attention_layers: list[AttentionLayer] = family.attention_layers
        self.logit_cap: float | None = None
        self._logit_scale = 1.0
        for layer in layer_stack(self._decoder):
            runner.adopt(layer)

    def prepare(self) -> None:
        with self.attention_named(PROBE):
            probed = probe(self._family, self._model)
        self._layers = probed.layers
        self._logit_scale = probed.logit_scale
        self.logit_cap = probed.logit_cap
        self.attention_layers = [layer.shape for layer in self._layers.values()]
        self._decoder.config._attn_implementation = _PACKED

    @contextmanager
    def attention_named(self, implementation: str) -> Iterator[None]:
        """Let the decoder use another attention function for a while. The tower keeps its own throughout."""
        config = self._decoder.config
        previous = config._attn_implementation
        config._attn_implementation = implementation
        try:
            yield
        finally:
            config._attn_implementation = previous

    def states(self, token_ids: Tensor, positions: Tensor, mixing: Mixing, images: SlotFeatures | None) -> Tensor:
        with self._features_placed(images), self._attending_through(mixing):
            output = self._model.base_model(
                input_ids=token_ids[None],
                position_ids=positions[:, None] if self._family.rotates_by_axis else positions[:1],
                use_cache=False,
            )
        return output.last_hidden_state[0]

    def head_inputs(self, states: Tensor) -> Tensor:
        """The model has applied its final norm. Scaling the head's inputs scales its logits."""
        if self._logit_scale == 1:
            return states
        return states * self._logit_scale

    @contextmanager
    def _attending_through(self, mixing: Mixing) -> Iterator[None]:
        token = _attend_in_this_pass.set(partial(self._attend, mixing))
        try:
            yield
        finally:
            _attend_in_this_pass.reset(token)

    @contextmanager
    def _features_placed(self, images: SlotFeatures | None) -> Iterator[None]:
        """The model is given no pixels. Their features join its embeddings on the way into the decoder."""
        if not images:
            yield
            return

        def place(_: nn.Module, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            embeddings = keywords["inputs_embeds"].index_copy(1, images.slots, images.features.transpose(0, 1))
            return arguments, keywords | {"inputs_embeds": embeddings}

        with self._decoder.register_forward_pre_hook(place, with_kwargs=True):
            yield

    def _attend(self, mixing: Mixing, module: nn.Module, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """transformers passes 1 x heads x tokens x size, and takes back 1 x tokens x heads x size."""
        layer = self._layers[module]
        value_size = value.shape[-1]
        if value_size < key.shape[-1]:  # The kernels want one size, and DeepSeek's values are narrower than its keys.
            value = F.pad(value, (0, key.shape[-1] - value_size))
        by_token = [tensor[0].transpose(0, 1).contiguous() for tensor in (query, key, value)]

        def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return mixing.attention(layer.number, query, key, value, layer.rule)

        attended = self._runner.mixed(attention, *by_token)
        return attended[None, :, :, :value_size]
