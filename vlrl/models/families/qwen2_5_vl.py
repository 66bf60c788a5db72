"""Qwen2.5-VL: images at their own aspect ratio, M-RoPE, boxes in pixels of the resized image."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from vlrl.errors import UserError
from vlrl.models.attention import AttentionPlan, attend
from vlrl.models.family import VisionFamily
from vlrl.models.layers import LayerRunner, rotate
from vlrl.models.pixels import PixelRule
from vlrl.types import Completion, Media, Prompt


class Qwen25VL(VisionFamily):
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_5_vl",)
    decoder_name = "model.language_model"
    vision_names = ("model.visual",)
    runs_on_megatron = True
    rotates_by_axis = True
    placeholder_tokens = ("<|vision_start|>", "<|vision_end|>", "<|vision_pad|>", "<|image_pad|>", "<|video_pad|>")

    @property
    def token_side(self) -> int:
        return self.config.vision_config.patch_size * self.config.vision_config.spatial_merge_size

    def module_name(self, stored_name: str) -> str:
        name = re.sub(
            r"^model\.(?!visual\.|language_model\.)", "model.language_model.", super().module_name(stored_name)
        )
        return re.sub(r"^visual\.", "model.visual.", name)

    def pixel_rule(self, min_pixels: int | None, max_pixels: int | None) -> PixelRule:
        published = self.image_settings
        size = self.image_settings.get("size") or {}
        most = max_pixels or published.get("max_pixels") or size["longest_edge"]
        least = min_pixels or min(most, published.get("min_pixels") or size["shortest_edge"])
        if most < max(least, self.token_side**2):
            raise UserError(
                f"data.max_pixels ({most}) must be at least data.min_pixels ({least}) "
                f"and one token's {self.token_side**2} pixels"
            )
        return PixelRule(factor=self.token_side, min_pixels=least, max_pixels=most)

    def exported_image_settings(self, rule: PixelRule) -> dict[str, Any]:
        size = {"shortest_edge": rule.min_pixels, "longest_edge": rule.max_pixels}
        return {**self.image_settings, "min_pixels": rule.min_pixels, "max_pixels": rule.max_pixels, "size": size}

    def positions(self, part: Prompt | Completion) -> NDArray[Any]:
        slots = np.flatnonzero(part.token_ids == self.config.image_token_id)
        parts = []
        token = 0
        position = 0
        for item in part.media:
            width, height = item.size
            rows = height // self.token_side
            columns = width // self.token_side
            text_tokens = slots[0] - token
            parts.append(position + np.tile(np.arange(text_tokens), (3, 1)))
            parts.append(position + text_tokens + np.indices((1, rows, columns)).reshape(3, -1))
            position += text_tokens + max(rows, columns)
            token = slots[0] + rows * columns
            slots = slots[rows * columns :]
        parts.append(position + np.tile(np.arange(len(part.token_ids) - token), (3, 1)))
        return np.concatenate(parts, axis=1)

    def vision_blocks(self, model: Any) -> Sequence[nn.Module]:
        return model.model.visual.blocks

    def tune_vision(self, model: Any, runner: LayerRunner) -> None:
        embed = model.model.visual.patch_embed
        # Kernel and stride are equal, so the convolution is a matrix product, which is far faster.
        embed.forward = lambda patches: F.linear(patches, embed.proj.weight.flatten(1), embed.proj.bias)
        plans = _Plans()
        for block in self.vision_blocks(model):
            block.forward = partial(_block_forward, block, runner, plans)

    def image_features(self, model: Any, media: Sequence[Media], device: torch.device) -> Tensor:
        tower = model.model.visual
        vision = self.config.vision_config
        side = vision.patch_size
        merge = vision.spatial_merge_size
        images = [torch.tensor(item.frames[0], device=device) for item in media]
        patches = []
        for image in images:
            blocks = self.normalised(image).view(len(image) // self.token_side, merge, side, -1, merge, side, 3)
            stills = blocks.permute(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, 1, side * side)
            patches.append(stills.expand(-1, -1, vision.temporal_patch_size, -1).flatten(1))
        grid = torch.tensor([(1, image.shape[0] // side, image.shape[1] // side) for image in images])
        pixels = torch.cat(patches).to(tower.patch_embed.proj.weight.dtype)
        output = tower(pixels, grid_thw=grid.to(pixels.device))
        return torch.stack([output.pooler_output, *(getattr(output, "deepstack_features", None) or ())], dim=1)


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
    query, key, value = block.attn.qkv(block.norm1(hidden)).unflatten(1, (3, block.attn.num_heads, -1)).unbind(1)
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
