"""What the stages hand to one another. Reward workers import this file, so it imports nothing heavy."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

Size = tuple[int, int]  # The width comes first.
Message = dict[str, Any]  # A role, text content with a mark for each image or clip, and fields like `tool_calls`.
FinishReason = Literal["stop", "length"]
Ending = Literal["done", "max_turns", "length", "error"]  # It says how an episode of several turns ended.
BoxFrame = Literal["pixels", "grid_1000"]

IMAGE_MARK = "<image>"
VIDEO_MARK = "<video>"


@dataclass(frozen=True, kw_only=True)
class Timing:
    """Which frames of a video were sampled for a clip.

    Models take a frame's time to be its index over the rate. So a video whose rate varies counts as one that has its
    average rate throughout, and an index stands for the frame that is on screen at that time.
    """

    indices: tuple[int, ...]
    source_fps: float
    source_frame_count: int
    """How many frames the sampled ones were chosen from."""

    @property
    def seconds(self) -> list[float]:
        """The time of each sampled frame, counted from the video's first frame."""
        return [index / self.source_fps for index in self.indices]

    def as_metadata(self) -> dict[str, Any]:
        """The same facts as the fields of transformers' `VideoMetadata`, which vLLM takes too."""
        return {
            "fps": self.source_fps,
            "total_num_frames": self.source_frame_count,
            "frames_indices": list(self.indices),
            "duration": self.source_frame_count / self.source_fps,
        }


@dataclass(frozen=True)
class MediaShape:
    """All that the tokens of an image or a clip depend on, so that they can be counted without any pixels."""

    size: Size
    timing: Timing | None = None
    """An image has none."""

    @property
    def is_clip(self) -> bool:
        return self.timing is not None

    @property
    def frame_count(self) -> int:
        return len(self.timing.indices) if self.timing else 1

    @property
    def mark(self) -> str:
        """What stands in its place in a message."""
        return VIDEO_MARK if self.is_clip else IMAGE_MARK


@dataclass(frozen=True, kw_only=True, eq=False)
class Media:
    """An image or a clip, as the model is given it."""

    frames: NDArray[Any]
    """The pixels as uint8, frames x height x width x 3. An image has one frame."""
    original_size: Size
    """The upright size, before any resizing."""
    processed_size: Size | None = None
    """The size that the model's processor will give the frames, where vlrl has not resized them itself."""
    timing: Timing | None = None
    """An image has none."""

    @classmethod
    def of_image(cls, image: Image | NDArray[Any], original_size: Size | None = None) -> Media:
        """Wrap one RGB image. If it has been resized, `original_size` is the size that it had before."""
        import numpy as np

        pixels = np.array(image)
        height, width = pixels.shape[:2]
        return cls(frames=pixels[None], original_size=original_size or (width, height))

    @classmethod
    def blank(cls, shape: MediaShape) -> Media:
        """Black frames of this shape, which take no memory."""
        import numpy as np

        width, height = shape.size
        frames = np.broadcast_to(np.uint8(0), (shape.frame_count, height, width, 3))
        return cls(frames=frames, original_size=shape.size, timing=shape.timing)

    @property
    def size(self) -> Size:
        return self.frames.shape[2], self.frames.shape[1]

    @property
    def seen_size(self) -> Size:
        """The size at which the model sees it, which boxes in pixels refer to."""
        return self.processed_size or self.size

    @property
    def is_clip(self) -> bool:
        return self.timing is not None

    @property
    def shape(self) -> MediaShape:
        return MediaShape(self.size, self.timing)


Content = Sequence[str | Media]
"""What a tool's reply or an observation holds: pieces of text and media, in order."""


def shapes_of(media: Sequence[Media]) -> list[MediaShape]:
    return [item.shape for item in media]


def split_at_marks(text: str, marks: Collection[str]) -> tuple[list[str], list[str]]:
    """The texts around these marks, and the marks between them.

    Callers name only the kinds of media that the row has, so that `<video>` is plain text in a question about HTML.
    """
    if not marks:
        return [text], []
    pieces = re.split(f"({'|'.join(marks)})", text)
    return pieces[::2], pieces[1::2]


@dataclass(frozen=True)
class Video:
    """One of a row's clips, as a reward sees it."""

    frames: list[Image]
    """The frames that the model was shown: upright RGB, at the size at which it saw them."""
    seconds: list[float]
    """When each of them appears, counted from the video's first frame."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Prompt:
    """One data row, ready for the model."""

    file: str
    row: int
    tag: str
    domain: str
    token_ids: NDArray[Any]
    """The prompt's tokens, with one placeholder for each image token."""
    media: tuple[Media, ...] = ()
    """The images and clips, in the order of their marks."""
    messages: tuple[Message, ...] = ()
    """The conversation, with the system prompt and the suffix in it."""
    text_prompt: tuple[str, str] | None = None
    """The column's name and its text, if the row's prompt is plain text and not messages."""
    ground_truth: Any = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The row's columns, except for the prompt and the media."""
    tools: Sequence[Mapping[str, Any]] = ()
    """The JSON schemas of the tools that the prompt offers."""
    demonstration: Group | None = None
    """What `vlrl sft` teaches: the opening of the conversation, and the episode that follows it."""
    load_images: Callable[[], list[Image]] = list
    """Reads the upright originals. A function is much smaller than its images when it is pickled."""
    load_videos: Callable[[], list[Video]] = list
    """Decodes the clips again, for the same reason."""
    original: Prompt | None = None
    """Under `eval.blind`, this is the row with its own images, which the rewards are given."""

    @property
    def original_sizes(self) -> tuple[Size, ...]:
        """The upright size of each image, before any resizing. Boxes refer to images, so clips are left out."""
        return tuple(item.original_size for item in self.media if not item.is_clip)

    @property
    def resized_sizes(self) -> tuple[Size, ...]:
        return tuple(item.seen_size for item in self.media if not item.is_clip)


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """One call that the model wrote, and what came of it."""

    name: str = ""
    """The tool's name. It is empty if the call could not be read."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    reply: str = ""
    """The reply as the model was shown it, with `<image>` for each image."""
    image_count: int = 0
    error: str | None = None
    tool_failed: bool = False
    """Whether the tool crashed or hung. Any other error is the model's mistake."""


