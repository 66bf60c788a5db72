"""Turn-taking, above every engine: the model writes, its environment replies, and it goes on.

An answer with no environment is the simplest case, an episode of one turn.
"""

import asyncio
import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlrl.config.sections.domains import DomainConfig
from vlrl.processing.prompts import PromptFormat
from vlrl.rollout.dispatcher import Dispatcher
from vlrl.rollout.environments.base import Action, Environment, Session
from vlrl.system.futures import BackgroundLoop, awaited
from vlrl.types import Completion, Ending, Group, Media, Request, Sampling, Turn

_DOES_NOT_FIT = "the reply does not fit in what is left of max_completion_tokens"


def derived_seed(seed: int, *place: int) -> int:
    """A request's seed, which depends on nothing but its place in the run."""
    (bits,) = np.random.SeedSequence(seed, spawn_key=place).generate_state(1, np.uint64)
    return int(bits) >> 2  # 62 bits leave room to add a completion's index.


class Episodes:
    """Runs each episode as a coroutine, so that it waits for nothing but its engine and its environment."""

    def __init__(
        self,
        domains: Mapping[str, DomainConfig],
        environments: Mapping[str, Environment],
        prompt_format: PromptFormat,
        dispatcher: Dispatcher,
        loop: BackgroundLoop,
    ) -> None:
        self._domains = domains
        self._environments = environments
        self._prompt_format = prompt_format
        self._dispatcher = dispatcher
        self._loop = loop
        self._cache_keys = itertools.count()

    def start(self, work: Sequence[tuple[Request, Sampling]]) -> list[Future[Group]]:
        """A sampling's `max_completion_tokens` bounds the whole episode, with its environment's replies."""
        starts = []
        first_requests = {}  # These are the prompts that need no reset, by their place in `work`.
        for place, (request, sampling) in enumerate(work):
            environment = self._environments.get(request.prompt.domain)
            sessions = environment.sessions(request.prompt, sampling.completions_per_prompt) if environment else []
            if sessions:
                request = replace(request, cache_key=next(self._cache_keys))
            needs_reset = environment is not None and environment.needs_reset
            if not needs_reset:
                first_requests[place] = (request, self._for_turn(request, sampling, used_tokens=0))
            starts.append((request, sampling, sessions))
        # These go to the engines together, so that their batches do not depend on timing.
        generating = self._dispatcher.generate(list(first_requests.values()))
        first_turns = dict(zip(first_requests, generating, strict=True))

        groups = []
        for place, (request, sampling, sessions) in enumerate(starts):
            coroutine = self._group(request, sampling, sessions, first_turns.get(place))
            groups.append(self._loop.start(coroutine))
        return groups

    def _for_turn(self, request: Request, sampling: Sampling, used_tokens: int) -> Sampling:
        left = sampling.max_completion_tokens - used_tokens
        limit = self._domains[request.prompt.domain].max_turn_tokens or left
        return replace(sampling, max_completion_tokens=min(left, limit))

    def _generate(self, request: Request, sampling: Sampling, used_tokens: int) -> Future[Group]:
        (generated,) = self._dispatcher.generate([(request, self._for_turn(request, sampling, used_tokens))])
        return generated

    async def _group(
        self, request: Request, sampling: Sampling, sessions: Sequence[Session], first_turn: Future[Group] | None
    ) -> Group:
        """Run a group's episodes to their ends. `first_turn` is None if the environment must be reset before it."""
        try:
            if first_turn is None:
                prompt = await self._environments[request.prompt.domain].reset(request.prompt, sessions)
                if all(session.error for session in sessions):
                    failed = tuple(_never_started(session) for session in sessions)
                    return Group(slot=request.slot, prompt=prompt, completions=failed)
                request = replace(request, prompt=prompt)
                first_turn = self._generate(request, sampling, used_tokens=0)
            group = await awaited(first_turn)
            if not sessions:
                answers = tuple(self._only_turn(request, written) for written in group.completions)
                return replace(group, completions=answers)

            alone = replace(sampling, completions_per_prompt=1)
            episodes = []
            for member, (session, written) in enumerate(zip(sessions, group.completions, strict=True)):
                episodes.append(self._episode(replace(request, member=member), alone, session, written))
            completions = await asyncio.gather(*episodes)
            return replace(group, completions=tuple(completions))
        finally:
            for session in sessions:
                session.abandon()

    def _only_turn(self, request: Request, written: Completion) -> Completion:
        text = written.text
        if text is None:
            text = self._prompt_format.response(request.prompt.token_ids, written.token_ids)
        return replace(written, turns=(Turn(text=text),))

    async def _episode(self, request: Request, sampling: Sampling, session: Session, written: Completion) -> Completion:
        """Take turns with the environment. `written` is the model's latest turn, and starts as its first."""
        if session.error:
            return _never_started(session)
        max_turns = self._domains[request.prompt.domain].max_turns
        # The episode starts with no tokens, and keeps the weights' version of its first turn.
        episode = replace(written, token_ids=written.token_ids[:0], logprobs=written.logprobs[:0])
        before = request.prompt.token_ids  # These tokens stand just before the turn.
        while True:
            episode = _with_written(episode, written)
            action = Action(
                text=self._prompt_format.response(before, written.token_ids),
                last_token_id=int(written.token_ids[-1]),
                was_cut=written.finish_reason == "length",
                is_last=len(episode.turns) + 1 == max_turns,
                room_tokens=sampling.max_completion_tokens - len(episode.token_ids) - 1,  # The next turn needs a token.
                images_so_far=len(episode.media),
            )
            reaction = await session.step(action)
            if reaction.token_ids is None:  # There is no reply, so the episode has ended.
                return await session.close(_ended(episode, reaction.turn, reaction.ending, reaction.error))
            if len(reaction.token_ids) > action.room_tokens:
                return await session.close(_ended(episode, _unseen(reaction.turn), "length"))

            before = reaction.token_ids
            episode = _with_reply(episode, reaction.token_ids, reaction.media, reaction.turn)
            seed = derived_seed(request.seed, request.member, len(episode.turns))
            next_turn = self._generate(replace(request, seed=seed, history=episode), sampling, len(episode.token_ids))
            continued = await awaited(next_turn)
            (written,) = continued.completions


