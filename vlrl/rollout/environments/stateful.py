"""An environment with a state, as an episode sees it. Its instances live in worker processes, as hosted.py has them."""

import asyncio
import io
import json
import pickle
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from PIL import Image

from vlrl.config import Config
from vlrl.errors import UserError
from vlrl.processing.prompts import PromptFormat
from vlrl.rollout.environments.base import Action, Reaction
from vlrl.rollout.environments.hosted import (
    EnvironmentFactory,
    FinalReport,
    FirstObservation,
    ObservationLimits,
    StepResult,
)
from vlrl.rollout.tools.toolbox import MAX_CHARS_PER_TOKEN
from vlrl.system.futures import awaited
from vlrl.system.literals import whole_number
from vlrl.types import IMAGE_MARK, Completion, Content, Ending, Media, MediaShape, Prompt, Size, Turn, shapes_of
from vlrl.workers.instances import CLOSE, InstanceAnswer, InstancePool

# In the text that rewards and the report get, this stands for an observation's own "<image>", which marks no image.
_UNMARKED = IMAGE_MARK.replace("<", "<\u200b")


class StatefulEnvironment:
    needs_reset = True

    def __init__(self, config: Config, name: str, prompt_format: PromptFormat) -> None:
        self.key = f"domains.{name}.environment"
        self.domain = config.domains[name]
        self.prompt_format = prompt_format
        self.template_args = config.template_args(name)
        self.pixels = prompt_format.domain_pixels(config).get(name)
        self._data = config.data
        self._max_completion_tokens = config.completion_tokens(name)
        settings = self.domain.environment
        assert settings
        factory = EnvironmentFactory(settings.type, settings.options)
        self.pool = InstancePool(self.key, factory, settings.workers, settings.timeout_seconds)

    def sessions(self, prompt: Prompt, count: int) -> Sequence["StatefulSession"]:
        return [StatefulSession(self) for _ in range(count)]

    async def reset(self, prompt: Prompt, sessions: Sequence["StatefulSession"]) -> Prompt:
        seed = seed_of(prompt)
        columns = {**prompt.columns, "prompt": list(prompt.messages)}
        loader = pickle.dumps(prompt.load_images)
        digests = await asyncio.gather(*(session.call("reset", columns, loader, seed) for session in sessions))
        started = [session for session in sessions if not session.error]
        if len({digest for digest in digests if digest is not None}) > 1:
            raise UserError(
                f"{self.key}: reset gave different observations for the same seed ({seed}, for {prompt.file} row "
                f"{prompt.row}). A group's episodes must start alike, so draw everything random from `seed`, as in "
                "random.Random(seed)"
            )
        for session in started:
            first = await session.call("first_observation")
            if first is not None:
                prompt, token_cap = self._with_observation(prompt, first)
                for each in started:
                    each.token_cap = token_cap
                break
        return prompt

    def wait_ready(self) -> None:
        self.pool.wait_ready()

    def close(self) -> None:
        self.pool.close()

    def require_room_for(self, images: Sequence[Media]) -> None:
        """Images that no episode has room for would end every episode at its first turn."""
        if not self.pixels:
            return
        tokens = sum(self.prompt_format.image_token_count(image.size) for image in images)
        if tokens >= self._max_completion_tokens:
            raise UserError(
                f"{self.key}: one observation's images take {tokens} tokens, and a whole episode may take only "
                f"{self._max_completion_tokens}; raise max_completion_tokens, or shrink them with data.max_pixels"
            )

    def _with_observation(self, prompt: Prompt, first: FirstObservation) -> tuple[Prompt, int]:
        """The prompt with the observation at the end of its last user message, and the cap that made its images fit."""
        encoded_images = [part for part in first.parts if isinstance(part, bytes)]
        originals = _decoded(encoded_images)
        if originals and not self.pixels:
            raise UserError(f"{self.key}: reset gave an image, but the model reads only text")
        if len(prompt.media) + len(originals) > self._data.max_images_per_prompt:
            raise UserError(f"{self.key}: reset gave {len(originals)} images, above data.max_images_per_prompt")

        messages = [dict(message) for message in prompt.messages]
        last = next(message for message in reversed(messages) if message["role"] == "user")
        parts = [part if isinstance(part, str) else None for part in first.parts]
        has_text = any(message["content"].strip() for message in messages)
        if not (has_text or parts or first.tools):
            raise UserError(
                f"{self.key}: reset returned nothing, and {prompt.file} row {prompt.row} has no prompt, so the model "
                "would be shown nothing; return the first observation"
            )
        if last["content"].strip() and parts:
            parts.insert(0, "\n")

        def encode(sizes: Sequence[Size]) -> Any:
            shapes = [*shapes_of(prompt.media), *map(MediaShape, sizes)]
            tools = first.tools or prompt.tools
            return self.prompt_format.encode(messages, shapes, self.template_args, tools, bool(first.tools), parts)

        token_cap = self._token_cap([image.size for image in originals], encode)
        resized = [self.pixels.media(image, token_cap) for image in originals if self.pixels]
        token_ids = encode([image.size for image in resized])
        if len(token_ids) > self._data.max_prompt_tokens:
            raise UserError(
                f"{self.key}: with its first observation, the prompt of {prompt.file} row {prompt.row} has "
                f"{len(token_ids)} tokens, above data.max_prompt_tokens ({self._data.max_prompt_tokens}); raise it"
            )
        last["content"] += _marked_text(parts)
        observed = replace(
            prompt,
            token_ids=token_ids,
            messages=tuple(messages),
            text_prompt=None,
            media=(*prompt.media, *resized),
            load_images=partial(_load_both, prompt.load_images, encoded_images),
        )
        return observed, token_cap

    def _token_cap(self, sizes: Sequence[Size], encode: Callable[[Sequence[Size]], Any]) -> int:
        """With no pixel limit set, images are shrunk until the prompt fits, as a row's own are. 0 is no cap."""
        if not sizes or not self.pixels or self.domain.max_pixels or self._data.max_pixels:
            return 0
        resized_sizes = [self.pixels.resized_size(size) for size in sizes]
        excess = len(encode(resized_sizes)) - self._data.max_prompt_tokens
        if excess <= 0:
            return 0
        return self.pixels.fitting_cap(sizes, sum(map(self.pixels.token_count, resized_sizes)) - excess)


