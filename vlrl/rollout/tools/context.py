"""What a tool may know of the row that it is called for."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from PIL.Image import Image

from vlrl.errors import UserError, counted
from vlrl.grading.geometry import GRID, convert
from vlrl.types import BoxFrame, Size


@dataclass(frozen=True, kw_only=True)
class ToolContext:
    """The row's images and their sizes. It never holds the ground truth."""

    original_sizes: tuple[Size, ...] = ()
    resized_sizes: tuple[Size, ...] = ()
    """The sizes at which the model sees the images."""
    box_frame: BoxFrame | None = "pixels"
    _load_images: Callable[[], list[Image]] = field(default=list, repr=False, compare=False)

    @cached_property
    def images(self) -> list[Image]:
        """The row's images, as upright RGB at their original size. They are read on first use."""
        return self._load_images()

    def to_original(self, box: Sequence[float], image: int = 0) -> tuple[int, int, int, int]:
        """A box as the model wrote it, in whole pixels of the original image and clamped to it."""
        if image not in range(len(self.original_sizes)):
            raise UserError(f"there is no image {image}; the question has {counted(len(self.original_sizes), 'image')}")
        if len(box) != 4 or not all(map(math.isfinite, box)):
            raise UserError("a box is four numbers: x1, y1, x2, y2")
        if self.box_frame is None:  # This is the config's fault, so it is not sent to the model as its mistake.
            raise ValueError("it is not known how the model writes boxes; set model.box_frame")
        frame = self.resized_sizes[image] if self.box_frame == "pixels" else GRID
        width, height = frame
        x1, x2 = (min(max(x, 0), width) for x in box[::2])
        y1, y2 = (min(max(y, 0), height) for y in box[1::2])
        if x2 <= x1 or y2 <= y1:
            raise UserError(f"a box needs x1 < x2 and y1 < y2, inside the image of {width} x {height}")
        _, corners = convert([("", (x1, y1, x2, y2))], frame, self.original_sizes[image])[0]
        x1, y1, x2, y2 = corners
        return round(x1), round(y1), round(x2), round(y2)
