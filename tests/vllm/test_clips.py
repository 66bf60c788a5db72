"""What vLLM's own processing makes of a clip, short of starting an engine."""

import pytest

from tests.support.backends import prompt_format_of
from tests.support.clips import noise_clip
from vlrl.engines.vllm.clips import as_video
from vlrl.engines.vllm.internals.inputs import prepare_vllm

pytestmark = pytest.mark.vllm


def test_a_time_step_keeps_its_length_in_bfloat16(tiny_vl):
    from vllm.config import ModelConfig
    from vllm.multimodal import MULTIMODAL_REGISTRY

    prepare_vllm(tiny_vl)
    frames, metadata = as_video(noise_clip(0, (56, 56), 8, 100, 30.0), prompt_format_of(tiny_vl).family)
    del metadata["do_sample_frames"]
    info = MULTIMODAL_REGISTRY.create_processor(ModelConfig(str(tiny_vl), dtype="bfloat16")).info
    given = {"text": "<|video_pad|>", "videos": [frames], "video_metadata": [metadata]}
    inputs = info.ctx.call_hf_processor(info.get_hf_processor(), given, {"do_resize": False})
    assert inputs["second_per_grid_ts"].item() == pytest.approx(2 * 100 / (8 * 30), rel=1e-5)
