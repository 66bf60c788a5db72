"""Images and clips: their pixels, their sizes, and the marks that stand for them in a message."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

Size = tuple[int, int]  # The width comes first.

IMAGE_MARK = "<image>"
VIDEO_MARK = "<video>"


@dataclass(frozen=True, kw_only=True)
class Timing:
    """Which frames of a video were sampled for a clip.

    Models take a frame's time to be its index over the rate. So a video whose rate varies counts as one that has its
    average rate throughout, and an index stands for the frame that is on screen at that time.
    """

    indices: tuple[int, ...]
    source_fps: float
    source_frame_count: int
    """How many frames the sampled ones were chosen from."""

    @property
    def seconds(self) -> list[float]:
        """The time of each sampled frame, counted from the video's first frame."""
        return [index / self.source_fps for index in self.indices]

    def as_metadata(self) -> dict[str, Any]:
        """The same facts as the fields of transformers' `VideoMetadata`, which vLLM takes too."""
        return {
            "fps": self.source_fps,
            "total_num_frames": self.source_frame_count,
            "frames_indices": list(self.indices),
            "duration": self.source_frame_count / self.source_fps,
        }


@dataclass(frozen=True)
class MediaShape:
    """All that the tokens of an image or a clip depend on, so that they can be counted without any pixels."""

    size: Size
    timing: Timing | None = None
    """An image has none."""

    @property
    def is_clip(self) -> bool:
        return self.timing is not None

    @property
    def frame_count(self) -> int:
        return len(self.timing.indices) if self.timing else 1

    @property
    def mark(self) -> str:
        """What stands in its place in a message."""
        return VIDEO_MARK if self.is_clip else IMAGE_MARK


@dataclass(frozen=True, kw_only=True, eq=False)
class Media:
    """An image or a clip, as the model is given it."""

    frames: NDArray[Any]
    """The pixels as uint8, frames x height x width x 3. An image has one frame."""
    original_size: Size
    """The upright size, before any resizing."""
    processed_size: Size | None = None
    """The size that the model's processor will give the frames, where vlrl has not resized them itself."""
    timing: Timing | None = None
    """An image has none."""

    @classmethod
    def of_image(cls, image: Image | NDArray[Any], original_size: Size | None = None) -> Media:
        """Wrap one RGB image. If it has been resized, `original_size` is the size that it had before."""
        import numpy as np

        pixels = np.array(image)
        height, width = pixels.shape[:2]
        return cls(frames=pixels[None], original_size=original_size or (width, height))

    @classmethod
    def blank(cls, shape: MediaShape) -> Media:
        """Black frames of this shape, which take no memory."""
        import numpy as np

        width, height = shape.size
        frames = np.broadcast_to(np.uint8(0), (shape.frame_count, height, width, 3))
        return cls(frames=frames, original_size=shape.size, timing=shape.timing)

    @property
    def size(self) -> Size:
        return self.frames.shape[2], self.frames.shape[1]

    @property
    def seen_size(self) -> Size:
        """The size at which the model sees it, which boxes in pixels refer to."""
        return self.processed_size or self.size

    @property
    def is_clip(self) -> bool:
        return self.timing is not None

    @property
    def shape(self) -> MediaShape:
        return MediaShape(self.size, self.timing)


Content = Sequence[str | Media]
"""What a tool's reply or an observation holds: pieces of text and media, in order."""


def shapes_of(media: Sequence[Media]) -> list[MediaShape]:
    return [item.shape for item in media]


def split_at_marks(text: str, marks: Collection[str]) -> tuple[list[str], list[str]]:
    """The texts around these marks, and the marks between them.

    Callers name only the kinds of media that the row has, so that `<video>` is plain text in a question about HTML.
    """
    if not marks:
        return [text], []
    pieces = re.split(f"({'|'.join(marks)})", text)
    return pieces[::2], pieces[1::2]


@dataclass(frozen=True)
class Video:
    """One of a row's clips, as a reward sees it."""

    frames: list[Image]
    """The frames that the model was shown: upright RGB, at the size at which it saw them."""
    seconds: list[float]
    """When each of them appears, counted from the video's first frame."""
