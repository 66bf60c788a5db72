"""Qwen3-VL. Its DeepStack features, interleaved M-RoPE and 32-pixel grid come from transformers' modules."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from vlrl.models.families.qwen2_5_vl import Qwen25VL
from vlrl.types import MediaShape


class Qwen3VL(Qwen25VL):
    """A clip is written as a series of images, each after its time in words."""

    model_types: ClassVar[tuple[str, ...]] = ("qwen3_vl",)
    box_frame = "grid_1000"
    normalises_heads = True
    clip_placeholder = "<|vision_start|><|video_pad|><|vision_end|>"

    @property
    def feature_depth(self) -> int:
        return 1 + len(self.config.vision_config.deepstack_visual_indexes)

    def clip_text(self, shape: MediaShape) -> str:
        assert shape.timing
        grid = self.token_grid(shape)
        step_tokens = "<|vision_start|>" + "<|video_pad|>" * (grid.rows * grid.columns) + "<|vision_end|>"
        seconds_by_step = np.reshape(shape.timing.seconds, (grid.steps, self.frames_per_step))
        return "".join(f"<{(seconds[0] + seconds[-1]) / 2:.1f} seconds>{step_tokens}" for seconds in seconds_by_step)

    def position_runs(self, shape: MediaShape) -> list[NDArray[Any]]:
        """Each time step is a run of its own, and is positioned as an image is."""
        grid = self.token_grid(shape)
        one_step = np.indices((1, grid.rows, grid.columns)).reshape(3, -1)
        return [one_step] * grid.steps

    def vllm_clip_metadata(self, shape: MediaShape) -> dict[str, Any]:
        """Its times are written out, so vLLM needs the true rate."""
        assert shape.timing
        return shape.timing.as_metadata()


class Qwen3VLMoe(Qwen3VL):
    """Qwen3-VL with a mixture of experts in its decoder."""

    model_types = ("qwen3_vl_moe",)
    runs_on_megatron = False
    transposes_experts = True
    vllm_arguments: ClassVar[dict[str, Any]] = {
        # transformers always normalises the experts' weights, and may save a config without this key.
        "hf_overrides": {"text_config": {"norm_topk_prob": True}},
    }
