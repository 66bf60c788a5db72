"""Prompts where there is no local model: for an endpoint, and for scoring ready-made responses."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlrl.config import Config
from vlrl.models.clips import ClipRule
from vlrl.models.pixels import PixelRule
from vlrl.processing.prompts import PromptFormat
from vlrl.types import BoxFrame, MediaShape, Prompt, Size

_NO_LIMIT = 1 << 40
# A model that writes pixels means those of the image as it resized it. Qwen2.5-VL leaves multiples of 28 as they are.
_PIXEL_FRAME_FACTOR = 28


class NoModelFormat(PromptFormat):
    """There is no tokenizer, so a prompt has no token ids and is never too long. Only pixel limits resize images."""

    pixels: PixelRule

    def __init__(self, config: Config) -> None:
        factor = _PIXEL_FRAME_FACTOR if config.model.box_frame == "pixels" else 1
        max_pixels = config.data.max_pixels or _NO_LIMIT
        self.pixels = PixelRule(factor=factor, min_pixels=config.data.min_pixels or 0, max_pixels=max_pixels)

    def domain_pixels(self, config: Config) -> dict[str, PixelRule]:
        rules = {}
        for name, domain in config.domains.items():
            max_pixels = domain.max_pixels or max(self.pixels.max_pixels, domain.min_pixels or 0)
            min_pixels = domain.min_pixels or min(self.pixels.min_pixels, max_pixels)
            rules[name] = replace(self.pixels, min_pixels=min_pixels, max_pixels=max_pixels)
        return rules

    @property
    def clip_rule(self) -> ClipRule:
        """An endpoint gets a clip's frames as images, and few servers take many."""
        return ClipRule(max_frames=16, max_pixels=640 * 360)

    @property
    def box_frame(self) -> BoxFrame | None:
        return None

    @property
    def context_tokens(self) -> int:
        return _NO_LIMIT

    @property
    def fingerprint(self) -> str:
        return f"no model, {self.pixels}"

    def encode(self, *_: Any, **__: Any) -> NDArray[Any]:
        return np.zeros(0, np.int32)

    def media_token_count(self, shape: MediaShape) -> int:
        return 0

    def stand_in_shape(self, size: Size) -> MediaShape:
        return MediaShape(size)

    def tokenize(self, text: str) -> NDArray[Any]:
        return np.zeros(0, np.int32)

    def as_response(self, text: str, prompt: Prompt) -> str:
        return text

    def uses_template_argument(self, name: str) -> bool:
        return True  # Only the endpoint knows its template.
