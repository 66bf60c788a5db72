"""SmolVLM (Idefics3), with image splitting off: every image is one square tile."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from vlrl.errors import UserError
from vlrl.models.attention import AttentionPlan, attend
from vlrl.models.family import VisionFamily
from vlrl.models.layers import LayerRunner
from vlrl.models.pixels import PixelRule
from vlrl.types import Media


class SmolVLM(VisionFamily):
    model_types = ("idefics3",)
    decoder_name = "model.text_model"
    vision_names = ("model.vision_model", "model.connector")
    placeholder_tokens = ("<image>", "<fake_token_around_image>", "<global-img>")
    image_wrapping = (("<fake_token_around_image>", "<global-img>"), ("<fake_token_around_image>",))
    vllm_processor_args: ClassVar[dict[str, Any]] = {"do_image_splitting": False, "do_resize": False}

    @property
    def token_side(self) -> int:
        return self.config.vision_config.patch_size * self.config.scale_factor

    def pixel_rule(self, min_pixels: int | None, max_pixels: int | None) -> PixelRule:
        vision = self.config.vision_config
        area = vision.image_size**2
        if not (min_pixels or 0) <= area <= (max_pixels or area):
            raise UserError(f"data.min_pixels and data.max_pixels must admit {area}: SmolVLM sees every image at that")
        return PixelRule(
            factor=self.token_side,
            min_pixels=area,
            max_pixels=area,
            square_side=vision.image_size,
            resample=Image.Resampling.LANCZOS,
        )

    def exported_image_settings(self, rule: PixelRule) -> dict[str, Any]:
        return {**self.image_settings, "do_image_splitting": False}

    def vision_blocks(self, model: Any) -> Sequence[nn.Module]:
        return model.model.vision_model.encoder.layers

    def tune_vision(self, model: Any, runner: LayerRunner) -> None:
        for block in self.vision_blocks(model):
            block.forward = partial(_block_forward, block, runner)

    def image_features(self, model: Any, media: Sequence[Media], device: torch.device) -> Tensor:
        tower = model.model.vision_model
        images = [torch.tensor(item.frames[0], device=device) for item in media]
        pixels = self.normalised(torch.stack(images)).permute(0, 3, 1, 2).to(tower.dtype)
        return model.model.connector(tower(pixels).last_hidden_state).flatten(0, 1)[:, None]


def _before_attention(block: Any, hidden: Tensor) -> tuple[Tensor, ...]:
    attention = block.self_attn
    normed = block.layer_norm1(hidden)
    projections = (attention.q_proj, attention.k_proj, attention.v_proj)
    return tuple(project(normed).unflatten(1, (attention.num_heads, -1)) for project in projections)


def _after_attention(block: Any, hidden: Tensor, attended: Tensor) -> Tensor:
    hidden = hidden + block.self_attn.out_proj(attended.flatten(1))
    return hidden + block.mlp(block.layer_norm2(hidden))


def _block_forward(block: nn.Module, runner: LayerRunner, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    images, patches = hidden_states.shape[:2]
    attention = partial(attend, plan=AttentionPlan.windows(np.full(images, patches), hidden_states.device))
    flat = runner.run(_before_attention, _after_attention, block, hidden_states.flatten(0, 1), (), attention)
    return flat.view_as(hidden_states)
