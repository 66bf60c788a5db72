"""How a clip reaches vLLM: as the very frames and times that the trainer has, so that nothing is sampled twice."""

import base64
import io
import json
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from vlrl.models.family import Family, VisionFamily
from vlrl.types import Media

LOADER_NAME = "vlrl"
_FRAME_NOTE = "vlrl_frame"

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


def as_frame(tile: NDArray[Any]) -> Image.Image:
    """An image with a note that it is one frame of a clip, and is to be neither resized nor split."""
    image = Image.fromarray(tile)
    image.info[_FRAME_NOTE] = "yes"
    return image


def image_url(image: Image.Image) -> str:
    """A PNG file keeps both the pixels and a frame's note."""
    notes = PngInfo()
    if _FRAME_NOTE in image.info:
        notes.add_text(_FRAME_NOTE, "yes")
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1, pnginfo=notes)
    return "data:image/png;base64," + base64.b64encode(file.getbuffer()).decode()


def is_frame(image: Any) -> bool:
    return _FRAME_NOTE in getattr(image, "info", {})
