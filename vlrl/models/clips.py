"""How a model takes a clip, and which frames it is shown when the config leaves that open."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ClipRule:
    """One model's limits and defaults for clips. `processing/video.py` applies them."""

    factor: int = 1
    """The sides of a frame are multiples of this."""
    frames_per_step: int = 1
    """How many frames in a row the tower merges into one time step."""
    fps: float = 2.0
    min_frames: int = 4
    max_frames: int = 768
    min_pixels: int = 0
    """A smaller frame is enlarged to this area."""
    max_pixels: int
    """A larger frame is shrunk to this area."""
    total_pixels: float = float("inf")
    """The most pixels in all time steps together."""
    size_changes_tokens: bool = True
    """Whether smaller frames take fewer tokens."""
    own_choice: Callable[[int, float], Sequence[int]] | None = None
    """The frames that the model's processor would take, given a video's frame count and rate."""
