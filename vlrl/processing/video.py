"""Which frames of a video the model is shown, and at what size. This needs only the video's measurements."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vlrl.config.sections.base import NonNegative, Positive
from vlrl.config.sections.data import FrameCount, VideoConfig
from vlrl.models.clips import ClipRule
from vlrl.models.pixels import smart_resize
from vlrl.types import MediaShape, Size, Timing

_MIN_FITTED_TOKENS = 4  # No frame is shrunk to fewer tokens than this just to fit a prompt.


class ClipSettings(VideoConfig):
    """How one clip is sampled. Besides the config's keys, a row may give these, as qwen-vl-utils names them."""

    nframes: FrameCount | None = None
    total_pixels: Positive | None = None
    video_start: NonNegative | None = None
    video_end: NonNegative | None = None
    sample_fps: Positive | None = None


@dataclass(frozen=True)
class VideoInfo:
    """What a data worker finds out about a video."""

    size: Size
    """The upright size of its frames."""
    frame_count: int
    fps: float | None
    """Its average rate. A list of frames has none, and is sampled already."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The row's own settings for it, which win over the config's."""


class ClipSampler:
    """Samples one video for one model. Raises ValueError if it cannot be sampled as its settings ask."""

    def __init__(self, video: VideoInfo, rule: ClipRule, configured: Mapping[str, Any]) -> None:
        self._video = video
        self._rule = rule
        # The row's keys were validated when it was read. Together with the config's, its limits may cross.
        self._settings = ClipSettings.model_construct(**{**configured, **video.settings})
        self._source_fps = video.fps or self._settings.sample_fps or self._settings.fps or rule.fps
        self._span = self._chosen_span()
        self._own_choice = self._choice_of_processor()
        self._usual_frames = self._usual_frame_count()

    def shape(self, token_cap: int = 0) -> MediaShape:
        """A `token_cap` above 0 lowers whichever of the frames' size and number the settings leave open.

        The frames first shrink to the model's usual minimum. Then there are fewer of them, and last they shrink again.
        """
        frame_count = self._usual_frames
        size = self._frame_size(frame_count)
        if token_cap and self._tokens(frame_count, size) > token_cap:
            size = self._shrunk(size, token_cap // self._steps(frame_count), self._min_pixels)
            frame_count = self._fewer_frames(token_cap // self._step_tokens(size))
            least_pixels = self._settings.min_pixels or _MIN_FITTED_TOKENS * self._rule.factor**2
            size = self._shrunk(size, token_cap // self._steps(frame_count), least_pixels)
        return MediaShape(size, self._timing(frame_count))

    def _chosen_span(self) -> range:
        """The frames between the row's `video_start` and `video_end`."""
        start_seconds = self._settings.video_start or 0
        end_seconds = self._settings.video_end
        first = math.ceil(min(start_seconds * self._source_fps, self._video.frame_count))
        last = self._video.frame_count - 1
        if end_seconds is not None:
            last = math.floor(min(end_seconds * self._source_fps, last))
        if first > last:
            seconds = self._video.frame_count / self._source_fps
            raise ValueError(f"has no frame between its video_start and video_end; it lasts {seconds:.1f} s")
        return range(first, last + 1)

    def _choice_of_processor(self) -> list[int]:
        if not self._rule.own_choice or not self._video.fps or self._settings.fps:
            return []
        return [self._span[index] for index in self._rule.own_choice(len(self._span), self._source_fps)]

    def _usual_frame_count(self) -> int:
        settings = self._settings
        step = self._rule.frames_per_step
        most = settings.max_frames or max(self._rule.max_frames, self._min_frames)
        if settings.nframes:
            wanted: float = round(settings.nframes / step) * step
        elif not self._video.fps:
            wanted = min(self._rounded_up(len(self._span)), most)
            return self._rounded_down(wanted)
        else:
            at_rate = len(self._span) / self._source_fps * (settings.fps or self._rule.fps)
            wanted = min(max(len(self._own_choice) or at_rate, self._min_frames), most)
        return self._rounded_down(min(wanted, len(self._span)))

    def _fewer_frames(self, steps: int) -> int:
        if self._settings.max_frames or self._settings.nframes:
            return self._usual_frames
        return min(self._usual_frames, max(steps * self._rule.frames_per_step, self._min_frames))

    def _timing(self, frame_count: int) -> Timing:
        span = self._span
        if frame_count == len(self._own_choice):
            indices = self._own_choice
        elif frame_count > len(span):  # The last frame is repeated, to fill the last time step.
            indices = list(range(span.start, span.start + frame_count))
            if span.stop < self._video.frame_count:  # Only past the video's end does an index mean its last frame.
                indices = [min(index, span[-1]) for index in indices]
            span = range(span.start, span.start + frame_count)
        else:
            indices = np.linspace(span[0], span[-1], frame_count).round().astype(int).tolist()
        return Timing(indices=tuple(indices), source_fps=self._source_fps, source_frame_count=len(span))

    def _frame_size(self, frame_count: int) -> Size:
        settings = self._settings
        share_of_total = (settings.total_pixels or self._rule.total_pixels) / self._steps(frame_count)
        just_above_minimum = int(1.05 * self._min_pixels)  # qwen-vl-utils leaves this much room for rounding.
        own_limit = settings.max_pixels or max(self._rule.max_pixels, just_above_minimum)
        max_pixels = min(own_limit, max(share_of_total, just_above_minimum))
        width, height = self._video.size
        height, width = smart_resize(height, width, self._rule.factor, self._min_pixels, int(max_pixels))
        return width, height

    def _shrunk(self, size: Size, tokens_per_step: int, least_pixels: int) -> Size:
        if self._settings.max_pixels or not self._rule.size_changes_tokens:
            return size
        max_pixels = max(tokens_per_step * self._rule.factor**2, least_pixels)
        if math.prod(size) <= max_pixels:
            return size
        # This scales the video's own size, since rounding twice would distort it more.
        scale = math.sqrt(max_pixels / math.prod(self._video.size))
        factor = self._rule.factor
        columns, rows = (max(1, math.floor(side * scale / factor)) for side in self._video.size)
        return columns * factor, rows * factor

    @property
    def _min_frames(self) -> int:
        return self._rounded_up(self._settings.min_frames or self._rule.min_frames)

    @property
    def _min_pixels(self) -> int:
        """The model's minimum gives way to a lower maximum."""
        least = self._settings.min_pixels or self._rule.min_pixels
        return min(least, self._settings.max_pixels or least)

    def _tokens(self, frame_count: int, size: Size) -> int:
        return self._steps(frame_count) * self._step_tokens(size)

    def _step_tokens(self, size: Size) -> int:
        """Where the size makes no difference, a cap counts time steps."""
        return math.prod(size) // self._rule.factor**2 if self._rule.size_changes_tokens else 1

    def _steps(self, frame_count: int) -> int:
        return frame_count // self._rule.frames_per_step

    def _rounded_up(self, frame_count: int) -> int:
        return math.ceil(frame_count / self._rule.frames_per_step) * self._rule.frames_per_step

    def _rounded_down(self, frame_count: float) -> int:
        """To whole time steps, of which there is at least one."""
        return max(1, math.floor(frame_count / self._rule.frames_per_step)) * self._rule.frames_per_step
