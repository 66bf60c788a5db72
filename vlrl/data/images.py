"""The one place where an image is decoded: upright, RGB, and flattened onto white."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import BinaryIO, NamedTuple

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from vlrl.data.problems import BadRow
from vlrl.models.pixels import as_rgb
from vlrl.types import Size

MAX_IMAGE_PIXELS = 89_000_000  # This is just under the size at which Pillow suspects a decompression bomb.
# The formats are named because Pillow would also run Ghostscript on a PostScript file.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "ICO", "TGA")
_ANIMATION_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)


class ImageRef(NamedTuple):
    """Where an image's or a video's encoded bytes lie: a file of its own, or a span of a row store."""

    path: str
    offset: int = 0
    length: int = -1

    def read(self) -> bytes:
        with self._reading(), open(self.path, "rb") as file:
            file.seek(self.offset)
            return file.read(self.length)

    def opened(self) -> BinaryIO:
        """The bytes as a file. One of its own is not read into memory, since a video may be huge."""
        if self.length >= 0:
            return io.BytesIO(self.read())
        with self._reading():
            return open(self.path, "rb")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            problem = f"cannot be read from {self.path[:300]!r}: {getattr(error, 'strerror', error)}"
            if isinstance(error, FileNotFoundError):
                problem += "; `image_root` says where paths start"
            raise BadRow(problem) from error


def load_images(refs: Sequence[ImageRef]) -> list[Image.Image]:
    return [decode(ref.read()) for ref in refs]


def upright_size(data: bytes) -> Size:
    """The image's size once its EXIF orientation is applied. Most formats give it without being decoded."""
    with _opened(data) as image:
        is_sideways = image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS_ORIENTATIONS
        if is_sideways and image.format != "TIFF":  # Pillow gives a TIFF's size upright already.
            return image.height, image.width
        return image.size


def decode(data: bytes) -> Image.Image:
    with _opened(data) as image:
        _refuse_further_pages(image)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        flat = as_rgb(image)
    flat.info = {}  # Without its EXIF data, nothing downstream turns it again.
    return flat


def is_animation(data: bytes) -> bool:
    """Whether it has frames after the one that `decode` gives. A JPEG's or a TIFF's further pictures are not frames."""
    with _opened(data) as image:
        return image.format in _ANIMATION_FORMATS and getattr(image, "is_animated", False)


def _refuse_further_pages(image: Image.Image) -> None:
    """A scanned document's later pages would be lost. A much smaller second frame is only a preview."""
    if image.format != "TIFF" or not getattr(image, "is_animated", False):
        return
    first_area = image.width * image.height
    image.seek(1)
    if image.width * image.height > first_area / 2:
        raise BadRow("is a TIFF of several pages; save each page as an image of its own")
    image.seek(0)


@cache
def _installed_formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in FORMATS if name in Image.OPEN)


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(data), formats=_installed_formats()) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except BadRow:
        raise
    except Image.DecompressionBombError as error:
        raise BadRow(f"has more than the limit of {MAX_IMAGE_PIXELS:,} pixels; scale it down") from error
    except UnidentifiedImageError as error:
        raise BadRow(f"is damaged, or in none of the formats {', '.join(FORMATS)}") from error
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        raise BadRow(f"is damaged: {error}") from error
