"""Between a prompt with one placeholder for each image and clip, and the same prompt with all their tokens."""

from collections.abc import Sequence
from typing import Any

from vlrl.models.families.general import GeneralVision
from vlrl.models.family import ImageTokens, VisionFamily
from vlrl.models.probe import SharingRefused
from vlrl.processing.escaping import BREAK, IDS_PLACE, TOKENIZER_LOCK, Escaper
from vlrl.types import MediaShape


class MediaTokens:
    """Expands and collapses the placeholders of one vision model."""

    def __init__(self, family: VisionFamily, tokenizer: Any, escaper: Escaper) -> None:
        self._family = family
        self._tokenizer = tokenizer
        self._escaper = escaper
        if isinstance(family, GeneralVision) and not family.is_tested:
            self._require_processors_ids(family)

    def _require_processors_ids(self, family: GeneralVision) -> None:
        """A few processors also change the text next to an image, which expanding its placeholder would miss."""
        text = f"Look at{family.image_placeholder}this.\n"
        size = (112, 112)
        if self.expanded(text, [MediaShape(size)]) != family.processor.token_ids(text, size):
            raise SharingRefused(family, "their processor rewrites the text around an image")

    def expanded(self, text: str, shapes: Sequence[MediaShape]) -> list[int]:
        """The ids of a rendered prompt. Raises ValueError unless it has a placeholder for each of `shapes`."""
        images = self._images(shapes)
        # Images go first, since a clip may be written with the images' placeholder.
        image_texts = [image.text_before + IDS_PLACE + image.text_after for image in images]
        text = _replaced_in_turn(text, self._family.image_placeholder, image_texts, "images")
        clip_texts = [self._clip_text(shape) for shape in shapes if shape.is_clip]
        if clip_texts:
            text = _replaced_in_turn(text, self._family.clip_placeholder, clip_texts, "videos")
        return self._escaper.token_ids(text, [image.ids for image in images])

    def collapsed(self, ids: list[int], shapes: Sequence[MediaShape]) -> list[int]:
        """The ids with one bare placeholder for each image and clip, for engines that expand them themselves."""
        frame_tokens = self._family.frame_tokens
        images = []
        for shape in shapes:
            if not shape.is_clip:
                images.append(self._family.image_tokens(shape))
            elif frame_tokens:  # Each frame then keeps a placeholder of its own.
                images += [frame_tokens] * shape.frame_count
        if not frame_tokens:
            ids = self._without_clips(ids, [shape for shape in shapes if shape.is_clip])
        with TOKENIZER_LOCK:
            return self._without_images(ids, images)

    def token_count(self, shape: MediaShape) -> int:
        """How many tokens of a prompt an image takes, or a clip with its timestamps."""
        if shape.is_clip:
            return len(self._clip_ids(shape))
        return len(self._family.image_tokens(shape).ids)

    def _images(self, shapes: Sequence[MediaShape]) -> list[ImageTokens]:
        images = [shape for shape in shapes if not shape.is_clip]
        if len(images) > 1 and not self._family.takes_several_images:
            raise ValueError("has several images, which this model's processor writes in a way that vlrl cannot follow")
        return [self._family.image_tokens(shape) for shape in images]

    def _clip_text(self, clip: MediaShape) -> str:
        # Where vLLM expands a clip itself, it tokenises the first timestamp apart from the text before it.
        opening = "" if self._family.frame_tokens else BREAK
        return opening + self._family.clip_text(clip)

    def _clip_ids(self, clip: MediaShape) -> list[int]:
        return self._escaper.token_ids(self._clip_text(clip))

    def _without_clips(self, ids: list[int], clips: Sequence[MediaShape]) -> list[int]:
        result: list[int] = []
        rest = ids
        for clip in clips:
            clip_ids = self._clip_ids(clip)
            place = _place_of(clip_ids, rest)
            result += [*rest[:place], self._family.config.video_token_id]
            rest = rest[place + len(clip_ids) :]
        return result + rest

    def _without_images(self, ids: list[int], images: Sequence[ImageTokens]) -> list[int]:
        placeholder_id = self._tokenizer.convert_tokens_to_ids(self._family.image_placeholder)
        result: list[int] = []
        rest = ids
        for image in images:
            place = _place_of(image.ids, rest)
            result += _without_suffix(rest[:place], image.text_before, self._tokenizer)
            result.append(placeholder_id)
            rest = _without_prefix(rest[place + len(image.ids) :], image.text_after, self._tokenizer)
        return result + rest


def _replaced_in_turn(text: str, placeholder: str, replacements: Sequence[str], kind: str) -> str:
    first, *later = text.split(placeholder)
    if len(later) != len(replacements):
        raise ValueError(f"the chat template placed {len(later)} of {len(replacements)} {kind}")
    pieces = [first]
    for replacement, following in zip(replacements, later, strict=True):
        pieces += [replacement, following]
    return "".join(pieces)


def _place_of(run: list[int], ids: list[int]) -> int:
    place = ids.index(run[0])
    while ids[place : place + len(run)] != run:
        place = ids.index(run[0], place + 1)
    return place


def _without_suffix(ids: list[int], text: str, tokenizer: Any) -> list[int]:
    """The text may have merged with what precedes it, so the tokens that hold it are decoded and encoded again."""
    for start in reversed(range(len(ids) + 1)):
        ending = tokenizer.backend_tokenizer.decode(ids[start:], skip_special_tokens=False)
        if ending.endswith(text):
            return ids[:start] + tokenizer.encode(ending.removesuffix(text), add_special_tokens=False)
    raise ValueError(f"the prompt lacks the text {text!r} before an image")


def _without_prefix(ids: list[int], text: str, tokenizer: Any) -> list[int]:
    for stop in range(len(ids) + 1):
        opening = tokenizer.backend_tokenizer.decode(ids[:stop], skip_special_tokens=False)
        if opening.startswith(text):
            return tokenizer.encode(opening.removeprefix(text), add_special_tokens=False) + ids[stop:]
    raise ValueError(f"the prompt lacks the text {text!r} after an image")
