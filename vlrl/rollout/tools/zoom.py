"""The built-in tool. Its docstring is what the model reads."""

from PIL.Image import Image

from vlrl.errors import UserError
from vlrl.rollout.tools.context import ToolContext

# DeepEyes' limits, in pixels of the original image.
MIN_SIDE_PIXELS = 31
MAX_ASPECT_RATIO = 100


def zoom(context: ToolContext, bbox_2d: list[float], label: str = "") -> Image:
    """Look closely at a region of the image. Returns that region at full resolution.

    Args:
        bbox_2d: The region, as [x1, y1, x2, y2]: its top left corner, then its bottom right corner.
        label: What the region holds.
    """
    box = context.to_original(bbox_2d)
    x1, y1, x2, y2 = box
    short_side, long_side = sorted((x2 - x1, y2 - y1))
    if short_side < MIN_SIDE_PIXELS:
        raise UserError("the region is too small; give a larger box")
    if long_side > MAX_ASPECT_RATIO * short_side:
        raise UserError("the region is too narrow; give a squarer box")
    return context.images[0].crop(box)
