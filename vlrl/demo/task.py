"""What a quick start is made of."""

import io
import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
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
    response: str | None = None
    """What the warm start teaches the model to write."""
    videos: Sequence[bytes] = ()
    """Each is an encoded file."""

    @property
    def question(self) -> tuple[str | bytes, ...]:
        """All that the model sees of the row."""
        texts = [message["content"] for message in self.messages]
        return *texts, *(image.tobytes() for image in self.images), *self.videos


@dataclass(frozen=True)
class Task:
    """A quick start's data, warm start and settings."""

    words: Sequence[str]
    """Each becomes one token, which keeps the sequences short."""
    write_data: Callable[[Path, int], Mapping[str, Sequence[Any]]]
    """Takes a folder and a seed, and returns the sources of each split."""
    demonstrate: Callable[[random.Random], list[Example]]
    """Draws the examples for one step of the warm start."""
    settings: str
    """The config's YAML, from `data.max_pixels` on."""
    freeze_vision: bool = False
    warm_start_data: Mapping[str, Any] = field(default_factory=dict)
    """Further keys for the `data` section of the warm start."""


@dataclass(frozen=True)
class DrawnData:
    """A task's rows, drawn at random into one parquet file for each tag and split."""

    rows: Mapping[str, Mapping[str, int]]
    """How many rows to draw, by split and then by tag."""
    draw: Callable[[str, random.Random], Example]

    def __call__(self, folder: Path, seed: int) -> dict[str, list[Path]]:
        (folder / "scenes").mkdir(exist_ok=True)
        paths: dict[str, list[Path]] = {split: [] for split in self.rows}
        for tag in self.rows["train"]:
            for split, examples in self.splits(tag, seed).items():
                path = folder / "scenes" / f"{tag}-{split}.parquet"
                write_examples(path, examples)
                paths[split].append(path)
        return paths

    def splits(self, tag: str, seed: int) -> dict[str, list[Example]]:
        """Small scenes often repeat by chance, so a training row that is also a test row is drawn again."""
        chance = random.Random(f"test {tag} {seed}")
        test = [self.draw(tag, chance) for _ in range(self.rows["test"][tag])]
        held_out = {example.question for example in test}

        chance = random.Random(f"train {tag} {seed}")
        train: list[Example] = []
        while len(train) < self.rows["train"][tag]:
            example = self.draw(tag, chance)
            if example.question not in held_out:
                train.append(example)
        return {"train": train, "test": test}


def write_examples(path: Path, examples: Sequence[Example]) -> None:
    def png(image: Image.Image) -> dict[str, bytes | None]:
        buffer = io.BytesIO()
        image.save(buffer, "PNG", compress_level=1)
        return {"bytes": buffer.getvalue(), "path": None}

    images = pa.list_(pa.struct([("bytes", pa.binary()), ("path", pa.string())]))
    columns: dict[str, Any] = defaultdict(list)
    for example in examples:
        columns["data_source"].append(example.tag)
        columns["prompt"].append(example.messages)
        columns["images"].append([png(image) for image in example.images])
        columns["reward_model"].append({"ground_truth": example.truth})
    columns["images"] = pa.array(columns["images"], images)
    if examples[0].videos:
        columns["videos"] = [list(example.videos) for example in examples]
    if examples[0].response:
        columns["response"] = [example.response for example in examples]
    pq.write_table(pa.table(columns), path)
