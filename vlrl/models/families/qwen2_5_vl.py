"""Qwen2.5-VL: images and clips at their own aspect ratio, M-RoPE, and boxes in pixels of the resized image."""

import math
import re
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, PositiveInt, ValidationError
from torch import Tensor, nn

from vlrl.errors import UserError
from vlrl.models.attention import AttentionPlan, attend
from vlrl.models.clips import ClipRule
from vlrl.models.cpu_linear import linear
from vlrl.models.family import ImageTokens, VisionFamily
from vlrl.models.layers import LayerRunner, rotate
from vlrl.models.own_pass import OwnLayers
from vlrl.models.pixels import PixelRule
from vlrl.types import Media, MediaShape

# These are the limits of qwen-vl-utils, which prepares clips for all of Qwen's models.
_MIN_TOKENS_PER_STEP = 128
_MAX_TOKENS_PER_STEP = 768
_MAX_TOKENS_PER_CLIP = 0.9 * 128_000


class _Size(BaseModel):
    """Qwen's processor gives these names to the least and the greatest area."""

    shortest_edge: PositiveInt
    longest_edge: PositiveInt


class _ProcessorArguments(BaseModel):
    """The arguments of Qwen's image processor that vlrl follows."""

    size: _Size | None = None
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None


_PROCESSOR_ARGUMENTS = list(_ProcessorArguments.model_fields)


class TokenGrid(NamedTuple):
    """How the tokens of an image or a clip are laid out."""

    steps: int
    rows: int
    columns: int


