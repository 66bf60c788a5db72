"""What a reward is given, what it returns, and a group with its rewards."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from vlrl.types.groups import Ending, FinishReason, Group, Message, Turn
from vlrl.types.media import Size, Video

if TYPE_CHECKING:
    from PIL.Image import Image

BoxFrame = Literal["pixels", "grid_1000"]


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One response, as a reward sees it."""

    response: str
    """The text of the last turn."""
    turns: tuple[Turn, ...] = ()
    ground_truth: Any = None
    messages: tuple[Message, ...] = ()
    row: Mapping[str, Any] = field(default_factory=dict)
    """The row's columns, except for the prompt and the media."""
    tag: str = ""
    original_sizes: tuple[Size, ...] = ()
    resized_sizes: tuple[Size, ...] = ()
    box_frame: BoxFrame | None = "pixels"
    """How the model writes boxes, or None if that is unknown. Pixels are those of the resized image."""
    token_count: int = 0
    """How many tokens the model sampled, over all turns."""
    finish_reason: FinishReason = "stop"
    ending: Ending | None = None
    progress: float = 0.0
    """The share of the run's steps that are finished."""
    _load_images: Callable[[], list[Image]] = field(default=list, repr=False, compare=False)
    _load_videos: Callable[[], list[Video]] = field(default=list, repr=False, compare=False)
    _error: str | None = field(default=None, repr=False, compare=False)
    """Why there is no response to score."""
    # The rest are for the adapters, since other frameworks give these to their reward functions.
    _token_ids: Sequence[int] = field(default=(), repr=False, compare=False)
    _environment_state: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)
    _total_steps: int = field(default=1, repr=False, compare=False)
    _text_prompt: tuple[str, str] | None = field(default=None, repr=False, compare=False)

    @cached_property
    def images(self) -> list[Image]:
        """The row's images: upright RGB at their original size, read on first use."""
        return self._load_images()

    @cached_property
    def videos(self) -> list[Video]:
        """The row's clips, each with the frames that the model was shown and their times, read on first use."""
        return self._load_videos()


@dataclass(frozen=True)
class Score:
    """A reward's value, with named parts that are logged beside it.

    Boxes are `{"bbox_2d": [x1, y1, x2, y2], "label": "cat"}` in pixels of the row's first image, before resizing.
    """

    value: float
    parts: Mapping[str, float] = field(default_factory=dict)
    correct: bool | None = None
    """Whether the answer is right. None leaves that to the domain's graders."""
    true_boxes: Sequence[Any] | None = None
    predicted_boxes: Sequence[Any] | None = None


@dataclass(frozen=True)
class Box:
    """A labelled bounding box."""

    label: str
    corners: tuple[float, float, float, float]
    """x1, y1, x2 and y2. Each axis is scaled to run from 0 to 1000, and nothing is rounded."""


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """All that a domain's rewards made of one response."""

    response: str | None
    """It is None for a row that `vlrl score` was given no response to."""
    reward: float
    """The weighted sum of the scores. It is always finite, and 0 if there is no score."""
    parts: Mapping[str, float] = field(default_factory=dict)
    """Each reward's value under `name`, and its parts under `name/part`, all unweighted."""
    error: str | None = None
    """A reward's traceback, or what happened to its worker."""
    masked: bool = False
    """Whether the loss leaves it out, because of an error under `on_error: mask` or because no reward applied."""
    has_rewards: bool = True
    """It is false for a demonstration, and in a domain that only distils."""
    correct: bool | None = None
    """It is None if no reward grades the answer."""
    answer: str | None = None
    """The answer that was extracted from the response."""
    true_boxes: tuple[Box, ...] | None = None
    """This and `predicted_boxes` are None unless a reward gave boxes."""
    predicted_boxes: tuple[Box, ...] | None = None

    @property
    def has_score(self) -> bool:
        return self.has_rewards and not self.masked and self.error is None


@dataclass(frozen=True, kw_only=True, eq=False)
class ScoredGroup(Group):
    """A group, with the rewards of its completions."""

    outcomes: tuple[Outcome, ...]
    """There is one for each completion, in the same order."""

    @property
    def rewards_differ(self) -> bool:
        return len({outcome.reward for outcome in self.outcomes if not outcome.masked}) > 1
