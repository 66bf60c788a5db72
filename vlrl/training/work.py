"""What a backend is given, and how that is shared among ranks and cut into packs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlrl.memory.footprint import PieceSize
from vlrl.types import Completion, Media, Prompt

Key = tuple[int, int]
"""A completion's group within the step, and its place in that group."""
Logprobs = dict[Key, NDArray[Any]]
"""Each completion's log-probs, 2 x tokens: as the loss uses them, and as an engine would report them."""

# Holding a prompt takes a pass of its own, which is not worth it where repeating adds less than this share of tokens.
_NEGLIGIBLE_REPEAT_SHARE = 0.1


@dataclass(frozen=True)
class Trajectory:
    """A completion with its part in the loss."""

    key: Key
    completion: Completion
    advantage: float = 0.0
    weight: float = 0.0
    """The weight of each of its tokens in the update's loss."""

    @property
    def token_count(self) -> int:
        """How many of its tokens carry a loss, which are the sampled ones."""
        return self.completion.sampled_count

    @property
    def token_weights(self) -> NDArray[Any]:
        """What a demonstration multiplies `weight` by, for each of those tokens."""
        given = self.completion.token_weights
        return np.ones(self.token_count) if given is None else given


@dataclass(frozen=True)
class Work:
    """A prompt, and those of its completions that need a pass."""

    prompt: Prompt
    trajectories: tuple[Trajectory, ...]

    @property
    def token_count(self) -> int:
        completion_tokens = sum(len(trajectory.completion.token_ids) for trajectory in self.trajectories)
        return len(self.prompt.token_ids) + completion_tokens

    @property
    def media(self) -> list[Media]:
        media = list(self.prompt.media)
        for trajectory in self.trajectories:
            media += trajectory.completion.media
        return media

    @property
    def pixel_count(self) -> int:
        return sum(item.frames.size // 3 for item in self.media)

    @property
    def size(self) -> PieceSize:
        prompt_tokens = len(self.prompt.token_ids)
        return PieceSize(prompt_tokens, len(self.trajectories), self.token_count - prompt_tokens, self.pixel_count)

    @property
    def unshared_token_count(self) -> int:
        return self.token_count + (len(self.trajectories) - 1) * len(self.prompt.token_ids)

    @property
    def cost(self) -> float:
        # Qwen2.5-VL's tower spends on 28 x 28 pixels about what a 3B decoder spends on a token.
        return self.token_count + self.pixel_count / 28**2


def share(work: Sequence[Work], count: int) -> list[list[Work]]:
    """Give whole groups to each of `count` ranks: the dearest group first, to the rank with the least so far."""
    shares: list[list[Work]] = [[] for _ in range(count)]
    loads = [0.0] * count
    for group in sorted(work, key=lambda group: -group.cost):
        lightest = loads.index(min(loads))
        shares[lightest].append(group)
        loads[lightest] += group.cost
    return shares


@dataclass(frozen=True)
class LongGroup:
    """A group that is too long for one pack. Its prompt runs once, and is held while its pieces take turns."""

    group: Work
    pieces: list[Work]


@dataclass(frozen=True)
class PackPlan:
    """How one rank's work is cut into micro-batches."""

    packs: Sequence[Sequence[Work]]
    long_groups: list[LongGroup]

    @property
    def token_count(self) -> int:
        """How many tokens pass through the model."""
        in_packs = sum(piece.token_count for pack in self.packs for piece in pack)
        return in_packs + sum(long_group.group.token_count for long_group in self.long_groups)

    @property
    def largest_divisible_tokens(self) -> int:
        """The size of the largest pack that a lower limit would cut further, or 0 if there is none."""
        held_pieces = [[piece] for long_group in self.long_groups for piece in long_group.pieces]
        divisible = [pack for pack in [*self.packs, *held_pieces] if len(trajectories_of(pack)) > 1]
        return max((sum(piece.token_count for piece in pack) for pack in divisible), default=0)


def trajectories_of(pack: Sequence[Work]) -> list[Trajectory]:
    return [trajectory for group in pack for trajectory in group.trajectories]


def plan_packs(work: Sequence[Work], max_tokens: int, holds_prompts: bool) -> PackPlan:
    """Cut work into packs of up to `max_tokens`. A prompt with one completion is never cut, however long it is.

    Without `holds_prompts`, each piece of a group that is too long repeats the prompt.
    """
    loose_pieces = []
    long_groups = []
    for group in work:
        pieces = list(_split(group, max_tokens))
        repeated_tokens = (len(pieces) - 1) * len(group.prompt.token_ids)
        if holds_prompts and repeated_tokens > _NEGLIGIBLE_REPEAT_SHARE * group.token_count:
            long_groups.append(LongGroup(group, pieces))
        else:
            loose_pieces += pieces
    return PackPlan(_first_fit(loose_pieces, max_tokens), long_groups)


def _first_fit(pieces: Sequence[Work], max_tokens: int) -> list[list[Work]]:
    """Put each piece, the longest first, into the first pack that has room for it."""
    packs: list[list[Work]] = []
    free_tokens: list[int] = []
    for piece in sorted(pieces, key=lambda piece: -piece.token_count):
        tokens = piece.token_count
        place = next((index for index, free in enumerate(free_tokens) if tokens <= free), len(packs))
        if place == len(packs):
            packs.append([])
            free_tokens.append(max_tokens)
        packs[place].append(piece)
        free_tokens[place] -= tokens
    return packs


def _split(group: Work, max_tokens: int) -> Iterator[Work]:
    """Cut a group into pieces that each fit `max_tokens` together with the prompt."""
    taken: tuple[Trajectory, ...] = ()
    for trajectory in group.trajectories:
        if taken and Work(group.prompt, (*taken, trajectory)).token_count > max_tokens:
            yield Work(group.prompt, taken)
            taken = ()
        taken += (trajectory,)
    yield Work(group.prompt, taken)
