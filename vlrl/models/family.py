"""The questions that a model family answers. Each file in `families/` answers them for some model types."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor, nn

from vlrl.errors import UserError
from vlrl.models.attention import AttentionLayer
from vlrl.models.clips import ClipRule
from vlrl.models.expert_layouts import fused_name
from vlrl.models.experts import has_experts, routed_mlp
from vlrl.models.files import read_json
from vlrl.models.layers import ATTENTION, LayerRunner, Mixer, Mlp, dense_mlp
from vlrl.models.pixels import PixelRule
from vlrl.types import BoxFrame, Completion, Media, MediaShape, Prompt


class Family:
    """A text-only decoder. `VisionFamily` adds images."""

    model_types: ClassVar[tuple[str, ...]] = ()
    auto_class: ClassVar[str] = "AutoModelForCausalLM"
    decoder_name: ClassVar[str] = "model"  # the module with embed_tokens, layers, norm and rotary_emb
    vision_names: ClassVar[tuple[str, ...]] = ()  # the modules that `freeze_vision` freezes
    box_frame: ClassVar[BoxFrame] = "pixels"
    runs_on_megatron: ClassVar[bool] = False
    rotates_by_axis: ClassVar[bool] = False  # M-RoPE: time, row and column each turn a part of a head
    normalises_heads: ClassVar[bool] = False  # queries and keys, before the rotation
    vllm_arguments: ClassVar[dict[str, Any]] = {}
    transposes_experts: ClassVar[bool] = False  # in its published files, which is how vLLM takes them

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        self.text = self.config.get_text_config()
        if "sliding_attention" in (getattr(self.text, "layer_types", None) or ()):
            raise UserError(f"model {folder}: sliding-window attention is not supported")
        if getattr(self.config, "quantization_config", None):
            raise UserError(f"model {folder}: quantized weights are not supported; use the bfloat16 model")

    @property
    def head_size(self) -> int:
        return getattr(self.text, "head_dim", None) or self.text.hidden_size // self.text.num_attention_heads

    @property
    def recurrent_layers(self) -> list[int]:
        """Those with gated DeltaNet in place of attention."""
        kinds = getattr(self.text, "layer_types", None) or ()
        return [index for index, kind in enumerate(kinds) if kind == "linear_attention"]

    @property
    def attention_layer_count(self) -> int:
        return self.text.num_hidden_layers - len(self.recurrent_layers)

    @property
    def attention_layers(self) -> list[AttentionLayer]:
        """The shape of each layer that has attention. The KV cache, and estimates of its size, follow this."""
        shape = AttentionLayer(self.text.num_attention_heads, self.text.num_key_value_heads, self.head_size)
        return [shape] * self.attention_layer_count

    @property
    def experts_per_token(self) -> int:
        return getattr(self.text, "num_experts_per_tok", 0)

    @property
    def clip_rule(self) -> ClipRule | None:
        """None for a model that takes no video."""
        return None

    def mixer(self, layer: nn.Module) -> Mixer:
        return ATTENTION

    def mlp(self, layer: nn.Module) -> Mlp:
        return routed_mlp if has_experts(layer) else dense_mlp

    def module_name(self, stored_name: str) -> str:
        """The name in transformers' modules of a tensor in a published file."""
        return fused_name(stored_name)

    def is_vision(self, weight_name: str) -> bool:
        return weight_name.startswith(self.vision_names)

    def positions(self, part: Prompt | Completion) -> NDArray[Any]:
        """Rotary positions, 3 x tokens: time, row and column, which are equal for text."""
        return np.tile(np.arange(len(part.token_ids)), (3, 1))

    def rotation(self, rotary: nn.Module, like: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines, each tokens x head size."""
        cos, sin = rotary(like, positions[:, None] if self.rotates_by_axis else positions[:1])
        return cos[0], sin[0]


class VisionFamily(Family, ABC):
    """A decoder with a vision tower, whose features replace the prompt's image placeholders."""

    auto_class = "AutoModelForImageTextToText"
    placeholder_tokens: ClassVar[tuple[str, ...]] = ()  # never sampled
    image_wrapping: ClassVar[tuple[tuple[str, ...], tuple[str, ...]]] = ((), ())  # what the processor adds around one
    clip_placeholder: ClassVar[str] = ""  # the part of the chat template's text that a clip replaces
    vllm_processor_args: ClassVar[dict[str, Any]] = {"do_resize": False}

    @cached_property
    def image_settings(self) -> dict[str, Any]:
        nested = read_json(self.folder / "processor_config.json").get("image_processor")
        if settings := nested or read_json(self.folder / "preprocessor_config.json"):
            return settings
        raise UserError(f"model {self.folder}: has no preprocessor_config.json; save the processor beside the model")

    @property
    def feature_depth(self) -> int:
        """Of `image_features`."""
        return 1

    @property
    def slot_ids(self) -> list[int]:
        """The tokens whose embeddings the tower's features replace."""
        return [self.config.image_token_id]

    def slot_count(self, shape: MediaShape) -> int:
        """How many such tokens an image or a clip has."""
        return self.pixel_rule(None, None).token_count(shape.size)

    def clip_text(self, shape: MediaShape) -> str:
        """What the model's processor writes in the place of `clip_placeholder`."""
        raise NotImplementedError

    def vllm_clip_metadata(self, shape: MediaShape) -> dict[str, Any]:
        """What vLLM must be told of a clip to give it the trainer's tokens and positions."""
        assert shape.timing
        return shape.timing.as_metadata()

    def normalised(self, image: Tensor) -> Tensor:
        """uint8 pixels, channels last, as the floats that the tower expects."""
        mean, std = (torch.tensor(self.image_settings[key], device=image.device) for key in ("image_mean", "image_std"))
        return (image.float() / 255 - mean) / std

    @property
    @abstractmethod
    def token_side(self) -> int:
        """Of the square of pixels behind one token."""

    @abstractmethod
    def pixel_rule(self, min_pixels: int | None, max_pixels: int | None) -> PixelRule: ...

    @abstractmethod
    def exported_image_settings(self, rule: PixelRule) -> dict[str, Any]:
        """Processor settings under which plain transformers resizes as `rule` does."""

    @abstractmethod
    def vision_blocks(self, model: nn.Module) -> Sequence[nn.Module]: ...

    @abstractmethod
    def tune_vision(self, model: nn.Module, runner: LayerRunner) -> None:
        """Put the tower's blocks on the packed path."""

    @abstractmethod
    def image_features(self, model: nn.Module, media: Sequence[Media], device: torch.device) -> Tensor:
        """Tokens x depth x width. Depth 0 replaces the placeholders; depth i is added to them after layer i."""