def _never_started(session: Session) -> Completion:
    """The episode of a session whose reset failed."""
    return replace(Completion.failed(str(session.error)), ending="error")


def _with_written(episode: Completion, written: Completion) -> Completion:
    return replace(
        episode,
        token_ids=np.concatenate([episode.token_ids, written.token_ids]),
        logprobs=np.concatenate([episode.logprobs, written.logprobs]),
        finish_reason=written.finish_reason,
    )


def _with_reply(episode: Completion, reply_ids: NDArray[Any], media: Sequence[Media], turn: Turn) -> Completion:
    start = len(episode.token_ids)
    return replace(
        episode,
        token_ids=np.concatenate([episode.token_ids, reply_ids]),
        replies=(*episode.replies, range(start, start + len(reply_ids))),
        media=(*episode.media, *media),
        turns=(*episode.turns, turn),
    )


def _ended(episode: Completion, last_turn: Turn, ending: Ending | None, error: str | None = None) -> Completion:
    finish_reason = "length" if ending == "length" else episode.finish_reason
    return replace(episode, turns=(*episode.turns, last_turn), ending=ending, finish_reason=finish_reason, error=error)


def _unseen(turn: Turn) -> Turn:
    """The turn without its replies, which did not fit, so that the model never saw them."""
    calls = tuple(replace(call, reply="", image_count=0, error=call.error or _DOES_NOT_FIT) for call in turn.calls)
    return replace(turn, calls=calls, observation=None, image_count=0)
