"""Any text or image-text model in transformers, run by its own forward pass and its own processor."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.models.auto import modeling_auto

from vlrl.errors import UserError
from vlrl.models.expert_layouts import fused_name
from vlrl.models.family import Family, ImageTokens, ProcessorOptions, VisionFamily
from vlrl.models.layers import LayerRunner, layer_stack
from vlrl.models.pixel_limits import arguments_for_rule, limited_processor, measured_rule
from vlrl.models.pixels import PixelRule
from vlrl.models.probe import SharingRefused
from vlrl.models.processor import Processor
from vlrl.models.stand_in_sizes import StandInSizes
from vlrl.types import BoxFrame, Media, MediaShape, Size

# tests/parity/test_packed_pass.py holds each of these types against plain transformers. The values say how they write
# boxes. Gemma puts y before x, which is none of vlrl's frames.
_TESTED_TYPES: dict[str, BoxFrame | None] = {
    "gemma3": None,
    "gemma4": None,
    "glm4v": "grid_1000",
    "idefics3": "pixels",
    "internvl": "grid_1000",
    "llava_onevision": None,
    "qwen2_vl": "grid_1000",
    "smolvlm": None,
}
_SHAREABLE_LAYER_TYPES = {"attention", "full_attention", "sliding_attention"}


def general_family(folder: Path, config: Mapping[str, Any]) -> type[Family]:
    """The class for a model type that has no code of its own, given the model's config.json."""
    model_type = config.get("model_type")
    if model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return GeneralVision
    if model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return GeneralText
    if "auto_map" in config:
        raise UserError(
            f"model {folder}: its type, {model_type}, needs code from its own repository, which vlrl does not run. Use "
            "a checkpoint in transformers' own layout; InternVL's have names that end in -hf"
        )
    raise UserError(
        f"model {folder}: its type, {model_type}, is not a text or image-text model that the installed transformers "
        "knows. If the model is new, upgrade transformers"
    )


