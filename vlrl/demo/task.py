"""What a quick start is made of."""

import io
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from vlrl.types import Message


@dataclass(frozen=True)
class Example:
    """One data row."""

    tag: str
    messages: Sequence[Message]
    images: Sequence[Image.Image]
    truth: str = ""
    response: str | None = None  # for the warm start

    @property
    def question(self) -> tuple[str | bytes, ...]:
        """All that the model sees of the row."""
        texts = [message["content"] for message in self.messages]
        return *texts, *(image.tobytes() for image in self.images)


@dataclass(frozen=True)
class Task:
    """A quick start's data, warm start and settings."""

    words: Sequence[str]  # each is one token, which keeps the sequences short
    rows: Mapping[str, Mapping[str, int]]  # by split, then by tag
    draw: Callable[[str, random.Random], Example]
    demonstrate: Callable[[random.Random], list[Example]]  # one step of the warm start
    settings: str  # the config's YAML from `data.max_pixels` on
    freeze_vision: bool = False


def draw_splits(task: Task, tag: str, seed: int) -> dict[str, list[Example]]:
    """A tag's rows. Small scenes often repeat by chance, so a training row that is also a test row is drawn again."""
    chance = random.Random(f"test {tag} {seed}")
    test = [task.draw(tag, chance) for _ in range(task.rows["test"][tag])]
    held_out = {example.question for example in test}

    chance = random.Random(f"train {tag} {seed}")
    train: list[Example] = []
    while len(train) < task.rows["train"][tag]:
        example = task.draw(tag, chance)
        if example.question not in held_out:
            train.append(example)
    return {"train": train, "test": test}


def write_examples(path: Path, examples: Sequence[Example]) -> None:
    def png(image: Image.Image) -> dict[str, bytes | None]:
        image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
        return {"bytes": buffer.getvalue(), "path": None}

    images = pa.list_(pa.struct([("bytes", pa.binary()), ("path", pa.string())]))
    columns: dict[str, Any] = {
        "data_source": [example.tag for example in examples],
        "prompt": [example.messages for example in examples],
        "images": pa.array([list(map(png, example.images)) for example in examples], images),
        "reward_model": [{"ground_truth": example.truth} for example in examples],
    }
    if examples[0].response:
        columns["response"] = [example.response for example in examples]
    pq.write_table(pa.table(columns), path)
