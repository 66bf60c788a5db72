"""Inside vLLM's processing of requests: taking clips as vlrl sends them."""

import io
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from vlrl.engines.vllm.clips import LOADER_NAME, Video, is_frame
from vlrl.models.files import read_json

_FRAME_ARGUMENTS = {"do_image_splitting": False, "do_resize": False}
_STEP_SECONDS = "second_per_grid_ts"


def prepare_vllm(model_folder: Path) -> None:
    """Call this in the process in which vLLM turns requests into the model's inputs, before it starts."""
    _register_array_loader()
    _keep_times_exact()
    if read_json(model_folder / "config.json").get("model_type") == "smolvlm":
        _take_frames_as_they_are()


def _register_array_loader() -> None:
    from vllm.multimodal.video import VIDEO_LOADER_REGISTRY, VideoLoader

    @VIDEO_LOADER_REGISTRY.register(LOADER_NAME)
    class ArrayLoader(VideoLoader):
        """Reads what `video_url` wrote."""

        @classmethod
        def load_bytes(cls, data: bytes, **_: Any) -> Video:
            with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
                return arrays["frames"], json.loads(arrays["metadata"].item())


def _keep_times_exact() -> None:
    from vllm.multimodal.processing.context import InputProcessingContext

    cast_to_models_dtype = InputProcessingContext._postprocess_output

    def cast_all_but_times(context: Any, output: Any) -> Any:
        """In bfloat16, the length of Qwen2.5-VL's time step would be rounded, and its positions would drift."""
        result = cast_to_models_dtype(context, output)
        if isinstance(output, dict) and _STEP_SECONDS in output:
            result[_STEP_SECONDS] = output[_STEP_SECONDS]
        return result

    InputProcessingContext._postprocess_output = cast_all_but_times


def _take_frames_as_they_are() -> None:
    """vLLM processes all of SmolVLM2's images alike, and would cut a clip's frames into tiles as it does photos."""
    from vllm.model_executor.models.smolvlm import SmolVLMMultiModalProcessor

    process = SmolVLMMultiModalProcessor._apply_hf_processor_main
    prompt_updates = SmolVLMMultiModalProcessor._get_prompt_updates

    def images_in(items: Any) -> list[Image.Image]:
        return items["image"].get_all() if "image" in items else []

    def process_each(processor: Any, mm_items: Any, hf_kwargs: Any) -> Any:
        images = images_in(mm_items)
        if not any(map(is_frame, images)):
            return process(processor, mm_items, hf_kwargs)
        outputs = []
        for image in images:
            alone = processor.info.parse_mm_data({"image": [image]})
            arguments = {**hf_kwargs, **_FRAME_ARGUMENTS} if is_frame(image) else hf_kwargs
            outputs.append(process(processor, alone, arguments))
        joined = outputs[0]
        for name in ("pixel_values", "pixel_attention_mask", "num_patches"):
            joined[name] = torch.cat([output[name] for output in outputs])
        return joined

    def update_each(processor: Any, mm_items: Any, hf_processor_mm_kwargs: Any, out_mm_kwargs: Any) -> Any:
        images = images_in(mm_items)
        (of_photos,) = prompt_updates(processor, mm_items, hf_processor_mm_kwargs, out_mm_kwargs)
        if not any(map(is_frame, images)):
            return [of_photos]
        frame_arguments = {**hf_processor_mm_kwargs, **_FRAME_ARGUMENTS}
        (of_frames,) = prompt_updates(processor, mm_items, frame_arguments, out_mm_kwargs)

        def replacement(index: int) -> Any:
            update = of_frames if is_frame(images[index]) else of_photos
            return update.replacement(index)

        return [replace(of_photos, replacement=replacement)]

    SmolVLMMultiModalProcessor._apply_hf_processor_main = process_each
    SmolVLMMultiModalProcessor._get_prompt_updates = update_each