class StatefulSession:
    def __init__(self, environment: StatefulEnvironment) -> None:
        self.error: str | None = None
        self.token_cap = 0
        self._environment = environment
        self._instance_id = environment.pool.new_instance()
        self._is_open = False

    async def call(self, method: str, *arguments: Any) -> Any:
        """The method's result. If it fails, the result is None, and `error` says why."""
        self._is_open = method != CLOSE
        answer: InstanceAnswer = await awaited(self._environment.pool.call(self._instance_id, method, *arguments))
        if answer.error:
            self.error = f"environment: {answer.error}"
        return answer.result

    async def step(self, action: Action) -> Reaction:
        """Every turn is played, also a last one and one that was cut short, so that no turn can dodge its reward."""
        environment = self._environment
        max_chars = max(action.room_tokens, 1) * MAX_CHARS_PER_TOKEN
        limits = ObservationLimits(environment.pixels, self.token_cap, environment.domain.max_tool_images, max_chars)
        result: StepResult | None = await self.call("step", action.text, limits)
        if result is None:
            return Reaction(Turn(text=action.text), "error", error=self.error)

        turn = Turn(text=action.text, reward=result.reward, done=result.done, success=result.success)
        ending = _ending(result, action)
        if ending:
            calls = tuple(replace(call, image_count=0) for call, _ in result.calls)
            texts = [part for part in result.observation if isinstance(part, str)]
            return Reaction(replace(turn, calls=calls, observation=_marked_text(texts) or None), ending)

        prompt_format = environment.prompt_format
        if result.calls:
            replies = [parts for _, parts in result.calls]
            turn = replace(turn, calls=tuple(call for call, _ in result.calls))
            token_ids = prompt_format.tool_turn(replies, action.last_token_id, environment.template_args)
        else:
            replies = [result.observation]
            observation = _marked_text(result.observation)
            turn = replace(turn, observation=observation, image_count=len(_images(result.observation)))
            messages = [("user", result.observation)]
            token_ids = prompt_format.between_turns(messages, action.last_token_id, environment.template_args)
        images = tuple(image for parts in replies for image in _images(parts))
        environment.require_room_for(images)
        return Reaction(turn, token_ids=token_ids, media=images)

    async def close(self, episode: Completion) -> Completion:
        if self.error:
            self.abandon()  # Its worker may be stuck, so the episode does not wait for it.
            return episode
        report: FinalReport | None = await self.call(CLOSE, True)
        if report is None:
            return replace(episode, ending="error", error=self.error)
        *earlier, last = episode.turns
        last = replace(last, reward=last.reward + report.reward)
        return replace(episode, turns=(*earlier, last), environment_state=report.state)

    def abandon(self) -> None:
        if self._is_open:
            self._is_open = False
            self._environment.pool.call(self._instance_id, CLOSE, False)


def seed_of(prompt: Prompt) -> int:
    """The row's `seed` column, or else a seed that follows from the row's number and content."""
    seed = whole_number(prompt.columns.get("seed"))  # The data check has refused any other value.
    if seed is None:
        content = json.dumps([prompt.row, prompt.messages, prompt.columns], sort_keys=True, default=repr)
        return zlib.crc32(content.encode()) >> 1  # It then fits a signed 32-bit integer.
    return seed


def _ending(result: StepResult, action: Action) -> Ending | None:
    if result.done:
        return "done"
    if result.is_truncated or action.is_last:
        return "max_turns"
    if action.room_tokens <= 0:
        return "length"
    return None


def _images(parts: Content) -> list[Media]:
    return [part for part in parts if not isinstance(part, str)]


def _marked_text(parts: Sequence[Any]) -> str:
    """The texts, with a mark in the place of each part that is not text."""
    return "".join(part.replace(IMAGE_MARK, _UNMARKED) if isinstance(part, str) else IMAGE_MARK for part in parts)


def _decoded(encoded_images: Sequence[bytes]) -> list[Image.Image]:
    return [Image.open(io.BytesIO(encoded)).convert("RGB") for encoded in encoded_images]


def _load_both(load_images: Callable[[], list[Image.Image]], encoded_images: Sequence[bytes]) -> list[Image.Image]:
    return [*load_images(), *_decoded(encoded_images)]
