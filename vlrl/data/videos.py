"""A row's clips: the forms in which a cell gives them, and how a worker measures and loads them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
from PIL import Image
from pydantic import ValidationError

from vlrl.data.decoding import examine, read_frames
from vlrl.data.images import ImageRef, decode
from vlrl.data.media import is_still_image, listed_images, read_file
from vlrl.data.problems import BadRow
from vlrl.processing.video import ClipSettings, VideoInfo
from vlrl.types import Media, MediaShape, Size, Video
from vlrl.workers.jobs import reporting

_CONTENT_KEYS = ("video", "video_url", "frames", "bytes", "path", "url")
_HASHED_PIECE_BYTES = 1 << 20
FileT = TypeVar("FileT")
OtherFileT = TypeVar("OtherFileT")


@dataclass(frozen=True)
class ClipSource(Generic[FileT]):
    """One clip as its row gives it."""

    files: list[FileT]
    """One video, or else the images that are its frames."""
    is_frame_list: bool
    settings: dict[str, Any]
    """The row's own ClipSettings for it."""

    def with_files(self, convert: Callable[[FileT], OtherFileT]) -> ClipSource[OtherFileT]:
        return ClipSource([convert(file) for file in self.files], self.is_frame_list, self.settings)


def listed_clips(cell: Any) -> list[Any]:
    """The clips in one column of a row. A plain list of images is the frames of one clip."""
    items = listed_images(cell)
    if items and all(map(is_still_image, items)):
        return [items]
    return items


def unread_keys(clip: Any) -> dict[str, Any]:
    """The keys of a clip's mapping that vlrl does not apply."""
    if not isinstance(clip, dict):
        return {}
    known = (*_CONTENT_KEYS, "type", *ClipSettings.model_fields)
    return {key: value for key, value in clip.items() if key not in known and value is not None}


def read_clip(value: Any, index: int) -> ClipSource[bytes | str]:
    """Each of the clip's files comes out as its bytes or its path."""
    name = f"video {index}"
    settings = {}
    if isinstance(value, dict):
        settings = _settings_in(value, name)
        value = value.get("video") or value.get("video_url") or value.get("frames") or value
    if not isinstance(value, list):
        return ClipSource([read_file(value, name)], is_frame_list=False, settings=settings)
    if not value:
        raise BadRow(f"{name} is an empty list of frames")
    frames = [read_file(frame, f"{name}, frame {number}") for number, frame in enumerate(value)]
    return ClipSource(frames, is_frame_list=True, settings=settings)


def _settings_in(clip: dict[str, Any], name: str) -> dict[str, Any]:
    given = {key: value for key, value in clip.items() if key in ClipSettings.model_fields}
    try:
        return ClipSettings(**given).model_dump(exclude_none=True)
    except ValidationError as error:
        first = error.errors()[0]
        key = "".join(map(str, first["loc"])) or "settings"
        raise BadRow(f"{name} has an unusable {key}: {first['msg']}") from error


def measure(clip: ClipSource[ImageRef]) -> VideoInfo:
    """Read all of a clip. Raises BadRow if any of it is damaged."""
    if clip.is_frame_list:
        sizes = [_listed_frame(clip, number).size for number in reporting(range(len(clip.files)))]
        return VideoInfo(sizes[0], len(sizes), fps=None, settings=clip.settings)
    with clip.files[0].opened() as file:
        timeline, size = examine(file)
    return VideoInfo(size, len(timeline.seconds), timeline.fps, clip.settings)


def content_digest(clip: ClipSource[ImageRef]) -> bytes:
    """A hash of the clip's files, which are read in pieces."""
    digest = hashlib.sha256()
    for ref in clip.files:
        with ref.opened() as file:
            read_piece = partial(file.read, _HASHED_PIECE_BYTES)
            for piece in reporting(iter(read_piece, b"")):
                digest.update(piece)
    return digest.digest()


def load_clip(clip: ClipSource[ImageRef], shape: MediaShape) -> Media:
    width, height = shape.size
    frames = np.empty((shape.frame_count, height, width, 3), np.uint8)
    original_size: Size = shape.size
    for place, (image, _) in enumerate(_sampled_frames(clip, shape)):
        original_size = image.size
        frames[place] = np.asarray(_resized(image, shape))
    return Media(frames=frames, original_size=original_size, timing=shape.timing)


def load_videos(clips: Sequence[ClipSource[ImageRef]], shapes: Sequence[MediaShape]) -> list[Video]:
    """The clips as a reward gets them."""
    videos = []
    for clip, shape in zip(clips, shapes, strict=True):
        video = Video(frames=[], seconds=[])
        for image, seconds in _sampled_frames(clip, shape):
            video.frames.append(_resized(image, shape))
            video.seconds.append(seconds)
        videos.append(video)
    return videos


def _sampled_frames(clip: ClipSource[ImageRef], shape: MediaShape) -> Iterator[tuple[Image.Image, float]]:
    assert shape.timing
    if clip.is_frame_list:
        for index in reporting(shape.timing.indices):
            number = min(index, len(clip.files) - 1)
            yield _listed_frame(clip, number), number / shape.timing.source_fps
    else:
        with clip.files[0].opened() as file:
            yield from read_frames(file, shape.timing.indices)


def _listed_frame(clip: ClipSource[ImageRef], number: int) -> Image.Image:
    try:
        return decode(clip.files[number].read())
    except BadRow as error:
        raise BadRow(f"has a frame, number {number}, that {error}") from error


def _resized(frame: Image.Image, shape: MediaShape) -> Image.Image:
    return frame.resize(shape.size, Image.Resampling.BICUBIC)
