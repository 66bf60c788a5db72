"""A model's own transformers processor: the tokens and the pixels that it makes of images."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from PIL import Image
from torch import Tensor

from vlrl.errors import UserError, suggest
from vlrl.models.family import ImageTokens
from vlrl.types import Media, MediaShape, Size, Timing

_MAX_KEPT_LAYOUTS = 4096
_LOCK = threading.RLock()  # A call changes the tokenizer's padding, and several threads share one processor.
# vlrl sets these itself, or hands over images for which they would be wrong.
_RESERVED_ARGUMENTS = {"return_tensors", "data_format", "input_data_format", "device"}
# These describe the vision tower. With another value, its patches can be scrambled without any error.
_TOWER_ARGUMENTS = {"patch_size", "temporal_patch_size", "merge_size", "pooling_kernel_size"}


class ImageLayout(NamedTuple):
    """What the processor makes of any image of one size, apart from the values of its pixels."""

    tokens: ImageTokens
    pixel_shape: tuple[int, ...]
    """The shape of `pixel_values`."""
    small_inputs: dict[str, Tensor]
    """The model's inputs that follow from the size alone, such as the grid of patches."""

    @property
    def pixel_count(self) -> int:
        """How many pixels the tower is given, over all tiles. Each has three colours."""
        return torch.Size(self.pixel_shape).numel() // 3


