"""How a clip reaches vLLM: as the very frames and times that the trainer has, so that nothing is sampled twice."""

import base64
import io
import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlrl.models.family import Family, VisionFamily
from vlrl.types import Media

LOADER_NAME = "vlrl"
_STEP_SECONDS = "second_per_grid_ts"

Video = tuple[NDArray[Any], dict[str, Any]]  # These are the frames and their metadata, as vLLM takes them.


def as_video(clip: Media, family: Family) -> Video:
    assert isinstance(family, VisionFamily)
    return clip.frames, family.vllm_clip_metadata(clip.shape) | {"do_sample_frames": False}


def video_url(video: Video) -> str:
    """A video file could not hold a sampled clip's times, so the server is sent the arrays themselves."""
    frames, metadata = video
    file = io.BytesIO()
    np.savez(file, frames=frames, metadata=json.dumps(metadata))
    return "data:video/x-npz;base64," + base64.b64encode(file.getbuffer()).decode()


def prepare_vllm() -> None:
    """Call this in the process in which vLLM turns requests into the model's inputs, before it starts."""
    from vllm.multimodal.processing.context import InputProcessingContext
    from vllm.multimodal.video import VIDEO_LOADER_REGISTRY, VideoLoader

    @VIDEO_LOADER_REGISTRY.register(LOADER_NAME)
    class ArrayLoader(VideoLoader):
        """Reads what `video_url` wrote."""

        @classmethod
        def load_bytes(cls, data: bytes, **_: Any) -> Video:
            with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
                return arrays["frames"], json.loads(arrays["metadata"].item())

    cast_to_models_dtype = InputProcessingContext._postprocess_output

    def cast_all_but_times(context: Any, output: Any) -> Any:
        """In bfloat16, the length of Qwen2.5-VL's time step would be rounded, and its positions would drift."""
        result = cast_to_models_dtype(context, output)
        if isinstance(output, dict) and _STEP_SECONDS in output:
            result[_STEP_SECONDS] = output[_STEP_SECONDS]
        return result

    InputProcessingContext._postprocess_output = cast_all_but_times
