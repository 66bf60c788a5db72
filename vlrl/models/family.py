"""What the rest of vlrl needs to know about a model, besides its weights.

`Family` and `VisionFamily` hold the questions. `families/general.py` answers them for any model, by asking
transformers. The other files in `families/` answer them for the models that have code of their own.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import transformers
from accelerate import init_empty_weights
from numpy.typing import NDArray
from torch import Tensor, nn

from vlrl.errors import UserError
from vlrl.models.attention import AttentionLayer
from vlrl.models.clips import ClipRule
from vlrl.models.expert_layouts import fused_name
from vlrl.models.files import read_json
from vlrl.models.layers import LayerRunner
from vlrl.models.pixels import PixelRule
from vlrl.types import BoxFrame, Completion, Media, MediaShape, Prompt, Size


@dataclass(frozen=True)
class ProcessorOptions:
    """What a config says about how images are prepared."""

    min_pixels: int | None = None
    max_pixels: int | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """This is `model.processor_args`."""
    domain_limits: tuple[int, ...] = ()
    """Every `min_pixels` and `max_pixels` that a domain sets. One processor has to allow them all."""


class ImageTokens(NamedTuple):
    """What takes the place of an image's placeholder in a prompt.

    The texts on either side are kept as text, since they may merge with the prompt's own text into one token.
    """

    text_before: str
    ids: list[int]
    text_after: str


class TowerShape(NamedTuple):
    """The sizes of a vision tower that its memory depends on."""

    depth: int
    width: int
    mlp_width: int
    patch_side: int


class ExpertShape(NamedTuple):
    """The sizes of one layer's mixture of experts."""

    total: int
    per_token: int
    mlp_width: int
    shared_mlp_width: int
    """That of an expert which every token passes through. It is 0 if there is none."""


