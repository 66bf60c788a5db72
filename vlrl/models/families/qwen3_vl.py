"""Qwen3-VL, dense. Its DeepStack features, interleaved M-RoPE and 32-pixel grid come from its own modules."""

from vlrl.models.families.qwen2_5_vl import Qwen25VL


class Qwen3VL(Qwen25VL):
    model_types = ("qwen3_vl",)
    box_frame = "grid_1000"
    runs_on_megatron = False