class GeneralText(Family):
    """Reads the names of a model's parts from an empty copy of it."""

    def __init__(self, folder: Path, options: ProcessorOptions) -> None:
        super().__init__(folder, options)
        self.is_tested = self.config.model_type in _TESTED_TYPES
        self.box_frame = _TESTED_TYPES.get(self.config.model_type)
        if self.config.is_encoder_decoder:
            raise SharingRefused(self, "they have an encoder beside their decoder")
        other_layer_types = set(self.layer_types) - _SHAREABLE_LAYER_TYPES
        if other_layer_types:
            raise SharingRefused(self, f"they have layers of type {' and '.join(sorted(other_layer_types))}")
        model = self._skeleton
        head = getattr(model, "lm_head", None)
        if not isinstance(head, nn.Linear) or head.bias is not None:
            raise SharingRefused(self, "their head is not one linear layer without a bias")
        # The probe would find these too, but only once the weights have loaded.
        if any(name.endswith(".sinks") for name, _ in model.named_parameters()):
            raise SharingRefused(self, "they have attention sinks")
        self.decoder_name = _name_of(model.get_decoder(), model)
        self.embedding_name = _name_of(model.get_input_embeddings(), model).removeprefix(f"{self.decoder_name}.")
        self.rotates_by_axis = hasattr(model.base_model, "get_rope_index")
        self._module_names: dict[str, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A worker that needs the empty model builds its own."""
        return {name: value for name, value in vars(self).items() if name not in ("_skeleton", "_renamings")}

    @cached_property
    def _skeleton(self) -> Any:
        return self.empty_model(torch.float32)

    @cached_property
    def _renamings(self) -> tuple[list[WeightRenaming], dict[str, Tensor]]:
        """How transformers renames a file's tensors as it loads them, and the tensors that it is looking for."""
        steps = get_model_conversion_mapping(self._skeleton)
        return [step for step in steps if isinstance(step, WeightRenaming)], self._skeleton.state_dict()

    def module_name(self, stored_name: str) -> str:
        if stored_name not in self._module_names:
            renamings, wanted = self._renamings
            name, _ = rename_source_key(stored_name, renamings, [], self._skeleton.base_model_prefix, wanted)
            if name not in wanted and stored_name in wanted:
                name = stored_name
            self._module_names[stored_name] = fused_name(name)
        return self._module_names[stored_name]


class _ReachedDecoder(Exception):
    """Ends a pass at the decoder's door, and carries the embeddings that were about to go in."""

    def __init__(self, embeddings: Tensor) -> None:
        self.embeddings = embeddings


class GeneralVision(GeneralText, VisionFamily):
    """The processor makes the tokens and the pixels, and the model's own forward pass makes the features."""

    def __init__(self, folder: Path, options: ProcessorOptions) -> None:
        super().__init__(folder, options)
        if not hasattr(self.config, "image_token_id"):
            raise SharingRefused(self, "their images have no tokens in the prompt")
        other_parts = self._parts_outside_decoder()
        self.idle_names = tuple(name for name in other_parts if "audio" in name)
        self.vision_names = tuple(name for name in other_parts if name not in self.idle_names)

    def empty_model(self, dtype: torch.dtype) -> Any:
        model = super().empty_model(dtype)
        for name in self.idle_names:
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, None)
        return model

    def _parts_outside_decoder(self) -> list[str]:
        """The outermost modules, and the lone weights, that belong neither to the decoder nor to the head."""
        decoder_path = self.decoder_name.split(".")
        parts = []
        for name, _ in self._skeleton.named_parameters():
            if name.startswith((f"{self.decoder_name}.", "lm_head.")):
                continue
            path = name.split(".")
            shared_depth = next(depth for depth, step in enumerate(decoder_path) if path[depth] != step)
            parts.append(".".join(path[: shared_depth + 1]))
        return list(dict.fromkeys(parts))

    @cached_property
    def processor(self) -> Processor:
        """Under the config's arguments, and under those that its pixel limits come to."""
        return limited_processor(self._given_processor, self.options)

    @cached_property
    def _given_processor(self) -> Processor:
        assert self.image_settings  # This raises the clearer error if the processor's files are missing.
        return Processor.load(self.folder, self.options.arguments)

    @property
    def image_placeholder(self) -> str:  # type: ignore[override]
        return self.processor.image_placeholder

    @cached_property
    def placeholder_tokens(self) -> tuple[str, ...]:  # type: ignore[override]
        """The placeholder, the slots of each kind of media, and the other marks that an image is written with."""
        sample_ids = self.image_tokens(MediaShape(self.processor.SAMPLE_SIZE)).ids
        slot_ids = [getattr(self.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")]
        marks = self.processor.mark_ids.intersection([*sample_ids, *slot_ids])
        return self.image_placeholder, *self.processor.tokenizer.convert_ids_to_tokens(sorted(marks))

    @cached_property
    def token_side(self) -> int:
        sample = MediaShape(self.processor.SAMPLE_SIZE)
        return round(math.sqrt(self.processor.layout(sample).pixel_count / self.slot_count(sample)))

    @property
    def takes_several_images(self) -> bool:
        """vlrl asks the processor about one image at a time."""
        return self.is_tested or self.processor.writes_images_alike

    def image_tokens(self, shape: MediaShape) -> ImageTokens:
        return self.processor.layout(shape).tokens

    def stand_in_size(self, size: Size) -> Size:
        """Processors' arithmetic is known to be right only for the tested types, and without a user's arguments."""
        if not self.is_tested or self.options.arguments:
            return size
        return self._stand_in_sizes.stand_in_for(size)

    @cached_property
    def _stand_in_sizes(self) -> StandInSizes:
        return StandInSizes(self.processor, self.slot_count)

    def slot_count(self, shape: MediaShape) -> int:
        ids = self.image_tokens(shape).ids
        return sum(ids.count(slot_id) for slot_id in self.slot_ids)

    def position_runs(self, shape: MediaShape) -> list[NDArray[Any]]:
        """The model's own `get_rope_index` places the image's slots, as if they were a prompt by themselves."""
        rope_index = self._skeleton.base_model.get_rope_index
        accepted = signature(rope_index).parameters
        slots = torch.full((1, self.slot_count(shape)), self.config.image_token_id)
        inputs = self.processor.layout(shape).small_inputs | {"input_ids": slots}
        inputs["mm_token_type_ids"] = torch.ones_like(slots)
        positions, _ = rope_index(**{name: value for name, value in inputs.items() if name in accepted})
        return [positions[:, 0].numpy()]

    def pixel_rule(self, min_pixels: int | None, max_pixels: int | None, section: str = "data") -> PixelRule:
        return measured_rule(self._given_processor, self.processor, min_pixels, max_pixels, section)

    def processor_args(self, rule: PixelRule) -> dict[str, Any]:
        return arguments_for_rule(self.processor, rule)

    def vllm_processor_args(self, rules: Sequence[PixelRule]) -> dict[str, Any]:
        return dict(self.processor.arguments)

    def vision_blocks(self, model: nn.Module) -> Sequence[nn.Module]:
        parts = [part for name, part in model.named_modules() if name in self.vision_names]
        return max(map(layer_stack, parts), key=len, default=[])

    def tune_vision(self, model: nn.Module, runner: LayerRunner) -> None:
        for block in self.vision_blocks(model):
            runner.adopt(block)

    def model_inputs(self, media: Sequence[Media], dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
        return self.processor.model_inputs(media, dtype, device)

    def image_features(self, model: Any, media: Sequence[Media], device: torch.device) -> Tensor:
        """Run the model on a prompt of these images alone, and stop it once it has put their features in place."""

        def stop(_: nn.Module, __: Any, keywords: dict[str, Any]) -> None:
            raise _ReachedDecoder(keywords["inputs_embeds"])

        inputs = self.model_inputs(media, model.lm_head.weight.dtype, device)
        slot_ids = torch.tensor(self.slot_ids, device=device)
        is_slot = torch.isin(inputs["input_ids"][0], slot_ids)
        try:
            with model.get_submodule(self.decoder_name).register_forward_pre_hook(stop, with_kwargs=True):
                model.base_model(**inputs, use_cache=False)
        except _ReachedDecoder as reached:
            return reached.embeddings[0, is_slot][:, None]
        raise SharingRefused(self, "they do not call their decoder as a module")


def _name_of(module: nn.Module, model: nn.Module) -> str:
    return next(name for name, candidate in model.named_modules() if candidate is module)