class Family:
    """A text-only decoder. `VisionFamily` adds images."""

    model_types: ClassVar[tuple[str, ...]] = ()
    """The types that a subclass is for, as config.json names them."""
    auto_class: ClassVar[str] = "AutoModelForCausalLM"
    decoder_name: str = "model"
    """The module that holds the embeddings, the layers and the final norm."""
    embedding_name: str = "embed_tokens"
    """The token embeddings, within the decoder."""
    vision_names: tuple[str, ...] = ()
    """The modules and weights that `freeze_vision` freezes."""
    idle_names: tuple[str, ...] = ()
    """The modules that vlrl never runs, such as an audio tower. They are not loaded, and are exported unchanged."""
    box_frame: BoxFrame | None = "pixels"
    """How the model writes boxes. None if that is not known."""
    is_tested: bool = True
    """A model type that has no test in vlrl is compared with plain transformers as it loads."""
    runs_on_megatron: ClassVar[bool] = False
    rotates_by_axis: bool = False
    """Whether the model has M-RoPE, in which time, row and column each turn a part of a head."""
    normalises_heads: ClassVar[bool] = False
    """Whether queries and keys pass through a norm before they are rotated."""
    vllm_arguments: ClassVar[dict[str, Any]] = {}
    transposes_experts: ClassVar[bool] = False
    """Whether the published files hold the experts' matrices transposed, which is how vLLM takes them."""

    def __init__(self, folder: Path, options: ProcessorOptions) -> None:
        self.folder = folder
        self.options = options
        self.config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        self.text = self.config.get_text_config()
        if getattr(self.config, "quantization_config", None):
            raise UserError(f"model {folder}: quantized weights are not supported; use the bfloat16 model")
        if options.arguments and not isinstance(self, VisionFamily):
            raise UserError(f"model.processor_args: {folder} reads only text, so it has no processor; remove the key")

    def empty_model(self, dtype: torch.dtype) -> Any:
        """The transformers model, with real buffers and with weights that take no memory yet."""
        options = {"experts_implementation": "grouped_mm"} if self.experts_per_token else {}
        # Each model gets a config of its own, since the choice of attention is stored there.
        config = copy.deepcopy(self.config)
        with init_empty_weights(include_buffers=False):
            model = getattr(transformers, self.auto_class).from_config(config, dtype=dtype, **options)
        model.tie_weights()
        return model.eval()

    def layer_setting(self, name: str, default: Any = None) -> Any:
        """A setting of the decoder's first layer. In a few models, such as Gemma 4, other layers differ."""
        return getattr(self._layer_configs[0], name, None) or default

    @cached_property
    def _layer_configs(self) -> list[Any]:
        layer_count = self.text.num_hidden_layers
        if getattr(self.text, "is_heterogeneous", False):
            return [self.text.per_layer_config[index] for index in range(layer_count)]
        return [self.text] * layer_count

    @property
    def layer_types(self) -> Sequence[str]:
        return getattr(self.text, "layer_types", None) or ()

    @property
    def head_size(self) -> int:
        return self.attention_layers[0].head_size

    @property
    def recurrent_layers(self) -> list[int]:
        """The layers that have gated DeltaNet in place of attention."""
        return [index for index, kind in enumerate(self.layer_types) if kind == "linear_attention"]

    @cached_property
    def attention_layers(self) -> list[AttentionLayer]:
        """The shape of each layer that has attention, as far as the config tells. Estimates of memory follow this."""
        shapes = []
        for index, layer in enumerate(self._layer_configs):
            if index not in self.recurrent_layers:
                query_heads = layer.num_attention_heads
                key_heads = getattr(layer, "num_key_value_heads", None) or query_heads
                head_size = getattr(layer, "head_dim", None) or layer.hidden_size // query_heads
                shapes.append(AttentionLayer(query_heads, key_heads, head_size))
        return shapes

    @property
    def experts_per_token(self) -> int:
        return self.layer_setting("num_experts_per_tok") or self.layer_setting("top_k_experts", 0)

    @property
    def mlp_width(self) -> int:
        """Some configs give a width for each layer, and a few give none, which then means four times the model's."""
        return int(np.max(self.layer_setting("intermediate_size", 4 * self.text.hidden_size)))

    @property
    def expert_shape(self) -> ExpertShape | None:
        """None for a dense model."""
        if not self.experts_per_token:
            return None
        return ExpertShape(
            total=self.layer_setting("num_experts") or self.layer_setting("num_local_experts", 0),
            per_token=self.experts_per_token,
            mlp_width=int(np.max(self.layer_setting("moe_intermediate_size", self.mlp_width))),
            shared_mlp_width=self.layer_setting("shared_expert_intermediate_size", 0),
        )

    @property
    def rope_settings(self) -> Mapping[str, Any]:
        return getattr(self.text, "rope_parameters", None) or {}

    @property
    def context_tokens(self) -> int:
        """LongRoPE changes all angles once a sequence passes its first context, so vlrl stays within that."""
        if self.rope_settings.get("rope_type") == "longrope":
            return self.rope_settings["original_max_position_embeddings"]
        return self.text.max_position_embeddings

    @property
    def clip_rule(self) -> ClipRule | None:
        """None for a model that takes no video."""
        return None

    def module_name(self, stored_name: str) -> str:
        """The name in transformers' modules of a tensor in a published file."""
        return fused_name(stored_name)

    def is_vision(self, weight_name: str) -> bool:
        return _is_within(weight_name, self.vision_names)

    def is_idle(self, weight_name: str) -> bool:
        return _is_within(weight_name, self.idle_names)

    def positions(self, part: Prompt | Completion) -> NDArray[Any]:
        """Rotary positions, 3 x tokens: time, row and column, which are equal for text."""
        return text_positions(len(part.token_ids))


