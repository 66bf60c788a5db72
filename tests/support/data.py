"""What the data tests share."""

import functools
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from vlrl.config import Config
from vlrl.data import check_data
from vlrl.processing.prompts import PromptFormat

# The format reward reads no ground truth, so workers skip math-verify's slow import.
ANY_ROW = {"main": {"rewards": ["format"]}}
prompt_format = functools.cache(PromptFormat.load)


def make_config(model, train, domains=ANY_ROW, top=None, **data):
    """`train` is the value of `data.train`, and `data` has that section's other keys. `top` has other sections."""
    train_as_text = json.loads(json.dumps(train, default=str))  # This turns each Path in it into a string.
    data = {"train": train_as_text, "workers": 1} | data
    sections = {"model": {"path": str(model)}, "data": data, "domains": domains}
    return Config.model_validate(sections | (top or {}))


def check(model, train, domains=ANY_ROW, top=None, splits=("train",), **data):
    """Run the data check. Use the result in a `with` statement, which ends its workers."""
    config = make_config(model, train, domains, top, **data)
    model_format = prompt_format(model, config.data.min_pixels, config.data.max_pixels)
    return check_data(config, model_format, splits)


def all_prompts(result, split="train"):
    return [prompt for batch in result.dataset(split).batches(7) for prompt in batch]


def messages_by_row(result):
    """What the check says about each row that it objects to."""
    return {problem["row"]: problem["message"] for problem in result.as_json()["problems"]}


def encoded(image=None, kind="PNG", **options):
    """The bytes of an image file. By default it is a small red square."""
    if image is None:
        image = Image.new("RGB", (56, 56), "red")
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def questions(count, **columns):
    """So many rows, whose answers are their numbers. Each also gets `columns`."""
    return [{"prompt": f"Question {index}?", "answer": str(index)} | columns for index in range(count)]
