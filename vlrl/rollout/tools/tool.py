"""One tool of a domain: found by its `type`, described to the model, and run in a worker."""

from __future__ import annotations

import inspect
import json
import pickle
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL.Image import Image

from vlrl.errors import UserError, suggest
from vlrl.models.pixels import PixelRule, as_rgb
from vlrl.rollout.tools.context import ToolContext
from vlrl.rollout.tools.signature import Schema, Signature
from vlrl.rollout.tools.zoom import zoom
from vlrl.types import Media
from vlrl.workers.protocol import describe
from vlrl.workers.user_code import check_named, load_named

if TYPE_CHECKING:
    from vlrl.config.sections.domains import DomainConfig

BUILT_INS = {"zoom": zoom}


class ToolRequest(NamedTuple):
    """One call, as it is sent to a worker."""

    arguments: Mapping[str, Any]
    context: ToolContext
    pickled_loader: bytes
    """The function that loads the row's images."""
    pixels: PixelRule | None
    max_images: int
    max_chars: int


class Reply(NamedTuple):
    """What the model is shown: texts and resized images, in order, or else its mistake."""

    parts: tuple[str | Media, ...] = ()
    error: str | None = None


@dataclass(frozen=True)
class Tool:
    """A function that the model may call, with the options that the config fixes."""

    type: str
    name: str
    options: Mapping[str, Any]

    @property
    def label(self) -> str:
        return f"the tool {self.type}"

    @property
    def user_code(self) -> str:
        return self.type.rpartition(":")[0]

    def function(self) -> Callable[..., Any]:
        return BUILT_INS.get(self.type) or load_named(self.type)

    def load(self) -> Callable[[ToolRequest], Any]:
        function = self.function()
        signature = Signature(function, self.options)

        def run(request: ToolRequest) -> Any:
            context = replace(request.context, _load_images=partial(_image_copies, request.pickled_loader))
            return function(**signature.bind(context, request.arguments))

        async def run_async(request: ToolRequest) -> Any:
            return await run(request)

        return run_async if inspect.iscoroutinefunction(function) else run

    def result(self, loaded: Any, request: ToolRequest, returned: Any) -> Reply | str:
        elements = list(returned) if isinstance(returned, list | tuple) else [returned]
        # A list with texts or images in it is shown item by item. Any other list is one piece of JSON data.
        has_text_or_image = any(isinstance(element, str | Image) for element in elements)
        items = elements if has_text_or_image else [returned]
        images = [item for item in items if isinstance(item, Image)]
        if images and not request.pixels:
            return "returned an image, but the model reads only text"
        if len(images) > request.max_images:
            return Reply(error="no more images can be shown; answer with what you have seen")
        if any(_is_pixel_array(element) for element in elements):
            return "returned an array of pixels; to show an image, return PIL.Image.fromarray(array)"
        try:
            return Reply(_on_their_own_lines([_part(item, request) for item in items]))
        except UserError as error:
            return self.failure(error)
        except (TypeError, ValueError):
            return f"returned {reprlib.repr(returned)}; a tool returns text, a PIL image, JSON data or a list of those"

    def failure(self, error: BaseException) -> Reply | str:
        return Reply(error=str(error)) if isinstance(error, UserError) else describe(error)


def _is_pixel_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 1 and value.dtype == np.uint8


def _part(item: Any, request: ToolRequest) -> str | Media:
    if not isinstance(item, Image):
        text = str(item) if isinstance(item, str) else json.dumps(item, ensure_ascii=False, default=_listed)
        return text[: request.max_chars + 1]
    assert request.pixels
    if not item.width or not item.height:
        raise UserError("the image is empty")
    try:
        return request.pixels.media(as_rgb(item))
    except ValueError as error:  # Its shape most likely follows from the model's box.
        raise UserError(str(error)) from error


def _on_their_own_lines(parts: list[str | Media]) -> tuple[str | Media, ...]:
    """Texts that follow one another, such as the words that OCR found, must not run together."""
    separated: list[str | Media] = []
    for part in parts:
        if isinstance(part, str) and separated and isinstance(separated[-1], str):
            part = f"\n{part}"
        separated.append(part)
    return tuple(separated)


def _listed(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError
    return value.tolist()


@lru_cache(maxsize=2)
def _decoded(pickled_loader: bytes) -> list[Image]:
    """A group's calls come close together, and would each decode the same large photo."""
    return pickle.loads(pickled_loader)()


def _image_copies(pickled_loader: bytes) -> list[Image]:
    return [image.copy() for image in _decoded(pickled_loader)]


def tools_of(domain: DomainConfig) -> list[Tool]:
    return [Tool(tool.type, tool.label, tool.options) for tool in domain.tools]


def tool_schemas(name: str, domain: DomainConfig) -> list[Schema]:
    """Imports the user's files, since a schema comes from the function itself."""
    schemas = []
    for index, tool in enumerate(tools_of(domain)):
        try:
            if ":" in tool.type:
                check_named(tool.type)
            elif tool.type not in BUILT_INS:
                raise ValueError(f"unknown tool; {suggest(tool.type, BUILT_INS)} (write yours as file.py:name)")
            schemas.append(Signature(tool.function(), tool.options).schema(tool.name))
        except (Exception, SystemExit) as error:
            reason = str(error) if type(error) is ValueError else describe(error)
            raise UserError(f"domains.{name}.tools.{index} ({tool.type}): {reason}") from error
    return schemas


def offers_tools(domain: DomainConfig, columns: Mapping[str, Any]) -> bool:
    """In DeepEyes' layout, a row whose `env_name` is empty has no tools."""
    return bool(domain.tools and columns.get("env_name", True))