class VisionFamily(Family, ABC):
    """A decoder with a vision tower, whose features replace the embeddings of a prompt's image slots."""

    auto_class = "AutoModelForImageTextToText"
    image_placeholder: str = ""
    """The token that the chat template writes for an image, and that the processor expands."""
    clip_placeholder: str = ""
    """The part of the chat template's text that a clip replaces."""
    placeholder_tokens: tuple[str, ...] = ()
    """The tokens that mark images and clips. They are never sampled."""

    @cached_property
    def image_settings(self) -> dict[str, Any]:
        """The image processor's settings, as the model's files give them."""
        nested = read_json(self.folder / "processor_config.json").get("image_processor")
        settings = nested or read_json(self.folder / "preprocessor_config.json")
        if not settings:
            raise UserError(f"model {self.folder}: has no preprocessor_config.json; save the processor beside it")
        return settings

    @property
    def feature_depth(self) -> int:
        """How many feature maps the tower returns for each image token. Qwen3-VL's DeepStack has several."""
        return 1

    @property
    def tower_shape(self) -> TowerShape | None:
        """None if the tower's config does not give these sizes under any of their usual names."""
        tower = getattr(self.config, "vision_config", None)
        depth = getattr(tower, "depth", None) or getattr(tower, "num_hidden_layers", None)
        width = getattr(tower, "embed_dim", None) or getattr(tower, "hidden_size", None)
        patch_size = getattr(tower, "patch_size", None)
        if not (depth and width and patch_size):
            return None
        mlp_width = getattr(tower, "intermediate_size", None) or width * getattr(tower, "mlp_ratio", 4)
        return TowerShape(depth, width, int(mlp_width), int(np.max(patch_size)))

    @property
    def slot_ids(self) -> list[int]:
        """The tokens whose embeddings the tower's features replace."""
        return [self.config.image_token_id]

    @property
    def takes_several_images(self) -> bool:
        return True

    def tower_pixels(self, item: Media) -> int:
        """How many pixels the tower works through for an image or a clip. Frames that it merges count once."""
        return self.slot_count(item.shape) * self.token_side**2

    @property
    def clip_template(self) -> str | None:
        """The chat template for messages that have a clip, if the processor then replaces the model's own."""
        return None

    def clip_text(self, shape: MediaShape) -> str:
        """What the model's processor writes in the place of `clip_placeholder`."""
        raise NotImplementedError

    @property
    def frame_tokens(self) -> ImageTokens | None:
        """The tokens of one frame, in a model that writes a clip as text with an image for each frame."""
        return None

    def frames_as_tiles(self, clip: Media) -> NDArray[Any]:
        """In such a model: the clip's frames as uint8, at the size at which the tower takes them."""
        raise NotImplementedError

    def vllm_clip_metadata(self, shape: MediaShape) -> dict[str, Any]:
        """What vLLM must be told of a clip to give it the trainer's tokens and positions."""
        assert shape.timing
        return shape.timing.as_metadata()

    def position_runs(self, shape: MediaShape) -> list[NDArray[Any]]:
        """Under M-RoPE: the positions, counted from 0, of each unbroken run of an image's or a clip's slots."""
        raise NotImplementedError

    def positions(self, part: Prompt | Completion) -> NDArray[Any]:
        """Under M-RoPE, text goes on from the highest position before it, on any of the three axes."""
        if not self.rotates_by_axis:
            return text_positions(len(part.token_ids))
        slots = np.flatnonzero(np.isin(part.token_ids, self.slot_ids))
        runs = [run for item in part.media for run in self.position_runs(item.shape)]
        pieces = []
        next_token = 0
        next_position = 0
        for run in runs:
            text_tokens = slots[0] - next_token
            pieces.append(next_position + text_positions(text_tokens))
            pieces.append(next_position + text_tokens + run)
            next_position = pieces[-1].max() + 1
            next_token = slots[0] + run.shape[1]
            slots = slots[run.shape[1] :]
        pieces.append(next_position + text_positions(len(part.token_ids) - next_token))
        return np.concatenate(pieces, axis=1)

    @property
    @abstractmethod
    def token_side(self) -> int:
        """The side of the square of pixels that the tower turns into one token."""

    @abstractmethod
    def slot_count(self, shape: MediaShape) -> int:
        """How many tokens of an image or a clip get a feature from the tower."""

    @abstractmethod
    def image_tokens(self, shape: MediaShape) -> ImageTokens: ...

    def stand_in_size(self, size: Size) -> Size:
        """A size that gets the same tokens as this one, and whose tokens may be known already."""
        return size

    @abstractmethod
    def pixel_rule(self, min_pixels: int | None, max_pixels: int | None, section: str = "data") -> PixelRule:
        """How images are sized under these limits. A limit that cannot be kept to is refused as a key of `section`."""

    @abstractmethod
    def processor_args(self, rule: PixelRule) -> dict[str, Any]:
        """The arguments under which plain transformers' processor sizes images as `rule` does."""

    @abstractmethod
    def vllm_processor_args(self, rules: Sequence[PixelRule]) -> dict[str, Any]:
        """The arguments under which vLLM's processor makes the trainer's pixels of images sized by these rules."""

    @abstractmethod
    def vision_blocks(self, model: nn.Module) -> Sequence[nn.Module]:
        """The tower's layers, each of which FSDP shards as a unit."""

    @abstractmethod
    def tune_vision(self, model: nn.Module, runner: LayerRunner) -> None:
        """Make the tower's layers run as `runner` says."""

    @abstractmethod
    def image_features(self, model: nn.Module, media: Sequence[Media], device: torch.device) -> Tensor:
        """Slots x depth x width. Depth 0 replaces the slots' embeddings, and depth i is added to them after layer i."""


def text_positions(token_count: int) -> NDArray[Any]:
    return np.tile(np.arange(token_count), (3, 1))


def _is_within(name: str, parents: Sequence[str]) -> bool:
    return any(name == parent or name.startswith(f"{parent}.") for parent in parents)