class Qwen25VL(OwnLayers, VisionFamily):
    """Each token of an image or a clip has three positions: its time, its row and its column."""

    model_types: ClassVar[tuple[str, ...]] = ("qwen2_5_vl",)
    decoder_name = "model.language_model"
    vision_names = ("model.visual",)
    runs_on_megatron = True
    rotates_by_axis = True
    placeholder_tokens = ("<|vision_start|>", "<|vision_end|>", "<|vision_pad|>", "<|image_pad|>", "<|video_pad|>")
    image_placeholder = "<|image_pad|>"
    clip_placeholder = "<|video_pad|>"

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The image processor's settings, with `model.processor_args` laid over them."""
        arguments = self.options.arguments
        for name in arguments:
            if name not in _PROCESSOR_ARGUMENTS:
                raise UserError(
                    f"model.processor_args.{name}: vlrl prepares this family's images itself, and can change only "
                    f"{', '.join(_PROCESSOR_ARGUMENTS)}"
                )
        try:
            given = _ProcessorArguments.model_validate(arguments)
        except ValidationError as error:
            first = error.errors()[0]
            raise UserError(f"model.processor_args.{first['loc'][0]}: {first['msg']}") from error
        limits = {}
        if given.size:
            limits = {"min_pixels": given.size.shortest_edge, "max_pixels": given.size.longest_edge}
        return self.image_settings | limits | given.model_dump(exclude_none=True)

    @property
    def token_side(self) -> int:
        return self.config.vision_config.patch_size * self.config.vision_config.spatial_merge_size

    @property
    def frames_per_step(self) -> int:
        """The tower merges this many frames into one time step. An image is repeated to fill one."""
        return self.config.vision_config.temporal_patch_size

    def module_name(self, stored_name: str) -> str:
        """The published files have the tower at `visual`, and the decoder directly under `model`."""
        name = super().module_name(stored_name)
        name = re.sub(r"^model\.(?!visual\.|language_model\.)", "model.language_model.", name)
        return re.sub(r"^visual\.", "model.visual.", name)

    def pixel_rule(self, min_pixels: int | None, max_pixels: int | None, section: str = "data") -> PixelRule:
        published = self.settings
        size = published.get("size") or {}
        own_least = published.get("min_pixels") or size["shortest_edge"]
        own_most = published.get("max_pixels") or size["longest_edge"]
        own_rule = PixelRule(factor=self.token_side, min_pixels=own_least, max_pixels=own_most)
        return own_rule.with_limits(min_pixels, max_pixels, section)

    def processor_args(self, rule: PixelRule) -> dict[str, Any]:
        return {"size": {"shortest_edge": rule.min_pixels, "longest_edge": rule.max_pixels}}

    def vllm_processor_args(self, rules: Sequence[PixelRule]) -> dict[str, Any]:
        """Images arrive resized. The limits are given all the same, since vLLM profiles its memory at them."""
        size = {
            "shortest_edge": min(rule.min_pixels for rule in rules),
            "longest_edge": max(rule.max_pixels for rule in rules),
        }
        return {"do_resize": False, "size": size}

    @property
    def clip_rule(self) -> ClipRule:
        token_pixels = self.token_side**2
        return ClipRule(
            factor=self.token_side,
            frames_per_step=self.frames_per_step,
            min_pixels=_MIN_TOKENS_PER_STEP * token_pixels,
            max_pixels=_MAX_TOKENS_PER_STEP * token_pixels,
            total_pixels=_MAX_TOKENS_PER_CLIP * token_pixels,
        )

    def token_grid(self, shape: MediaShape) -> TokenGrid:
        width, height = shape.size
        steps = math.ceil(shape.frame_count / self.frames_per_step)
        return TokenGrid(steps, rows=height // self.token_side, columns=width // self.token_side)

    @property
    def slot_ids(self) -> list[int]:
        return [self.config.image_token_id, self.config.video_token_id]

    def slot_count(self, shape: MediaShape) -> int:
        return math.prod(self.token_grid(shape))

    def image_tokens(self, shape: MediaShape) -> ImageTokens:
        return ImageTokens("", [self.config.image_token_id] * self.slot_count(shape), "")

    def clip_text(self, shape: MediaShape) -> str:
        return "<|video_pad|>" * self.slot_count(shape)

    def position_runs(self, shape: MediaShape) -> list[NDArray[Any]]:
        """The positions, counted from 0, of each unbroken run of an image's or a clip's tokens.

        Here a clip is one run, and the time axis advances by `tokens_per_second` for each second of it.
        """
        positions = np.indices(self.token_grid(shape)).reshape(3, -1)
        if shape.timing:
            sampled_fps = shape.frame_count / shape.timing.source_frame_count * shape.timing.source_fps
            seconds_per_step = self.frames_per_step / sampled_fps
            # transformers computes this in float32, and the rounding decides where a whole number falls.
            positions_per_step = np.float32(seconds_per_step) * np.float32(self.config.vision_config.tokens_per_second)
            positions[0] = positions[0].astype(np.float32) * positions_per_step
        return [positions]

    def vllm_clip_metadata(self, shape: MediaShape) -> dict[str, Any]:
        """vLLM works out the times in float64, so where transformers rounds up to a whole position, it falls short.

        It is therefore told the rate that just reaches each of our positions.
        """
        metadata = super().vllm_clip_metadata(shape)
        times = self.position_runs(shape)[0][0].reshape(self.token_grid(shape).steps, -1)[:, 0]
        if times.any():
            positions_per_step = (times[1:] / np.arange(1, len(times))).max() * (1 + 1e-6)
            seconds_per_step = positions_per_step / self.config.vision_config.tokens_per_second
            metadata["fps"] = float(metadata["total_num_frames"] / (len(times) * seconds_per_step))
        return metadata

    def vision_blocks(self, model: Any) -> Sequence[nn.Module]:
        return model.model.visual.blocks

    def tune_vision(self, model: Any, runner: LayerRunner) -> None:
        embed = model.model.visual.patch_embed
        # Kernel and stride are equal, so the convolution is a matrix product, which is far faster.
        embed.forward = lambda patches: linear(patches, embed.proj.weight.flatten(1), embed.proj.bias)
        plans = _Plans()
        for block in self.vision_blocks(model):
            block.forward = partial(_block_forward, block, runner, plans)

    def image_features(self, model: Any, media: Sequence[Media], device: torch.device) -> Tensor:
        tower = model.model.visual
        merge = self.config.vision_config.spatial_merge_size
        token_grids = [self.token_grid(item.shape) for item in media]
        patch_grids = [(grid.steps, grid.rows * merge, grid.columns * merge) for grid in token_grids]
        patches = torch.cat([self._patches(item, device) for item in media]).to(tower.patch_embed.proj.weight.dtype)
        output = tower(patches, grid_thw=torch.tensor(patch_grids, device=device))
        deeper_features = getattr(output, "deepstack_features", None) or ()
        return torch.stack([output.pooler_output, *deeper_features], dim=1)

    def _patches(self, item: Media, device: torch.device) -> Tensor:
        """One row for each patch, with the patches of one token next to each other."""
        side = self.config.vision_config.patch_size
        merge = self.config.vision_config.spatial_merge_size
        grid = self.token_grid(item.shape)
        pixels = self._normalised(torch.tensor(item.frames, device=device))
        blocks = pixels.view(grid.steps, -1, grid.rows, merge, side, grid.columns, merge, side, 3)
        blocks = blocks.expand(-1, self.frames_per_step, *blocks.shape[2:])
        # The new order is: time step, token (row, column), patch (row, column), colour, frame, pixel (row, column).
        return blocks.permute(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(-1, 3 * self.frames_per_step * side * side)

    def _normalised(self, pixels: Tensor) -> Tensor:
        """Turn uint8 pixels, with their colours last, into the floats that the tower expects."""
        mean = torch.tensor(self.settings["image_mean"], device=pixels.device)
        deviation = torch.tensor(self.settings["image_std"], device=pixels.device)
        return (pixels.float() / 255 - mean) / deviation


class _Plans:
    """The tower hands every block one of two boundary tensors. Reading one waits for the GPU, so do it once."""

    def __init__(self) -> None:
        self._recent: list[tuple[Tensor, AttentionPlan]] = []

    def __call__(self, boundaries: Tensor) -> AttentionPlan:
        for known, plan in self._recent:
            if known is boundaries:
                return plan
        plan = AttentionPlan.windows(np.diff(boundaries.cpu().numpy()), boundaries.device)
        self._recent = [*self._recent[-1:], (boundaries, plan)]
        return plan


def _before_attention(block: Any, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    projected = block.attn.qkv(block.norm1(hidden))
    query, key, value = projected.unflatten(1, (3, block.attn.num_heads, -1)).unbind(1)
    return rotate(query, cos.float(), sin.float()), rotate(key, cos.float(), sin.float()), value


def _after_attention(block: Any, hidden: Tensor, attended: Tensor) -> Tensor:
    hidden = hidden + block.attn.proj(attended.flatten(1))
    return hidden + block.mlp(block.norm2(hidden))


def _block_forward(
    block: nn.Module,
    runner: LayerRunner,
    plans: _Plans,
    hidden_states: Tensor,
    cu_seqlens: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    **_: Any,
) -> Tensor:
    attention = partial(attend, plan=plans(cu_seqlens))
    return runner.run(_before_attention, _after_attention, block, hidden_states, position_embeddings, attention)
