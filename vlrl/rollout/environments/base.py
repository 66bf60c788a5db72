"""The seam between an episode and its environment."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from vlrl.types import Completion, Ending, Media, Prompt, Turn


@dataclass(frozen=True, kw_only=True)
class Action:
    """What the model wrote in one turn, and where its episode stands."""

    text: str
    last_token_id: int
    was_cut: bool
    """Whether a length limit cut the turn short."""
    is_last: bool
    """Whether the episode has no turn left after this one."""
    room_tokens: int
    """The most tokens that a reply may take."""
    images_so_far: int


@dataclass(frozen=True)
class Reaction:
    """What came of a turn. Either the episode ends, or it goes on after `token_ids`."""

    turn: Turn
    ending: Ending | None = None
    token_ids: NDArray[Any] | None = None
    """The reply, with the chat template around it."""
    media: tuple[Media, ...] = ()
    error: str | None = None


class Session(Protocol):
    """One episode's side of an environment."""

    error: str | None
    """Why its reset failed, if it did."""

    async def step(self, action: Action) -> Reaction: ...

    async def close(self, episode: Completion) -> Completion:
        """End the session, and add to the episode what is known only then."""

    def abandon(self) -> None:
        """End the session if it is still open, without waiting."""


class Environment(Protocol):
    """One domain's environment. Its coroutines run on the collector's event loop."""

    needs_reset: bool
    """If it is false, a row's prompt is complete, and can go to an engine at once."""

    def sessions(self, prompt: Prompt, count: int) -> Sequence[Session]:
        """Make one session for each episode of a group, or none if this row has only one turn."""

    async def reset(self, prompt: Prompt, sessions: Sequence[Any]) -> Prompt:
        """Start the group's sessions, and return the prompt with their first observation."""

    def wait_ready(self) -> None:
        """Block until the workers have loaded the user's code. If they cannot, raise a UserError."""

    def close(self) -> None: ...
