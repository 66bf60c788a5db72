"""The worker's side of a user's environment, which turns what the user's methods return into plain data."""

import asyncio
import functools
import hashlib
import inspect
import io
import json
import pickle
import reprlib
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from PIL.Image import Image

from vlrl.errors import UserError
from vlrl.models.pixels import PixelRule, as_rgb
from vlrl.rewards.checked_score import finite
from vlrl.rollout.environments.generators import redirect_global_generators, start_episode_generators
from vlrl.types import Content, Media, Step, ToolCall
from vlrl.workers.user_code import load_named

# The environments that come with vlrl. They are named, so that a run imports only the one that it uses.
BUILT_INS = {
    "gymnasium": "vlrl.rollout.environments.gym:GymnasiumEnvironment",
    "trl": "vlrl.rollout.environments.trl:TrlEnvironment",
}
MAX_FIRST_CHARS = 1_000_000


@dataclass(frozen=True)
class AdaptedStep(Step):
    """What the built-in environments can say besides."""

    is_truncated: bool = False
    """Whether the game's own limit on steps was reached."""
    calls: tuple[tuple[ToolCall, Any], ...] = ()
    """The turn's tool calls, each with the observation that answers it."""


class ObservationLimits(NamedTuple):
    """What an observation may hold."""

    pixels: PixelRule | None
    token_cap: int
    """The most tokens that one image may take. At 0 there is no cap."""
    max_images: int
    max_chars: int


class FirstObservation(NamedTuple):
    parts: tuple[str | bytes, ...]
    """The texts, and the images as PNG at their own size."""
    tools: list[dict[str, Any]]


class StepResult(NamedTuple):
    observation: Content
    reward: float
    done: bool
    success: bool | None
    is_truncated: bool
    calls: tuple[tuple[ToolCall, Content], ...]


class FinalReport(NamedTuple):
    """What an environment knows only at its end."""

    reward: float = 0.0
    state: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class EnvironmentFactory:
    """A domain's `environment`, as its workers get it."""

    type: str
    options: Mapping[str, Any] = field(default_factory=dict)

    def load(self) -> Callable[[], "Hosted"]:
        redirect_global_generators()
        make = load_named(BUILT_INS.get(self.type, self.type))
        try:
            inspect.signature(make).bind(**self.options)
        except TypeError as error:
            raise UserError(f"{self.type} cannot be made with the options {sorted(self.options)}: {error}") from error
        for method in ("reset", "step"):
            if inspect.isclass(make) and not hasattr(make, method):
                raise UserError(f"{self.type} has no `{method}` method; for a class of TRL's, use type: trl")
        if self.type in BUILT_INS:
            make.check(**self.options)
        return functools.partial(Hosted, functools.partial(make, **self.options))


class Hosted:
    """One episode's instance of the user's class."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make
        self._environment: Any = None
        self._first: list[str | Image] = []

    def reset(self, columns: Mapping[str, Any], pickled_loader: bytes, seed: int) -> bytes:
        """Returns a digest of the observation, by which a group's episodes are compared."""
        images = pickle.loads(pickled_loader)()
        row = {**columns, "images": images} if images else dict(columns)
        start_episode_generators()
        self._environment = self._make()
        self._first = _items(finished(self._environment.reset(row, seed)), "reset")
        digest = hashlib.sha256(json.dumps(self._tools).encode())
        for item in self._first:
            if isinstance(item, str):
                digest.update(repr(item).encode())
            else:
                digest.update(repr(item.size).encode() + item.tobytes())
        return digest.digest()

    def first_observation(self) -> FirstObservation:
        parts = tuple(item[:MAX_FIRST_CHARS] if isinstance(item, str) else _png(item) for item in self._first)
        return FirstObservation(parts, self._tools)

    def step(self, text: str, limits: ObservationLimits) -> StepResult:
        self._first = []
        step = finished(self._environment.step(text))
        if not isinstance(step, Step):
            raise UserError(f"step returned {reprlib.repr(step)}, and should return a vlrl.Step")
        for name, value in (("done", step.done), ("success", step.success)):
            if value is not None and not _is_truth_value(value):
                raise UserError(f"step returned a Step whose `{name}` is {reprlib.repr(value)}, not True or False")
        adapted = step if isinstance(step, AdaptedStep) else AdaptedStep()
        return StepResult(
            observation=_parts(step.observation, limits),
            reward=_reward(step.reward),
            done=bool(step.done),
            success=None if step.success is None else bool(step.success),
            is_truncated=adapted.is_truncated,
            calls=tuple((call, _parts(reply, limits)) for call, reply in adapted.calls),
        )

    def close(self, is_whole: bool) -> FinalReport:
        """`is_whole` is false after an error, and when the run stops."""
        environment = self._environment
        try:
            if is_whole and hasattr(environment, "_final_report"):
                reward, state = environment._final_report()
                return FinalReport(_reward(reward), state)
            return FinalReport()
        finally:
            if hasattr(environment, "close"):
                finished(environment.close())

    @property
    def _tools(self) -> list[dict[str, Any]]:
        return getattr(self._environment, "_tool_schemas", [])


def finished(returned: Any) -> Any:
    """The result of a method that may be `async`. All instances in a worker share one event loop."""
    if not inspect.isawaitable(returned):
        return returned

    async def wait() -> Any:
        return await returned

    with _LOOP_LOCK:
        loop = _event_loop()
    return asyncio.run_coroutine_threadsafe(wait(), loop).result()


_LOOP_LOCK = threading.Lock()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _is_truth_value(value: Any) -> bool:
    return isinstance(value, bool | np.bool_) or (isinstance(value, int) and value in (0, 1))


def _reward(value: Any) -> float:
    try:
        return finite(value, "its reward is")
    except ValueError as error:
        raise UserError(str(error)) from error


def _items(observation: Any, method: str) -> list[str | Image]:
    """An observation's texts and images. Images are copied, since an environment may go on drawing on its own."""
    if observation is None:
        return []
    items: list[str | Image] = []
    given = observation if isinstance(observation, list | tuple) else [observation]
    for item in given:
        if isinstance(item, Image) and item.width and item.height:
            items.append(as_rgb(item))
        elif isinstance(item, str):
            text = item.encode(errors="replace").decode()  # A tokenizer cannot take lone surrogates.
            follows_text = items and isinstance(items[-1], str)
            items.append(f"\n{text}" if follows_text else text)
        else:
            raise UserError(
                f"{method} gave the observation {reprlib.repr(item)}. An observation is text, a PIL image, or a list "
                "of both; for an array of pixels, use PIL.Image.fromarray"
            )
    return items


def _parts(observation: Any, limits: ObservationLimits) -> Content:
    items = _items(observation, "step")
    image_count = sum(not isinstance(item, str) for item in items)
    if image_count > limits.max_images:
        raise UserError(f"an observation has {image_count} images, above max_tool_images ({limits.max_images})")
    parts: list[str | Media] = []
    for item in items:
        if isinstance(item, str):
            parts.append(item[: limits.max_chars + 1])
        elif limits.pixels:
            parts.append(limits.pixels.media(item, limits.token_cap))
        else:
            raise UserError("an observation has an image, but the model reads only text")
    return tuple(parts)


def _png(image: Image) -> bytes:
    encoded = io.BytesIO()
    image.save(encoded, "PNG", compress_level=1)
    return encoded.getvalue()
