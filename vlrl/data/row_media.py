"""Finds a row's images and clips, in its columns or its messages, and gives each a mark in its prompt."""

from dataclasses import dataclass
from typing import Any

from vlrl.data.media import listed_images, media_kind
from vlrl.data.messages import Conversation
from vlrl.data.problems import BadRow
from vlrl.data.record import Cell, Record
from vlrl.data.videos import listed_clips, read_clip
from vlrl.types import IMAGE_MARK, VIDEO_MARK, Message


@dataclass(frozen=True)
class RowMedia:
    """A row's images and clips, as it gives them."""

    images: list[Any]
    clips: list[Any]
    image_columns: list[str]
    embedded_columns: list[str]
    """The columns that hold a clip's bytes, which are too large to send to rewards."""


def take_media(record: Record, conversation: Conversation) -> RowMedia:
    image_cells = record.take_all("images")
    images = [image for cell in image_cells for image in listed_images(cell.value)]
    clip_cells = _take_clip_cells(record, conversation, has_images=bool(images or conversation.images))
    clips = [clip for cell in clip_cells for clip in listed_clips(cell.value)]
    if images and conversation.images:
        raise BadRow("images come both inside the messages and in a column; keep one of the two")
    if clips and conversation.clips:
        raise BadRow("videos come both inside the messages and in a column; keep one of the two")
    media = RowMedia(
        images=images or conversation.images,
        clips=clips or conversation.clips,
        image_columns=[cell.name for cell in image_cells if cell.value],
        embedded_columns=[cell.name for cell in clip_cells if _has_bytes(cell.value)],
    )
    if not media.images and not media.clips:
        _take_typed_path(record, media)
    return media


def _take_clip_cells(record: Record, conversation: Conversation, has_images: bool) -> list[Cell]:
    """Beside an image, a column called `video` often holds only the name of the video that the image is from."""
    if record.columns.videos:
        return record.take_all("videos")
    cell = record.peek("videos")
    has_mark = any(VIDEO_MARK in message["content"] for message in conversation.messages)
    is_a_name = has_images and not has_mark and not media_kind(cell.value)
    return [] if is_a_name else record.take_all("videos")


def _take_typed_path(record: Record, media: RowMedia) -> None:
    """Video-R1 has one column, `path`, for both kinds, and its `data_type` says which the row has."""
    kind = record.values.get("data_type")
    path = record.values.get("path")
    if kind not in ("image", "video") or not path or "path" in record.columns.unused:
        return
    record.mark_read("path", "data_type")
    if kind == "image":
        media.images.extend(listed_images(path))
    else:
        media.clips.extend(listed_clips(path))


def _has_bytes(cell: Any) -> bool:
    clips = [read_clip(clip, index) for index, clip in enumerate(listed_clips(cell))]
    return any(isinstance(file, bytes) for clip in clips for file in clip.files)


def place_marks(messages: list[Message], media: RowMedia) -> None:
    """If a prompt marks the place of no image, or of no clip, they all go at the start of its first user message."""
    first = next(message for message in messages if message["role"] == "user")
    for mark, count in ((VIDEO_MARK, len(media.clips)), (IMAGE_MARK, len(media.images))):
        if not any(mark in message["content"] for message in messages):
            first["content"] = mark * count + first["content"]
