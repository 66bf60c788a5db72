"""SmolVLM2: the general path, with clips. Its processor writes each frame as an image of one tile, after its time."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from vlrl.models.clips import ClipRule
from vlrl.models.families.general import GeneralVision
from vlrl.models.family import ImageTokens
from vlrl.types import VIDEO_MARK, Media, MediaShape

# These are the published models' settings, for a processor that has none.
_FPS = 1
_MAX_FRAMES = 64
_MAX_FRAME_PIXELS = 1280 * 720  # The processor shrinks frames much further, so larger ones would only fill memory.
_PIXEL_INPUTS = ("pixel_values", "pixel_attention_mask")


class SmolVLM2(GeneralVision):
    """Its own processor chooses a clip's frames, writes its text, and makes its pixels."""

    model_types: ClassVar[tuple[str, ...]] = ("smolvlm",)
    clip_placeholder = VIDEO_MARK

    @property
    def clip_template(self) -> str:
        """The published models' own template drops a clip. This import is slow, and other models do not need it."""
        from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

        return DEFAULT_CHAT_TEMPLATE

    @property
    def _videos(self) -> Any:
        return self.processor.own.video_processor

    @cached_property
    def clip_rule(self) -> ClipRule:
        return ClipRule(
            fps=self._videos.fps or _FPS,
            min_frames=1,
            max_frames=self._videos.num_frames or _MAX_FRAMES,
            max_pixels=_MAX_FRAME_PIXELS,
            size_changes_tokens=False,
            own_choice=self._own_choice,
        )

    def _own_choice(self, frame_count: int, source_fps: float) -> list[int]:
        from transformers.video_utils import VideoMetadata

        video = VideoMetadata(total_num_frames=frame_count, fps=source_fps, duration=frame_count / source_fps)
        rule = self.clip_rule
        return self._videos.sample_frames(video, num_frames=rule.max_frames, fps=rule.fps).tolist()

    def clip_text(self, shape: MediaShape) -> str:
        assert shape.timing
        return self.processor.clip_text(shape.timing)

    @cached_property
    def frame_tokens(self) -> ImageTokens:
        unsplit = self.processor.with_arguments({"do_image_splitting": False})
        return unsplit.layout(MediaShape(unsplit.SAMPLE_SIZE)).tokens

    def slot_count(self, shape: MediaShape) -> int:
        if shape.is_clip:
            return shape.frame_count * self.frame_tokens.ids.count(self.config.image_token_id)
        return super().slot_count(shape)

    def model_inputs(self, media: Sequence[Media], dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
        """The processor takes either images or clips in one call, so their tiles are joined here."""
        if not any(item.is_clip for item in media):
            return super().model_inputs(media, dtype, device)
        by_item = []
        for item in media:
            if item.is_clip:
                by_item.append(self._process(item).to(device=device, dtype=dtype))
            else:
                by_item.append(super().model_inputs([item], dtype, device))
        inputs = {name: torch.cat([each[name] for each in by_item], dim=1) for name in _PIXEL_INPUTS}
        slot_count = sum(self.slot_count(item.shape) for item in media)
        return inputs | {"input_ids": torch.full((1, slot_count), self.config.image_token_id, device=device)}

    def frames_as_tiles(self, clip: Media) -> NDArray[Any]:
        resized = self._process(clip, do_rescale=False, do_normalize=False)["pixel_values"][0]
        return resized.permute(0, 2, 3, 1).numpy().astype(np.uint8)

    def _process(self, clip: Media, **options: Any) -> Any:
        frames = torch.tensor(clip.frames).permute(0, 3, 1, 2)
        return self._videos(
            [frames], do_sample_frames=False, input_data_format="channels_first", return_tensors="pt", **options
        )
