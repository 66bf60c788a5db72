"""The size and colours in which a model sees an image. Workers import this file, so it needs no torch."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from vlrl.errors import UserError
from vlrl.types import Media, Size

MAX_ASPECT_RATIO = 200


def _require_usual_shape(size: Size) -> None:
    if max(size) > MAX_ASPECT_RATIO * min(size):
        raise ValueError(f"a {size[0]}x{size[1]} image is beyond the aspect-ratio limit of {MAX_ASPECT_RATIO}")


def smart_resize(height: int, width: int, factor: int, min_pixels: int, max_pixels: int) -> tuple[int, int]:
    """Apply Qwen's rule: the sides become multiples of `factor`, never 0, with an area inside the limits."""
    _require_usual_shape((width, height))
    rows = max(1, round(height / factor))
    columns = max(1, round(width / factor))
    if rows * columns * factor**2 > max_pixels:
        shrink = math.sqrt(height * width / max_pixels)
        rows = max(1, math.floor(height / shrink / factor))
        columns = max(1, math.floor(width / shrink / factor))
    elif rows * columns * factor**2 < min_pixels:
        return _smallest_size(height, width, factor, min_pixels)
    return rows * factor, columns * factor


def _smallest_size(height: int, width: int, factor: int, min_pixels: int) -> tuple[int, int]:
    """Scale the image to `min_pixels`, rounding both sides up."""
    scale = math.sqrt(min_pixels / (height * width))
    rows = math.ceil(height * scale / factor)
    columns = math.ceil(width * scale / factor)
    return rows * factor, columns * factor


@dataclass(frozen=True, kw_only=True)
class PixelRule:
    """How an image is resized for a model, and how many tokens it then takes."""

    factor: int
    """The side of the square of pixels behind one token."""
    min_pixels: int
    max_pixels: int

    def with_limits(self, min_pixels: int | None, max_pixels: int | None, section: str) -> "PixelRule":
        """This rule under the limits that a section of the config sets. Raises UserError if they conflict."""
        most = max_pixels or self.max_pixels
        least = min_pixels or min(self.min_pixels, most)
        if most < max(least, self.factor**2):
            raise UserError(
                f"{section}.max_pixels ({most}) must be at least {section}.min_pixels ({least}) "
                f"and one token's {self.factor**2} pixels"
            )
        return replace(self, min_pixels=least, max_pixels=most)

    def resized_size(self, size: Size, token_cap: int = 0) -> Size:
        """The size at which the model sees the image. A `token_cap` above 0 shrinks it towards that many tokens."""
        height, width = smart_resize(size[1], size[0], self.factor, self.min_pixels, self.max_pixels)
        if token_cap and self.token_count((width, height)) > token_cap:
            return min((width, height), self._shrunk_size(size, token_cap), key=self.token_count)
        return width, height

    def _shrunk_size(self, size: Size, token_cap: int) -> Size:
        """The result keeps to the rule's minimum and aspect ratio, so that vLLM's processor leaves it as it is."""
        height, width = smart_resize(size[1], size[0], self.factor, 0, token_cap * self.factor**2)
        width = min(width, MAX_ASPECT_RATIO * height)
        height = min(height, MAX_ASPECT_RATIO * width)
        if height * width < self.min_pixels:
            height, width = _smallest_size(size[1], size[0], self.factor, self.min_pixels)
        return width, height

    def fitting_cap(self, sizes: Sequence[Size], token_budget: int) -> int:
        """The highest cap under which these images fit the budget together, or 1 if even that is too much."""

        def total_tokens(token_cap: int) -> int:
            return sum(self.token_count(self.resized_size(size, token_cap)) for size in sizes)

        caps = range(1, max(token_budget, 1) + 1)
        return max(1, bisect.bisect_right(caps, token_budget, key=total_tokens))

    def resize(self, image: Image.Image, token_cap: int = 0) -> Image.Image:
        return image.resize(self.resized_size(image.size, token_cap), Image.Resampling.BICUBIC)

    def media(self, image: Image.Image, token_cap: int = 0) -> Media:
        """An upright RGB image, as the model is given it."""
        return Media.of_image(self.resize(image, token_cap), image.size)

    def token_count(self, resized: Size) -> int:
        return (resized[0] // self.factor) * (resized[1] // self.factor)


@dataclass(frozen=True, kw_only=True)
class ProcessorGridRule(PixelRule):
    """For a processor that sizes images by Qwen's rule itself. vlrl resizes only where it wants another size."""

    processor_rule: PixelRule

    def media(self, image: Image.Image, token_cap: int = 0) -> Media:
        size = self.resized_size(image.size, token_cap)
        if size == self.processor_rule.resized_size(image.size):
            return replace(Media.of_image(image), processed_size=size)
        return super().media(image, token_cap)


@dataclass(frozen=True, kw_only=True)
class UnresizedRule(PixelRule):
    """For any other processor. It gets each image as it is, and its limits are those of its tiles together."""

    fixed_size: Size | None
    """The size at which the model sees every image, if there is one such size."""

    def resized_size(self, size: Size, token_cap: int = 0) -> Size:
        if not self.fixed_size:  # A processor that keeps the aspect ratio could round a side to nothing.
            _require_usual_shape(size)
        return self.fixed_size or size

    def fitting_cap(self, sizes: Sequence[Size], token_budget: int) -> int:
        """A smaller image need not get fewer tokens, so none is shrunk."""
        return 0

    def media(self, image: Image.Image, token_cap: int = 0) -> Media:
        return replace(Media.of_image(image), processed_size=self.resized_size(image.size))


def as_rgb(image: Image.Image) -> Image.Image:
    return _on_white(_eight_bit(image))


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale deep grey to 8 bits. Pillow's own conversion clips it at 255, which turns nearly all of it white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    white = _white_level(image.mode, float(values.max()))
    grey = np.rint(values.clip(0) * (255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _white_level(mode: str, peak: float) -> float:
    """The top of the smallest usual range that holds the image's brightest value."""
    if mode.startswith("I;16"):
        return 65535
    levels = (1, 255, 65535) if mode == "F" else (255, 65535)
    return next((level for level in levels if peak <= level), peak)


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image.convert("RGB")
    layer = image.convert("RGBA")
    canvas = Image.new("RGB", image.size, "white")
    canvas.paste(layer, mask=layer)
    return canvas
