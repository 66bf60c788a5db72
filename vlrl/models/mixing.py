"""The seam between a model's layers and whatever lets its tokens see one another: a pack, or a KV cache."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from vlrl.models.attention import AttentionLayer, AttentionRule


class Mixing(NamedTuple):
    """How tokens see one another in one pass. Each function first gets its layer's number among those of its kind."""

    attention: Callable[[int, Tensor, Tensor, Tensor, AttentionRule], Tensor]
    """It then gets the queries, keys and values, each tokens x heads x head size, and the layer's rule."""
    recurrence: Callable[[int, nn.Module, Tensor, Tensor, Tensor], Tensor]
    """It then gets the layer's DeltaNet, and that module's inputs, log-decays and write strengths."""


class SlotFeatures(NamedTuple):
    """What the vision tower made of a pack's images and clips, and where in the pack it goes."""

    slots: Tensor
    features: Tensor
    """Slots x depth x width, as `VisionFamily.image_features` returns them."""


class DecoderPass(Protocol):
    """A way to run a decoder over a flat run of tokens: through transformers' own forward pass, or through vlrl's."""

    attention_layers: list[AttentionLayer]
    logit_cap: float | None
    """Gemma squeezes its logits to within this, with a tanh."""

    def prepare(self) -> None:
        """Called once the weights are loaded. Raises UserError if the model cannot be run this way."""

    def states(self, token_ids: Tensor, positions: Tensor, mixing: Mixing, images: SlotFeatures | None) -> Tensor:
        """The hidden states after the last layer, tokens x width. `positions` is 3 x tokens."""

    def head_inputs(self, states: Tensor) -> Tensor:
        """Whatever is left to do to some of those states before the language-model head."""
