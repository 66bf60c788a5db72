"""Recognises the values that stand for an image or other media, and reads such a cell in any of its forms."""

import base64
import binascii
import re
from typing import Any, Literal
from urllib.parse import unquote, unquote_to_bytes

from vlrl.data.problems import BadRow, shown
from vlrl.system.literals import read_literal

MediaKind = Literal["image", "video", "audio"]

# Some of these cannot be decoded. They are listed so that such a file is refused by name, and not passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".jp2", ".j2k"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".ico", ".tga", ".heic", ".heif", ".jxl", ".dcm", ".svg"),
)
VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv", ".3gp", ".ogv"),
    *(".m2ts", ".mxf", ".y4m", ".h264", ".hevc"),
)
AUDIO_SUFFIXES = (".wav", ".mp3", ".flac", ".ogg", ".opus", ".m4a", ".aac")
_SUFFIXES: dict[MediaKind, tuple[str, ...]] = {
    "image": IMAGE_SUFFIXES,
    "video": VIDEO_SUFFIXES,
    "audio": AUDIO_SUFFIXES,
}
_FIRST_BYTES: dict[MediaKind, re.Pattern[bytes]] = {
    "image": re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|BM....\0\0|II\*\0|MM\0\*|....ftyp(avi|hei)", re.S),
    "video": re.compile(rb"....ftyp|\x1aE\xdf\xa3|RIFF....AVI", re.S),
    "audio": re.compile(rb"RIFF....WAVE|ID3|fLaC|OggS", re.S),
}
_BASE64_START = re.compile(r"[A-Za-z0-9+/_-]{32}")
_MAX_PATH_CHARS = 2000


def media_kind(value: Any) -> MediaKind | None:
    """What kind of media the value is, or holds at any depth, going by its first bytes or its file suffix."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return next(filter(None, map(media_kind, value)), None)
    if isinstance(value, bytes):
        return next((kind for kind, start in _FIRST_BYTES.items() if start.match(value)), None)
    return _kind_of_text(value) if isinstance(value, str) else None


def _kind_of_text(text: str) -> MediaKind | None:
    encoded_kind = _kind_of_base64(text.removeprefix("['").removeprefix('["'))
    if encoded_kind:
        return encoded_kind
    is_one_line = len(text) <= _MAX_PATH_CHARS and "\n" not in text
    path = text.rstrip("]'\" ").lower() if is_one_line else ""  # A table's cell may hold a list of paths.
    if "://" in path:
        path = path.partition("?")[0]
    for kind, suffixes in _SUFFIXES.items():
        if path.endswith(suffixes) or text.startswith(f"data:{kind}/"):
            return kind
    return None


def _kind_of_base64(text: str) -> MediaKind | None:
    start = _BASE64_START.match(text)
    kind = media_kind(base64.b64decode(start[0], altchars="-_")) if start else None
    return None if kind == "audio" else kind  # The three letters that begin an MP3 file say too little.


def listed_images(cell: Any) -> list[Any]:
    """The images in one column of a row. In a table, several are written as a list in one cell."""
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):
        items = read_literal(cell, numpy_lists=True)
        if isinstance(items, list):
            return items
    if isinstance(cell, list):
        return cell
    return [] if cell in (None, "") else [cell]


def is_still_image(value: Any) -> bool:
    """Whether the value is one image. A GIF is not counted, since among videos it is a clip."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value.get("image")
    if not isinstance(value, str | bytes) or media_kind(value) != "image":
        return False
    if isinstance(value, bytes):
        return not value.startswith(b"GIF8")
    return not (value[-4:].lower() == ".gif" or value.startswith("data:image/gif"))


def read_image(value: Any, index: int) -> bytes | str:
    """Return an image's encoded bytes, or its path."""
    image = read_file(value, f"image {index}")
    if isinstance(image, str) and image[-8:].lower().endswith(VIDEO_SUFFIXES):
        raise BadRow(f"image {index} is the video {shown(image)}; name its column with columns: {{videos: NAME}}")
    return image


def read_file(value: Any, name: str) -> bytes | str:
    """Return the encoded bytes or the path of an image or a video. `name` is what a message calls it."""
    if isinstance(value, dict):
        encoded = value.get("bytes")
        if encoded and isinstance(encoded, str) and not encoded.startswith("data:"):
            return _from_base64(encoded, name)  # JSON has no bytes.
        value = next((value[key] for key in ("bytes", "path", "image", "url") if value.get(key)), value)
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str):
        raise BadRow(f"{name} must be bytes, {{bytes, path}}, a path, base64 or a data URI, not {shown(value)}")
    if _kind_of_base64(value):
        return _from_base64(value, name)
    if value.startswith("data:"):
        header, _, body = value.partition(",")
        return _from_base64(unquote(body), name) if header.endswith(";base64") else unquote_to_bytes(body)
    if value.startswith("file://"):
        return unquote(value.removeprefix("file://"))
    if "://" in value:
        raise BadRow(f"{name} is a URL, and URLs are not fetched; download {shown(value)} and give its path")
    return value


def _from_base64(text: str, name: str) -> bytes:
    try:
        return base64.b64decode(text + "==", altchars="-_")
    except (binascii.Error, ValueError) as error:
        raise BadRow(f"{name} is not valid base64") from error
