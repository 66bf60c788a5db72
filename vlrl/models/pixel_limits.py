"""How `min_pixels` and `max_pixels` are honoured by a model that resizes images through its own processor.

The limits become the processor's own arguments where vlrl knows which those are. What the processor then does is
measured, so a limit that it does not keep to is refused.
"""

import math
from typing import Any

from vlrl.errors import UserError
from vlrl.models.pixels import PixelRule, ProcessorGridRule, UnresizedRule
from vlrl.models.processor import Processor
from vlrl.types import MediaShape, Size

# Processors choose their size or their tiles by an image's area and its aspect ratio, so these span both.
_TRIAL_SIZES: tuple[Size, ...] = ((32, 32), (640, 480), (4096, 4096), (4096, 3072), (4096, 2048), (4096, 1024))


def arguments_for_limits(processor: Processor, min_pixels: int | None, max_pixels: int | None) -> dict[str, Any]:
    """The processor's arguments that come closest to the limits."""
    if _grid_factor(processor):
        return _grid_arguments(processor, min_pixels, max_pixels)
    if not max_pixels or max(_pixel_counts(processor)) <= max_pixels:
        return {}
    tile_height, tile_width = processor.layout(MediaShape(processor.SAMPLE_SIZE)).pixel_shape[-2:]
    # An image that is cut into tiles is also shown whole, and that thumbnail takes one tile more.
    tile_count = max_pixels // (tile_height * tile_width) - 1
    if processor.setting("max_patches"):  # InternVL
        return {"max_patches": max(1, tile_count)}
    if processor.setting("max_image_size"):  # SmolVLM
        tiles_per_side = math.isqrt(max(0, tile_count))
        if tiles_per_side < 2:
            return {"do_image_splitting": False}
        return {"size": {"longest_edge": tiles_per_side * tile_width}}
    return {}


def arguments_for_rule(processor: Processor, rule: PixelRule) -> dict[str, Any]:
    """All the arguments under which the processor does by itself what it and `rule` do together."""
    if not isinstance(rule, ProcessorGridRule):
        return processor.arguments
    return _with_area_limits(processor, _size_argument(processor, rule.min_pixels, rule.max_pixels)).arguments


def measured_rule(processor: Processor, min_pixels: int | None, max_pixels: int | None, section: str) -> PixelRule:
    """Raises UserError if the processor shows the model more or fewer pixels than the limits allow."""
    factor = _grid_factor(processor)
    if factor:
        return _grid_rule(processor, factor, min_pixels, max_pixels, section)
    counts = _pixel_counts(processor)
    if max_pixels and max(counts) > max_pixels:
        raise _refusal(f"{section}.max_pixels", max_pixels, f"up to {max(counts)}")
    if min_pixels and min(counts) < min_pixels:
        raise _refusal(f"{section}.min_pixels", min_pixels, f"as few as {min(counts)}")
    return UnresizedRule(factor=1, min_pixels=min(counts), max_pixels=max(counts), fixed_size=_fixed_size(processor))


def _refusal(key: str, limit: int, amount: str) -> UserError:
    return UserError(
        f"{key} ({limit}) cannot be kept to, since this model's processor makes {amount} pixels of an image. "
        "Remove the limit, or change the processor for the whole run with model.processor_args"
    )


def _pixel_counts(processor: Processor) -> list[int]:
    return [processor.layout(MediaShape(size)).pixel_count for size in _TRIAL_SIZES]


def _fixed_size(processor: Processor) -> Size | None:
    """The size of the one picture that the processor makes of every image, if that is what it does."""
    layouts = [processor.layout(MediaShape(size)) for size in _TRIAL_SIZES]
    *_, height, width = layouts[0].pixel_shape
    is_one_picture = all(layout.pixel_shape[-3:] == (3, height, width) for layout in layouts)
    if is_one_picture and all(layout.pixel_count == height * width for layout in layouts):
        return width, height
    return None


def _grid_factor(processor: Processor) -> int | None:
    """The side of one token's pixels, if the processor keeps an image whole and rounds its sides as Qwen's does."""
    has_grid = "image_grid_thw" in processor.layout(MediaShape(processor.SAMPLE_SIZE)).small_inputs
    if has_grid and processor.setting("merge_size") and _area_limits(processor):
        return processor.setting("patch_size") * processor.setting("merge_size")
    return None


def _area_limits(processor: Processor) -> tuple[int, int] | None:
    """Such a processor calls its limits on an image's area `shortest_edge` and `longest_edge`."""
    size = dict(processor.setting("size") or {})
    least = processor.arguments.get("min_pixels") or size.get("shortest_edge")
    most = processor.arguments.get("max_pixels") or size.get("longest_edge")
    return (least, most) if least and most else None


def _frames_counted(processor: Processor) -> int:
    """GLM-4V counts an image's pixels against its limits once for each frame of a time step, and Qwen2-VL only once."""
    limit = 1 << 20
    trial = _with_area_limits(processor, {"shortest_edge": 1, "longest_edge": limit})
    _, rows, columns = trial.layout(MediaShape((4096, 4096))).small_inputs["image_grid_thw"][0].tolist()
    return round(limit / (rows * columns * processor.setting("patch_size") ** 2))


def _own_limits(processor: Processor) -> tuple[int, int]:
    limits = _area_limits(processor)
    assert limits
    frames = _frames_counted(processor)
    return limits[0] // frames, limits[1] // frames


def _grid_arguments(processor: Processor, min_pixels: int | None, max_pixels: int | None) -> dict[str, Any]:
    if not (min_pixels or max_pixels):
        return {}
    if processor.arguments.keys() & {"size", "min_pixels", "max_pixels"}:
        raise UserError("model.processor_args and data both limit an image's pixels; keep only one of them")
    own_least, own_most = _own_limits(processor)
    most = max_pixels or max(own_most, min_pixels or 0)
    least = min_pixels or min(own_least, most)
    return {"size": _size_argument(processor, least, most)}


def _size_argument(processor: Processor, min_pixels: int, max_pixels: int) -> dict[str, int]:
    frames = _frames_counted(processor)
    return {"shortest_edge": min_pixels * frames, "longest_edge": max_pixels * frames}


def _with_area_limits(processor: Processor, size: dict[str, int]) -> Processor:
    """Qwen2-VL's `min_pixels` and `max_pixels` would win over `size`, so they are left out."""
    others = {name: value for name, value in processor.arguments.items() if name not in ("min_pixels", "max_pixels")}
    return Processor(processor.own, others | {"size": size})


def _grid_rule(
    processor: Processor, factor: int, min_pixels: int | None, max_pixels: int | None, section: str
) -> PixelRule:
    """A domain may narrow the processor's limits, since vlrl then resizes first. It cannot go outside them."""
    own_least, own_most = _own_limits(processor)
    own_rule = PixelRule(factor=factor, min_pixels=own_least, max_pixels=own_most)
    wanted = own_rule.with_limits(min_pixels, max_pixels, section)
    if wanted.max_pixels < own_least:
        raise _refusal(f"{section}.max_pixels", wanted.max_pixels, f"at least {own_least}")
    if wanted.min_pixels > own_most:
        raise _refusal(f"{section}.min_pixels", wanted.min_pixels, f"at most {own_most}")
    least = max(wanted.min_pixels, own_least)
    most = min(wanted.max_pixels, own_most)
    return ProcessorGridRule(factor=factor, min_pixels=least, max_pixels=most, processor_rule=own_rule)
