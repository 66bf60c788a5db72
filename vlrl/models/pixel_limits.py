"""How `min_pixels` and `max_pixels` are honoured by a model that resizes images through its own processor.

The limits become the processor's own arguments where vlrl knows which those are. What the processor then does is
measured, so a limit that it does not keep to is refused.
"""

import math
from typing import Any

from vlrl.errors import UserError
from vlrl.models.family import ProcessorOptions
from vlrl.models.pixels import PixelRule, ProcessorGridRule, UnresizedRule
from vlrl.models.processor import Processor
from vlrl.types import MediaShape, Size

# Processors choose their size or their tiles by an image's area and its aspect ratio, so these span both.
_TRIAL_SIZES: tuple[Size, ...] = ((32, 32), (640, 480), (4096, 4096), (4096, 3072), (4096, 2048), (4096, 1024))


def limited_processor(given: Processor, options: ProcessorOptions) -> Processor:
    """The processor under the arguments that come closest to the config's limits."""
    if _grid_factor(given):
        return given.with_arguments(_grid_arguments(given, options))
    return given.with_arguments(_tile_arguments(given, options.max_pixels))


def _tile_arguments(processor: Processor, max_pixels: int | None) -> dict[str, Any]:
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


def measured_rule(
    given: Processor, limited: Processor, min_pixels: int | None, max_pixels: int | None, section: str
) -> PixelRule:
    """Raises UserError unless `limited` does what the limits ask. Where none is set, `given` has the default."""
    if _grid_factor(given):
        return _grid_rule(_own_rule(given).with_limits(min_pixels, max_pixels, section), limited, section)
    counts = _pixel_counts(limited)
    if max_pixels and max(counts) > max_pixels:
        raise _refusal(f"{section}.max_pixels", max_pixels, f"up to {max(counts)}")
    if max_pixels and max_pixels > max(counts) and limited is not given:
        allowed = given.with_arguments(_tile_arguments(given, max_pixels))
        if max(_pixel_counts(allowed)) > max(counts):  # The run's own limit has taken tiles away from every domain.
            raise _refusal(f"{section}.max_pixels", max_pixels, f"at most {max(counts)}")
    if min_pixels and min(counts) < min_pixels:
        raise _refusal(f"{section}.min_pixels", min_pixels, f"as few as {min(counts)}")
    return UnresizedRule(factor=1, min_pixels=min(counts), max_pixels=max(counts), fixed_size=_fixed_size(limited))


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


def _own_rule(processor: Processor) -> PixelRule:
    """How a processor with a grid sizes images by itself."""
    factor = _grid_factor(processor)
    limits = _area_limits(processor)
    assert factor
    assert limits
    least, most = limits
    frames = _frames_counted(processor)
    return PixelRule(factor=factor, min_pixels=least // frames, max_pixels=most // frames)


def _grid_arguments(processor: Processor, options: ProcessorOptions) -> dict[str, Any]:
    """The processor gets the widest limits of the run and its domains. vlrl resizes first for the narrower ones."""
    has_run_limit = options.min_pixels or options.max_pixels
    if processor.arguments.keys() & {"size", "min_pixels", "max_pixels"}:
        if has_run_limit:
            raise UserError("model.processor_args and data both limit an image's pixels; keep only one of them")
        return {}
    if not (has_run_limit or options.domain_limits):
        return {}
    run_rule = _own_rule(processor).with_limits(options.min_pixels, options.max_pixels, "data")
    limits = [run_rule.min_pixels, run_rule.max_pixels, *options.domain_limits]
    return {"size": _size_argument(processor, min(limits), max(limits))}


def _size_argument(processor: Processor, min_pixels: int, max_pixels: int) -> dict[str, int]:
    frames = _frames_counted(processor)
    return {"shortest_edge": min_pixels * frames, "longest_edge": max_pixels * frames}


def _with_area_limits(processor: Processor, size: dict[str, int]) -> Processor:
    """Qwen2-VL's `min_pixels` and `max_pixels` would win over `size`, so they are left out."""
    others = {name: value for name, value in processor.arguments.items() if name not in ("min_pixels", "max_pixels")}
    return Processor(processor.own, others | {"size": size})


def _grid_rule(wanted: PixelRule, processor: Processor, section: str) -> PixelRule:
    """A rule may narrow the processor's limits, since vlrl then resizes first. It cannot go outside them."""
    own = _own_rule(processor)
    for name, limit in (("max_pixels", wanted.max_pixels), ("min_pixels", wanted.min_pixels)):
        if not own.min_pixels <= limit <= own.max_pixels:
            raise _refusal(f"{section}.{name}", limit, f"{own.min_pixels} to {own.max_pixels}")
    return ProcessorGridRule(
        factor=own.factor, min_pixels=wanted.min_pixels, max_pixels=wanted.max_pixels, processor_rule=own
    )
