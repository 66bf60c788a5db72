"""Small copies of prompts' and tools' images, for the report."""

import io
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from vlrl.system.atomic import write_file
from vlrl.types import Completion, Group, Media, Prompt

HELD_OUT_SIDE_PIXELS = 1024
TRAINING_SIDE_PIXELS = 640  # smaller, since every step brings new rows


class Thumbnails:
    """The run's `images/` folder."""

    def __init__(self, run_dir: Path) -> None:
        self.folder = Path(run_dir) / "images"

    def save_group(self, group: Group, max_side_pixels: int) -> list[list[str]]:
        """The names of the prompt's images, and then of each episode's."""
        parts: list[Prompt | Completion] = [group.prompt, *group.completions]
        return [self.save(group.prompt, max_side_pixels, part.media) for part in parts]

    def save(self, prompt: Prompt, max_side_pixels: int, media: Sequence[Media] | None = None) -> list[str]:
        """The file names, in `folder`, of the prompt's images or of others that go with it. Each is written once."""
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", Path(prompt.file).stem)[-40:]
        names = []
        for index, item in enumerate(prompt.media if media is None else media):
            pixels = item.frames[0]
            # The checksum keeps apart files that share a name, and a file that has been rewritten.
            names.append(f"{stem}-{prompt.row}-{index}-{zlib.crc32(pixels.tobytes()):08x}.jpg")
            if not (path := self.folder / names[-1]).exists():
                self.folder.mkdir(parents=True, exist_ok=True)
                image = Image.fromarray(pixels)
                image.thumbnail((max_side_pixels, max_side_pixels))
                image.save(encoded := io.BytesIO(), "JPEG", quality=80, subsampling="4:4:4")  # small shapes stay sharp
                write_file(path, encoded.getvalue(), durable=False)
        return names
