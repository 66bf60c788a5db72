"""What a backend is given, and how that is shared among ranks and cut into packs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlrl.memory.footprint import PieceSize
from vlrl.types import Completion, Prompt

Key = tuple[int, int]  # a completion's group within the step, and its place in that group
Logprobs = dict[Key, NDArray[Any]]  # 2 x tokens: as the loss uses them, and as an engine would report them


@dataclass(frozen=True)
class Trajectory:
    """A completion with its part in the loss."""

    key: Key
    completion: Completion
    advantage: float = 0.0
    weight: float = 0.0  # of each of its tokens in the update's loss

    @property
    def token_count(self) -> int:
        """Those that carry a loss: the sampled ones."""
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
        return len(self.prompt.token_ids) + sum(len(r.completion.token_ids) for r in self.trajectories)

    @property
    def pixel_count(self) -> int:
        media = list(self.prompt.media)
        for trajectory in self.trajectories:
            media += trajectory.completion.media
        return sum(item.frames.size // 3 for item in media)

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
    """Whole groups for each of `count` ranks, dearest first to the least loaded."""
    shares: list[list[Work]] = [[] for _ in range(count)]
    loads = [0.0] * count
    for group in sorted(work, key=lambda group: -group.cost):
        lightest = loads.index(min(loads))
        shares[lightest].append(group)
        loads[lightest] += group.cost
    return shares


def plan_packs(work: Sequence[Work], max_tokens: int) -> list[list[Work]]:
    """First fit, longest first. A sequence longer than `max_tokens` gets a pack of its own."""
    packs: list[list[Work]] = []
    room: list[int] = []
    pieces = [piece for group in work for piece in _split(group, max_tokens)]
    for piece in sorted(pieces, key=lambda piece: -piece.token_count):
        tokens = piece.token_count
        place = next((index for index, free in enumerate(room) if tokens <= free), len(packs))
        if place == len(packs):
            packs.append([])
            room.append(max_tokens)
        packs[place].append(piece)
        room[place] -= tokens
    return packs


def _split(group: Work, max_tokens: int) -> Iterator[Work]:
    """A group too long for one pack repeats its prompt in several."""
    taken: tuple[Trajectory, ...] = ()
    for trajectory in group.trajectories:
        if taken and Work(group.prompt, (*taken, trajectory)).token_count > max_tokens:
            yield Work(group.prompt, taken)
            taken = ()
        taken += (trajectory,)
    yield Work(group.prompt, taken)
