"""`rollout.engine: openai`: any OpenAI-style chat server, as a baseline to evaluate. Messages in, text out."""

import asyncio
import base64
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import openai
from numpy.typing import NDArray
from PIL import Image

from vlrl.config import Config
from vlrl.errors import RunError, UserError
from vlrl.processing.spec import ModelSpec
from vlrl.processing.tool_prompt import as_episode_turns, lists_tools, with_tool_section
from vlrl.protocols import POLL_SECONDS, BucketHandle, Components
from vlrl.system.futures import BackgroundLoop
from vlrl.system.secrets import redacted
from vlrl.types import Completion, Group, Media, Prompt, Request, Sampling, split_at_marks
from vlrl.weights.routes import Route

_RETRIES = 4
_MAX_ERROR_CHARS = 500
# With these statuses the server refuses one request for what it holds, such as its length. Others concern every row.
_REFUSED_REQUEST = (400, 413, 422)


class EndpointEngine:
    """Each completion is one request, since many servers ignore `n`."""

    def __init__(self, config: Config) -> None:
        server = config.rollout.server
        self._config = config
        self._key = os.environ.get(server.token_env, "").strip()
        # Given no key, the client would send $OPENAI_API_KEY to whichever server this is.
        self._client = openai.AsyncOpenAI(
            base_url=server.url, api_key=self._key or "none", timeout=server.timeout_seconds, max_retries=_RETRIES
        )
        self._open_requests = asyncio.Semaphore(server.concurrency)
        self._open_groups = asyncio.Semaphore(server.concurrency)  # Only these hold their encoded images.
        self._loop = BackgroundLoop("vlrl-endpoint")
        self._owed: set[futures.Future[Group]] = set()

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> None:
        in_order = sorted(requests, key=lambda request: request.slot)  # Results are recorded in this order.
        self._owed |= {self._loop.start(self._group(request, sampling)) for request in in_order}

    def poll(self) -> list[Group]:
        done = futures.wait(self._owed, POLL_SECONDS, futures.FIRST_COMPLETED).done
        # Groups that succeeded go first, so that they are recorded before a failure ends the evaluation.
        ready = {future for future in done if not future.exception()} or done
        self._owed -= ready
        return [future.result() for future in ready]

    def abort(self) -> None:
        while self._owed:
            self._owed.pop().cancel()

    def sleep(self) -> None:
        """The server has devices of its own."""

    def wake(self) -> None:
        """The server never sleeps."""

    def begin_update(self) -> None:
        raise RunError("an endpoint takes no weights")

    def receive(self, bucket_handles: Sequence[BucketHandle]) -> None:
        raise RunError("an endpoint takes no weights")

    def finish_update(self, version: int, checksums: Mapping[str, int]) -> None:
        raise RunError("an endpoint takes no weights")

    def close(self) -> None:
        self.abort()
        self._loop.start(self._client.close()).result()
        self._loop.close()

    async def _group(self, request: Request, sampling: Sampling) -> Group:
        async with self._open_groups:
            messages = await asyncio.to_thread(chat_messages, request.prompt)
            members = range(sampling.completions_per_prompt)
            pending = [self._complete(request, sampling, messages, member) for member in members]
            completions = await asyncio.gather(*pending)
        return Group(slot=request.slot, prompt=request.prompt, completions=tuple(completions))

    async def _complete(self, request: Request, sampling: Sampling, messages: Any, member: int) -> Completion:
        prompt = request.prompt
        arguments = self._arguments(prompt, sampling, seed=(request.seed + member) % 2**31)
        try:
            async with self._open_requests:
                reply = await self._client.chat.completions.create(messages=messages, **arguments)
        except openai.APIStatusError as error:
            if error.status_code in _REFUSED_REQUEST:
                return Completion.failed(f"the endpoint refused the request: {self._quoted(error)}")
            raise self._stopped(prompt, error) from error
        except (openai.OpenAIError, ValueError) as error:
            raise self._stopped(prompt, error) from error
        try:
            return _completion(reply)
        except (AttributeError, IndexError, TypeError) as error:
            raise self._stopped(prompt, f"its answer is not a chat completion: {reply!r}") from error

    def _arguments(self, prompt: Prompt, sampling: Sampling, seed: int) -> dict[str, Any]:
        """Only settings that are in use are sent, since servers refuse those that they do not know."""
        arguments: dict[str, Any] = {
            "model": self._config.model.path,
            "max_completion_tokens": sampling.max_completion_tokens,
            "temperature": sampling.temperature,
            "extra_body": {},
        }
        if sampling.temperature:
            arguments |= {"seed": seed, "top_p": sampling.top_p}
        if sampling.temperature and sampling.top_k:
            arguments["extra_body"]["top_k"] = sampling.top_k
        template_args = self._config.template_args(prompt.domain)
        if template_args:
            arguments["extra_body"]["chat_template_kwargs"] = template_args
        return arguments

    def _stopped(self, prompt: Prompt, cause: object) -> RunError:
        server = self._config.rollout.server
        fixes = {
            401: f"Put its key in ${server.token_env} (rollout.server.token_env).",
            404: "Check that rollout.server.url ends in /v1, and that model.path is the name that it serves.",
        }
        fix = fixes.get(getattr(cause, "status_code", 0), "The same command goes on from the rows that have finished.")
        return RunError(f"{server.url} failed on {prompt.file} row {prompt.row}: {self._quoted(cause)}\n{fix}")

    def _quoted(self, cause: object) -> str:
        """A server may quote the key that it was sent."""
        text = str(cause).replace(self._key, "…") if self._key else str(cause)
        return redacted(text)[:_MAX_ERROR_CHARS]


