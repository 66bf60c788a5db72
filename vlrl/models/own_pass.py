"""vlrl's own forward pass over transformers' modules, for the families in which that pays.

It compiles whole halves of a layer, starts fewer operators for each decoded token, and can run a recurrence.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from vlrl.errors import UserError
from vlrl.models.attention import AttentionRule
from vlrl.models.experts import has_experts, routed_mlp
from vlrl.models.family import Family, ProcessorOptions
from vlrl.models.layers import ATTENTION, LayerRunner, Mixer, Mlp, dense_mlp
from vlrl.models.mixing import Mixing, SlotFeatures


class OwnLayers(Family):
    """A family whose decoder `OwnPass` runs. Its layers are shaped like Llama's, unless `mixer` and `mlp` differ."""

    def __init__(self, folder: Path, options: ProcessorOptions) -> None:
        super().__init__(folder, options)
        if "sliding_attention" in self.layer_types:
            raise UserError(f"model {folder}: sliding-window attention is not supported in {self.config.model_type}")

    def mixer(self, layer: nn.Module) -> Mixer:
        return ATTENTION

    def mlp(self, layer: nn.Module) -> Mlp:
        return routed_mlp if has_experts(layer) else dense_mlp

    def rotation(self, rotary: nn.Module, like: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The cosines and the sines of the rotary embedding, each tokens x head size."""
        batched_positions = positions[:, None] if self.rotates_by_axis else positions[:1]
        cos, sin = rotary(like, batched_positions)
        return cos[0], sin[0]


class OwnPass:
    """Replaces the forward pass of each of a decoder's layers."""

    def __init__(self, family: OwnLayers, model: Any, runner: LayerRunner) -> None:
        self._family = family
        self._decoder = model.get_submodule(family.decoder_name)
        self.attention_layers = family.attention_layers
        self.logit_cap: float | None = None
        for layer in self._decoder.layers:
            # Each layer is still called as a module, so that FSDP's hooks fire.
            layer.forward = runner.decoder_forward(layer, family.mixer(layer), family.mlp(layer))

    def prepare(self) -> None:
        """These families are known, so there is nothing to find out."""

    def states(self, token_ids: Tensor, positions: Tensor, mixing: Mixing, images: SlotFeatures | None) -> Tensor:
        decoder = self._decoder
        hidden = decoder.embed_tokens(token_ids)
        deeper_features: list[Tensor] = []
        if images:
            first_features, *deeper_features = images.features.unbind(1)
            hidden = hidden.index_copy(0, images.slots, first_features)
        rotation = self._family.rotation(decoder.rotary_emb, hidden, positions)
        for index, (layer, mix) in enumerate(zip(decoder.layers, self._mixes(mixing), strict=True)):
            hidden = layer(hidden, rotation, mix)
            if images and index < len(deeper_features):
                hidden = hidden.index_add(0, images.slots, deeper_features[index])
        return hidden

    def head_inputs(self, states: Tensor) -> Tensor:
        return self._decoder.norm(states)

    def _mixes(self, mixing: Mixing) -> list[Callable[..., Tensor]]:
        """For each layer, the function that mixes its tokens."""
        recurrent_layers = self._family.recurrent_layers
        mixes: list[Callable[..., Tensor]] = []
        recurrent_so_far = 0
        for index, layer in enumerate(self._decoder.layers):
            if index in recurrent_layers:
                mixes.append(partial(mixing.recurrence, recurrent_so_far, layer.linear_attn))
                recurrent_so_far += 1
            else:
                mixes.append(partial(_causal_attention, mixing, index - recurrent_so_far))
        return mixes


def _causal_attention(mixing: Mixing, number: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return mixing.attention(number, query, key, value, AttentionRule())