class Processor:
    """The processor together with the arguments that every call to it gets."""

    SAMPLE_SIZE: Size = (640, 480)

    def __init__(self, own: Any, arguments: Mapping[str, Any]) -> None:
        self.own = own
        self.arguments = dict(arguments)
        self._layouts: dict[MediaShape, ImageLayout] = {}

    @classmethod
    def load(cls, folder: Path, arguments: Mapping[str, Any]) -> "Processor":
        try:
            own = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        except (AttributeError, ImportError, OSError, TypeError, ValueError) as error:
            raise UserError(f"model {folder}: its processor cannot be loaded: {str(error).strip()}") from error
        if not (hasattr(own, "image_processor") and getattr(own, "image_token", None)):
            raise UserError(f"model {folder}: its processor, {type(own).__name__}, has no placeholder for an image")
        known = own.image_processor.valid_kwargs.__annotations__.keys() - _RESERVED_ARGUMENTS
        for name in arguments:
            if name not in known:
                owner = type(own.image_processor).__name__
                raise UserError(f"model.processor_args.{name}: {owner} has no such argument; {suggest(name, known)}")
            if name in _TOWER_ARGUMENTS and arguments[name] != getattr(own.image_processor, name, None):
                raise UserError(f"model.processor_args.{name}: the vision tower is built for its own value; remove it")
        processor = cls(own, arguments)
        try:
            processor.layout(MediaShape(cls.SAMPLE_SIZE))
        except Exception as error:  # transformers' validators and each processor fail in their own ways.
            culprit = "model.processor_args" if arguments else f"model {folder}"
            raise UserError(f"{culprit}: {type(own).__name__} fails on an image: {error}") from error
        return processor

    def with_arguments(self, arguments: Mapping[str, Any]) -> "Processor":
        return Processor(self.own, self.arguments | dict(arguments)) if arguments else self

    @property
    def tokenizer(self) -> Any:
        return self.own.tokenizer

    @property
    def image_placeholder(self) -> str:
        return str(self.own.image_token)

    def setting(self, name: str) -> Any:
        """A setting of the image processor, or None if it has no such setting."""
        return self.arguments.get(name, getattr(self.own.image_processor, name, None))

    def model_inputs(self, media: Sequence[Media], dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
        """The model's inputs for a prompt that holds just these images."""
        images = [Image.fromarray(item.frames[0]) for item in media]
        return dict(self._process(images).to(device=device, dtype=dtype))

    def token_ids(self, text: str, size: Size) -> list[int]:
        """The ids of a text that has one placeholder, for an image of this size."""
        return self._call(text, [Image.new("RGB", size)])["input_ids"][0].tolist()

    def clip_text(self, timing: Timing) -> str:
        """What replaces a clip's placeholder, in a model whose tokens do not depend on the size of the frames."""
        frames = torch.zeros(len(timing.indices), 3, 2, 2, dtype=torch.uint8)
        options = {"video_metadata": [[timing.as_metadata()]], "input_data_format": "channels_first"}
        with _LOCK:
            inputs = self.own(
                text=[self.own.video_token],
                videos=[[frames]],
                videos_kwargs={"do_resize": False, "do_sample_frames": False, **options},
                return_tensors="pt",
                return_text_replacement_offsets=True,
            )
        return inputs["text_replacement_offsets"][0][0]["replacement"]

    def layout(self, shape: MediaShape) -> ImageLayout:
        """Raises ValueError for a size that the processor refuses."""
        with _LOCK:
            if shape not in self._layouts:
                if len(self._layouts) >= _MAX_KEPT_LAYOUTS:
                    del self._layouts[next(iter(self._layouts))]
                self._layouts[shape] = self._measure(shape.size, self._needs_pixels)
            return self._layouts[shape]

    @cached_property
    def _needs_pixels(self) -> bool:
        """A tensor on the meta device has a shape and no values, so resizing it is free.

        For SmolVLM that takes 8 ms in place of 140. A few processors look at the pixels, or take no tensors.
        """
        try:
            self._measure(self.SAMPLE_SIZE, with_pixels=False)
        except (NotImplementedError, RuntimeError, TypeError, ValueError):
            return True
        return False

    def _measure(self, size: Size, with_pixels: bool) -> ImageLayout:
        width, height = size
        blank: Image.Image | Tensor
        if with_pixels:
            blank = Image.new("RGB", size)
        else:
            blank = torch.zeros(3, height, width, dtype=torch.uint8, device="meta")
        with _without_warnings():  # On the meta device, transformers would warn that it resizes with another filter.
            inputs = self._process([blank])
        pixel_shape = tuple(inputs["pixel_values"].shape)
        grids = {name: value for name, value in inputs.items() if "grid" in name or "size" in name}
        return ImageLayout(self._as_tokens(inputs["input_ids"][0].tolist()), pixel_shape, grids)

    def _as_tokens(self, ids: list[int]) -> ImageTokens:
        """Cut the ids at their first and their last mark, since no token reaches across those."""
        marks = [place for place, token in enumerate(ids) if token in self.mark_ids]
        start = marks[0]
        stop = marks[-1] + 1
        return ImageTokens(self._text_of(ids[:start]), ids[start:stop], self._text_of(ids[stop:]))

    def _text_of(self, ids: list[int]) -> str:
        return self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)

    @cached_property
    def writes_images_alike(self) -> bool:
        """Whether an image gets the same tokens beside another as alone. Some processors number or join images."""
        blank = Image.new("RGB", (56, 56))
        one, two = (self._process(images, separator="")["input_ids"][0].tolist() for images in ([blank], [blank] * 2))
        return self._text_of(two) == self._text_of(one) * 2

    @cached_property
    def mark_ids(self) -> set[int]:
        """The added tokens, but for runs of whitespace, which Gemma's vocabulary has among them."""
        return {token for token, added in self.tokenizer.added_tokens_decoder.items() if added.content.strip()}

    def _process(self, images: Sequence[Image.Image | Tensor], separator: str = " ") -> Any:
        return self._call(separator.join([self.image_placeholder] * len(images)), images)

    def _call(self, text: str, images: Sequence[Image.Image | Tensor]) -> Any:
        with _LOCK:
            return self.own(
                text=[text],
                images=list(images),
                add_special_tokens=False,
                return_tensors="pt",
                images_kwargs=self.arguments,
            )


@contextmanager
def _without_warnings() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
