"""The page's pictures. Each goes in small, and then as many as fit take their full saved size."""

import base64
import io
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from PIL import Image

from vlrl.runs.thumbnails import STRIP_ENDING

_SMALL_SIDE_PIXELS = 256
_SMALL_STRIP_PIXELS = 640  # A clip's strip of frames is wide and low.
_SMALL_BYTES = 12_000  # A file below this gains little from shrinking.


class Pictures:
    """The images that the page embeds."""

    def __init__(self) -> None:
        self.embedded: dict[str, str] = {}
        """Each picture in base64, by name. A name holds a checksum, so runs can share it."""
        self._shrunk: dict[str, Path] = {}

    def add(self, folder: Path, name: str) -> int:
        """Returns the bytes that it added. The page marks a picture that is missing or damaged."""
        is_in_folder = name == Path(name).name
        if name in self.embedded or not is_in_folder:
            return 0
        try:
            content = (folder / name).read_bytes()
            if len(content) > _SMALL_BYTES:
                content = _shrink(content, _SMALL_STRIP_PIXELS if name.endswith(STRIP_ENDING) else _SMALL_SIDE_PIXELS)
                self._shrunk[name] = folder / name
        except OSError:
            return 0
        self.embedded[name] = base64.b64encode(content).decode()
        return len(name) + len(self.embedded[name])

    def enlarge(self, names: Iterable[str], budget_bytes: float) -> None:
        for name in names:
            if budget_bytes > 0 and name in self._shrunk:
                with suppress(OSError):
                    whole = base64.b64encode(self._shrunk.pop(name).read_bytes()).decode()
                    budget_bytes -= len(whole) - len(self.embedded[name])
                    self.embedded[name] = whole


def _shrink(jpeg: bytes, side_pixels: int) -> bytes:
    small = io.BytesIO()
    with Image.open(io.BytesIO(jpeg), formats=["JPEG"]) as image:
        image.thumbnail((side_pixels, side_pixels))
        image.save(small, "JPEG", quality=75)
    return small.getvalue()