@dataclass(frozen=True, kw_only=True)
class Turn:
    """What the model wrote in one go, and what came of it: the replies to its calls, or its environment's step."""

    text: str
    calls: tuple[ToolCall, ...] = ()
    observation: str | None = None
    """What the environment showed the model next, with `<image>` for each image."""
    image_count: int = 0
    reward: float = 0.0
    done: bool = False
    success: bool | None = None


def last_success(turns: Sequence[Turn]) -> bool | None:
    """What the last step that reported `success` said. It is None if none did."""
    return next((turn.success for turn in reversed(turns) if turn.success is not None), None)


@dataclass(frozen=True)
class Step:
    """What an environment's `step` returns."""

    observation: Any = None
    """What the model sees next: text, a PIL image, or a list of both."""
    reward: float = 0.0
    done: bool = False
    """Whether the episode has ended."""
    success: bool | None = None
    """Whether the episode counts as correct. The last step that says so decides."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Completion:
    """An episode: all that follows the prompt. With no environment it is one turn, and every token is sampled."""

    token_ids: NDArray[Any]
    """The sampled tokens and the replies between them, with the stop tokens."""
    logprobs: NDArray[Any]
    """One for each sampled token, under the distribution that the engine drew it from."""
    finish_reason: FinishReason
    weights_version: int = 0
    """How many training steps the engine's weights had taken."""
    replies: tuple[range, ...] = ()
    """Where in `token_ids` the environment's replies stand."""
    media: tuple[Media, ...] = ()
    """The images and clips in the replies."""
    turns: tuple[Turn, ...] = ()
    token_weights: NDArray[Any] | None = None
    """The weight in the loss of each token that a demonstration teaches. It is None if they are all 1."""
    text: str | None = None
    """Only an endpoint sets this, since it gives text in place of token ids."""
    error: str | None = None
    """Why its endpoint or its environment failed."""
    ending: Ending | None = None
    """How the episode ended. It is None if there are no tools and no environment."""
    environment_state: Mapping[str, Any] | None = None
    """The attributes that an environment written for TRL had when the episode ended."""

    @classmethod
    def failed(cls, error: str) -> Completion:
        """Stands for a completion that could not be generated."""
        import numpy as np

        nothing = np.zeros(0, np.int32)
        turns = (Turn(text=""),)
        return cls(token_ids=nothing, logprobs=nothing, finish_reason="stop", text="", turns=turns, error=error)

    @property
    def sampled(self) -> NDArray[Any]:
        """The mask of the tokens that the model wrote."""
        mask = self.token_ids >= 0
        for reply in self.replies:
            mask[reply.start : reply.stop] = False
        return mask

    @property
    def sampled_count(self) -> int:
        return len(self.token_ids) - sum(map(len, self.replies))


@dataclass(frozen=True, kw_only=True, eq=False)
class Group:
    """One prompt and its completions: the set whose rewards GRPO compares."""

    slot: int
    """The prompt's place in its step or evaluation."""
    prompt: Prompt
    completions: tuple[Completion, ...]

    @property
    def tool_calls(self) -> list[ToolCall]:
        turns = [turn for completion in self.completions for turn in completion.turns]
        return [call for turn in turns for call in turn.calls]


def tool_counts(groups: Sequence[Group]) -> dict[str, int]:
    """Count the groups' tool calls. Errors are the model's mistakes and the tools' failures together."""
    calls = [call for group in groups for call in group.tool_calls]
    return {
        "calls": len(calls),
        "errors": sum(call.error is not None for call in calls),
        "failures": sum(call.tool_failed for call in calls),
    }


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


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How an engine samples completions."""

    completions_per_prompt: int
    max_completion_tokens: int
    temperature: float = 1.0
    """At 0, the engine always takes the likeliest token."""
    top_p: float = 1.0
    top_k: int | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Request:
    """A prompt for an engine. Completion i's randomness depends on `seed` and i alone."""

    slot: int
    prompt: Prompt
    seed: int
    """It is below 2**62, and far from every other request's."""
    cache_key: int | None = None
    """Asks the engine to keep the KV cache. It is the same for all turns of a group."""
    history: Completion | None = None
    """An episode to continue, which ends with a tool's reply or an observation."""
    member: int = 0
    """That episode's place in its group."""
