"""A prompt, the request that takes it to an engine, and the group of completions that comes back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from vlrl.types.media import Media, Size, Video

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

Message = dict[str, Any]  # A role, text content with a mark for each image or clip, and fields like `tool_calls`.
FinishReason = Literal["stop", "length"]
Ending = Literal["done", "max_turns", "length", "error"]  # It says how an episode of several turns ended.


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
