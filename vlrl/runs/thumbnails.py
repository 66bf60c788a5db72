"""Small copies of prompts' and tools' images, and strips of their clips' frames, for the report."""

import io
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from vlrl.system.atomic import write_file
from vlrl.types import Group, Media, Prompt

HELD_OUT_SIDE_PIXELS = 1024
TRAINING_SIDE_PIXELS = 640  # These are smaller, since every step brings new rows.
STRIP_ENDING = ".clip.jpg"  # By this, the report knows a clip's strip of frames from an image.
_STRIP_FRAMES = 6
_GAP_PIXELS = 3
_LABEL_WIDTH_PIXELS = 56
_LABEL_HEIGHT_PIXELS = 20


class Thumbnails:
    """The run's `images/` folder."""

    def __init__(self, run_dir: Path) -> None:
        self.folder = Path(run_dir) / "images"

    def save_group(self, group: Group, max_side_pixels: int) -> list[list[str]]:
        """The names of the prompt's images and clips, and then of each episode's."""
        # The report draws boxes on the first picture, so a prompt's images go before its clips.
        of_prompt = sorted(group.prompt.media, key=lambda item: item.is_clip)
        of_episodes = [completion.media for completion in group.completions]
        return [self.save(group.prompt, max_side_pixels, media) for media in (of_prompt, *of_episodes)]

    def save(self, prompt: Prompt, max_side_pixels: int, media: Sequence[Media] | None = None) -> list[str]:
        """The file names, in `folder`, of the prompt's images or of others that go with it. Each is written once."""
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", Path(prompt.file).stem)[-40:]
        names = []
        for index, item in enumerate(prompt.media if media is None else media):
            # The checksum keeps apart files that share a name, and a file that has been rewritten.
            checksum = zlib.crc32(item.frames.tobytes())
            ending = STRIP_ENDING if item.is_clip else ".jpg"
            names.append(f"{stem}-{prompt.row}-{index}-{checksum:08x}{ending}")
            path = self.folder / names[-1]
            if not path.exists():
                self._write(path, _picture(item, max_side_pixels))
        return names

    def _write(self, path: Path, picture: Image.Image) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        encoded = io.BytesIO()
        picture.save(encoded, "JPEG", quality=80, subsampling="4:4:4")  # Small shapes stay sharp at full colour.
        write_file(path, encoded.getvalue(), durable=False)


def _picture(item: Media, max_side_pixels: int) -> Image.Image:
    if item.timing:
        return _strip(item, item.timing.seconds, max_side_pixels)
    image = Image.fromarray(item.frames[0])
    image.thumbnail((max_side_pixels, max_side_pixels))
    return image


def _strip(clip: Media, seconds: Sequence[float], max_side_pixels: int) -> Image.Image:
    """Some of a clip's frames side by side, from its first to its last, each above its time."""
    shown = np.linspace(0, len(seconds) - 1, min(len(seconds), _STRIP_FRAMES)).round().astype(int)
    cell_pixels = max_side_pixels // _STRIP_FRAMES
    frames = [ImageOps.contain(Image.fromarray(clip.frames[index]), (cell_pixels, cell_pixels)) for index in shown]
    cell_width = max(frames[0].width, _LABEL_WIDTH_PIXELS) + _GAP_PIXELS
    height = frames[0].height
    strip = Image.new("RGB", (cell_width * len(frames) - _GAP_PIXELS, height + _LABEL_HEIGHT_PIXELS), "white")
    pen = ImageDraw.Draw(strip)
    for place, index in enumerate(shown):
        strip.paste(frames[place], (place * cell_width, 0))
        pen.text((place * cell_width + 2, height + 1), f"{seconds[index]:.1f} s", fill="black", font_size=14)
    return strip
