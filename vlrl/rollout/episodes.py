"""Turn-taking, above every engine: the model writes, its tools reply, and it goes on. One turn is the simplest case."""

import asyncio
import itertools
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from vlrl.config.schema import Config
from vlrl.processing.prompts import PromptFormat
from vlrl.rollout.dispatcher import Dispatcher
from vlrl.rollout.tools.syntax import written_calls
from vlrl.rollout.tools.tool import offers_tools
from vlrl.rollout.tools.toolbox import Toolbox
from vlrl.system.futures import BackgroundLoop, awaited
from vlrl.types import Completion, Group, Request, Sampling, Turn

_DOES_NOT_FIT = "the reply does not fit in what is left of max_completion_tokens"


def derived_seed(seed: int, *place: int) -> int:
    """A request's seed, which depends on nothing but its place in the run."""
    return int(np.random.SeedSequence(seed, spawn_key=place).generate_state(1, "u8")[0]) >> 2


class Episodes:
    """Runs each episode as a coroutine, so that it waits for nothing but its engine and its tools."""

    def __init__(
        self,
        config: Config,
        prompt_format: PromptFormat,
        dispatcher: Dispatcher,
        toolbox: Toolbox,
        loop: BackgroundLoop,
    ) -> None:
        self._domains = config.domains
        self._template_args = {name: config.template_args(name) for name in config.domains}
        self._prompt_format = prompt_format
        self._dispatcher = dispatcher
        self._toolbox = toolbox
        self._loop = loop
        self._cache_keys = itertools.count()

    def start(self, work: Sequence[tuple[Request, Sampling]]) -> list[Future[Group]]:
        """A sampling's `max_completion_tokens` bounds the whole episode, with its tools' replies."""
        work = [(self._keyed(request), sampling) for request, sampling in work]
        first_requests = [(request, self._for_turn(request, sampling, 0)) for request, sampling in work]
        first_turns = self._dispatcher.generate(first_requests)
        return [
            self._loop.start(self._group(request, sampling, first_turn))
            for (request, sampling), first_turn in zip(work, first_turns, strict=True)
        ]

    def _keyed(self, request: Request) -> Request:
        domain = self._domains[request.prompt.domain]
        may_go_on = offers_tools(domain, request.prompt.columns) and domain.max_turns > 1
        return replace(request, cache_key=next(self._cache_keys)) if may_go_on else request

    def _for_turn(self, request: Request, sampling: Sampling, used_tokens: int) -> Sampling:
        left = sampling.max_completion_tokens - used_tokens
        limit = self._domains[request.prompt.domain].max_turn_tokens or left
        return replace(sampling, max_completion_tokens=min(left, limit))

    async def _group(self, request: Request, sampling: Sampling, first_turn: Future[Group]) -> Group:
        group = await awaited(first_turn)
        alone = replace(sampling, completions_per_prompt=1)
        episodes = (self._episode(replace(request, member=i), alone, turn) for i, turn in enumerate(group.completions))
        return replace(group, completions=tuple(await asyncio.gather(*episodes)))

    async def _episode(self, request: Request, sampling: Sampling, written: Completion) -> Completion:
        prompt, domain = request.prompt, self._domains[request.prompt.domain]
        episode = replace(written, token_ids=written.token_ids[:0], logprobs=written.logprobs[:0])
        before = prompt.token_ids
        while True:
            text = written.text
            if text is None:
                text = self._prompt_format.response(before, written.token_ids)
            episode = replace(
                episode,
                token_ids=np.concatenate([episode.token_ids, written.token_ids]),
                logprobs=np.concatenate([episode.logprobs, written.logprobs]),
                finish_reason=written.finish_reason,
                turns=(*episode.turns, Turn(text=text)),
            )
            may_go_on = request.cache_key is not None and len(episode.turns) < domain.max_turns
            if not (may_go_on and written.finish_reason == "stop" and (calls := written_calls(text))):
                return episode

            length = len(episode.token_ids)
            room = sampling.max_completion_tokens - length - 1  # the next turn needs a token
            done = await self._toolbox.run(prompt, calls, domain.max_tool_images - len(episode.images), room)
            images = [part for _, parts in done for part in parts if not isinstance(part, str)]
            before = self._prompt_format.tool_turn(
                [parts for _, parts in done], int(written.token_ids[-1]), self._template_args[prompt.domain]
            )
            if len(before) > room:
                unseen = (replace(call, reply="", image_count=0, error=call.error or _DOES_NOT_FIT) for call, _ in done)
                turns = (*episode.turns[:-1], Turn(text=text, calls=tuple(unseen)))
                return replace(episode, finish_reason="length", turns=turns)
            episode = replace(
                episode,
                token_ids=np.concatenate([episode.token_ids, before]),
                replies=(*episode.replies, range(length, length + len(before))),
                images=(*episode.images, *images),
                turns=(*episode.turns[:-1], Turn(text=text, calls=tuple(call for call, _ in done))),
            )
            next_turn = replace(
                request, seed=derived_seed(request.seed, request.member, len(episode.turns)), history=episode
            )
            (generated,) = self._dispatcher.generate(
                [(next_turn, self._for_turn(request, sampling, len(episode.token_ids)))]
            )
            (written,) = (await awaited(generated)).completions
