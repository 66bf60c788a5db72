"""Between a prompt with one placeholder for each image, and the same prompt with each image's tokens."""

from collections.abc import Sequence
from typing import Any

from vlrl.models.family import ImageTokens


def with_surrounding_text(text: str, placeholder: str, images: Sequence[ImageTokens]) -> str:
    """Write what the processor puts before and after each image's tokens, and leave its placeholder between."""
    first, *later = text.split(placeholder)
    if len(later) != len(images):
        raise ValueError(f"the chat template placed {len(later)} of {len(images)} images")
    pieces = [first]
    for image, following in zip(images, later, strict=True):
        pieces += [image.text_before, placeholder, image.text_after, following]
    return "".join(pieces)


def collapsed(ids: list[int], placeholder_id: int, images: Sequence[ImageTokens], tokenizer: Any) -> list[int]:
    """Put one placeholder in the place of each image's tokens and texts, for an engine that expands them itself."""
    result: list[int] = []
    rest = ids
    for image in images:
        place = _place_of(image.ids, rest)
        result += _without_suffix(rest[:place], image.text_before, tokenizer)
        result.append(placeholder_id)
        rest = _without_prefix(rest[place + len(image.ids) :], image.text_after, tokenizer)
    return result + rest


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
