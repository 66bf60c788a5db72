"""Which image sizes a processor gives the same tokens, so that it need not be run for every size in a data set.

Running a processor takes up to 10 ms for each size, even without pixels. Most can also work out an image's tokens by
arithmetic, which is far faster. That leaves out the marks around the tiles, and it ignores some settings. So it is
used only to sort sizes into classes, and the processor is run on one size of each class.
"""

import copy
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NamedTuple

from vlrl.models.processor import Processor
from vlrl.types import MediaShape, Size

# Settings that the arithmetic ignores, such as `do_resize: false`, show at small, large or narrow sizes.
_TRIAL_SIZES: tuple[Size, ...] = ((32, 32), (640, 480), (480, 640), (4096, 4096), (8192, 512), (512, 8192))
_MAX_RECENT_SIZES = 4096


class _Prediction(NamedTuple):
    slot_count: int
    tiling: Hashable
    """SmolVLM ends each row of tiles with a newline, so images with equally many slots may still differ."""


class StandInSizes:
    """The first size of each class stands in for the later ones."""

    def __init__(self, processor: Processor, slot_count: Callable[[MediaShape], int]) -> None:
        self._processor = processor
        self._measured_slot_count = slot_count
        self._first_sizes: dict[_Prediction, Size] = {}
        self._recent: dict[Size, Size] = {}

    def stand_in_for(self, size: Size) -> Size:
        """Raises ValueError for a size that the processor refuses."""
        if not self._arithmetic_holds:
            return size
        stand_in = self._recent.get(size) or self._first_of_class(size)
        if len(self._recent) >= _MAX_RECENT_SIZES:
            self._recent.clear()
        self._recent[size] = stand_in
        return stand_in

    def _first_of_class(self, size: Size) -> Size:
        prediction = self._predict(size)
        if prediction not in self._first_sizes and self._is_predicted(size):
            self._first_sizes[prediction] = size
        return self._first_sizes.get(prediction, size)

    @cached_property
    def _arithmetic_holds(self) -> bool:
        try:
            return self._has_whole_tiles() and all(map(self._is_predicted, _TRIAL_SIZES))
        except (AttributeError, KeyError, TypeError, ValueError):  # In some releases it is missing, or it fails.
            return False

    def _has_whole_tiles(self) -> bool:
        """SmolVLM stretches an image until its longer side is whole tiles, which its arithmetic leaves out."""
        tile = self._processor.setting("max_image_size")
        return not tile or self._processor.setting("size")["longest_edge"] % tile["longest_edge"] == 0

    def _is_predicted(self, size: Size) -> bool:
        return self._predict(size).slot_count == self._measured_slot_count(MediaShape(size))

    def _predict(self, size: Size) -> _Prediction:
        width, height = size
        counts = self._calculator._get_num_multimodal_tokens(image_sizes=[(height, width)])
        image_processor = self._calculator.image_processor
        tiling = None
        if hasattr(image_processor, "get_number_of_image_patches"):
            tiling = image_processor.get_number_of_image_patches(height, width, {})
        return _Prediction(counts.num_image_tokens[0], tiling)

    @cached_property
    def _calculator(self) -> Any:
        """A copy of the processor that has the run's arguments as its own settings.

        Given as arguments to the arithmetic, they would become the defaults of the whole class in transformers 5.17.
        """
        calculator = copy.copy(self._processor.own)
        calculator.image_processor = copy.copy(calculator.image_processor)
        vars(calculator.image_processor).update(self._processor.arguments)
        return calculator