def chat_messages(prompt: Prompt) -> list[dict[str, Any]]:
    """The prompt's messages in OpenAI's form, with each image and clip in the place of its mark."""
    media = iter(prompt.media)
    marks = {item.shape.mark for item in prompt.media}
    # Tools and their calls go as text, since a server reads them as fields only if it was started with a parser.
    turns = as_episode_turns(prompt.messages)
    if prompt.tools and not lists_tools(turns):
        turns = with_tool_section(turns, prompt.tools)
    messages: list[dict[str, Any]] = []
    for message in turns:
        texts, placed_marks = split_at_marks(message["content"], marks)
        content = list(_parts(texts, media)) if placed_marks else message["content"]
        messages.append({**message, "content": content})
    return messages


def _parts(texts: Sequence[str], media: Iterator[Media]) -> Iterator[dict[str, Any]]:
    for index, text in enumerate(texts):
        if index:
            yield from _media_parts(next(media))
        if text:
            yield {"type": "text", "text": text}


def _media_parts(item: Media) -> Iterator[dict[str, Any]]:
    """OpenAI's form has no part for a video, so a clip goes as its frames, each after its time."""
    for index, frame in enumerate(item.frames):
        if item.timing:
            yield {"type": "text", "text": f"<{item.timing.seconds[index]:.1f} seconds>"}
        yield {"type": "image_url", "image_url": {"url": _data_url(frame)}}


def _data_url(pixels: NDArray[Any]) -> str:
    """PNG, so that the server gets the very pixels that a local model does."""
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(encoded.getvalue()).decode()


def _completion(reply: Any) -> Completion:
    choice = reply.choices[0]
    if choice.finish_reason in ("content_filter", "error", "abort"):
        return Completion.failed(f"the endpoint ended the response early ({choice.finish_reason})")
    text = choice.message.content or getattr(choice.message, "refusal", None) or ""
    # Servers that part a thought from the answer do so under one of two names. Rewards read it where the model put it.
    thought = getattr(choice.message, "reasoning_content", None) or getattr(choice.message, "reasoning", None)
    was_cut = choice.finish_reason == "length"
    if thought and was_cut and not text:
        text = f"<think>{thought}"
    elif thought:
        text = f"<think>{thought}</think>{text}"
    # The endpoint says how many tokens it wrote, but not which.
    token_count = reply.usage.completion_tokens if reply.usage else 0
    zeros = np.zeros(token_count, np.int32)
    return Completion(token_ids=zeros, logprobs=zeros, finish_reason="length" if was_cut else "stop", text=text)


def check(config: Config) -> None:
    server = config.rollout.server
    address = urlsplit(server.url)
    if address.scheme not in ("http", "https") or not address.hostname:
        raise UserError("rollout.server.url: give the endpoint's address, such as http://127.0.0.1:8001/v1")
    if address.username or address.query:
        raise UserError("rollout.server.url is saved with the results, so it may hold no login or query; see token_env")
    key = os.environ.get(server.token_env, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"${server.token_env} (rollout.server.token_env) must be printable ASCII, to fit in a header")
    for name, domain in config.domains.items():
        if domain.tools or domain.environment:
            raise UserError(f"domains.{name}: rollout.engine: openai runs no tools and no environment")


def start(_: Components, config: Config, model: ModelSpec, route: Route | None) -> EndpointEngine:
    return EndpointEngine(config)
