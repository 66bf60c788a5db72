"""The record of one sample, as samples.jsonl and the files in rollouts/ hold it."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from vlrl.processing.tool_prompt import text_with_calls
from vlrl.rewards.coco import crowd_regions
from vlrl.types import Box, Completion, Prompt, ScoredGroup, Turn

Record = dict[str, Any]
MAX_PROMPT_CHARS = 4000
MAX_COLUMN_CHARS = 1000


def sample_records(group: ScoredGroup, image_names: Sequence[Sequence[str]]) -> list[Record]:
    """One record of strict JSON for each completion. `image_names` is what `save_group` gave, or is empty."""
    prompt = group.prompt
    if not image_names:
        image_names = [[]] * (1 + len(group.completions))
    prompt_images, *images_by_episode = image_names
    text = _prompt_text(prompt)
    truth = plain_json(prompt.ground_truth)
    columns = _small_columns(prompt.columns)
    crowds = tuple(Box(*region) for region in crowd_regions(prompt.columns, prompt.original_sizes))
    crowd_fields = {"crowd_boxes": _box_records(crowds)} if crowds else {}
    return [
        {
            "file": prompt.file,
            "row": int(prompt.row),
            "tag": prompt.tag,
            "domain": prompt.domain,
            "sample": index,
            "response": outcome.response,
            "turns": _turn_records(completion, outcome.response, iter(images_by_episode[index])),
            "reward": outcome.reward,
            "parts": dict(outcome.parts),
            "error": outcome.error,
            "correct": outcome.correct,
            "answer": outcome.answer,
            "finish_reason": completion.finish_reason,
            "ending": completion.ending,
            "token_count": completion.sampled_count,
            "prompt": text,
            "images": list(prompt_images),
            "ground_truth": truth,
            "columns": columns,
            "true_boxes": _box_records(outcome.true_boxes),
            "predicted_boxes": _box_records(outcome.predicted_boxes),
            **crowd_fields,
        }
        for index, (completion, outcome) in enumerate(zip(group.completions, group.outcomes, strict=True))
    ]


def _turn_records(completion: Completion, response: str | None, image_names: Iterator[str]) -> list[Record]:
    """`image_names` holds the thumbnails of all the episode's replies, in order."""
    records = []
    for turn in completion.turns or (Turn(text=response or ""),):
        calls = []
        for call in turn.calls:
            calls.append(plain_json(vars(call)) | {"images": list(islice(image_names, call.image_count))})
        images = list(islice(image_names, turn.image_count))
        fields: Record = {"text": turn.text}
        if completion.ending or turn.observation:
            fields = vars(turn) | {"images": images}
        records.append(fields | {"calls": calls})
    return records


def _small_columns(columns: Mapping[str, Any]) -> Record:
    """Keep columns such as an id or a category, which a benchmark's own scorer may need."""
    plain = {name: plain_json(value) for name, value in columns.items() if not isinstance(value, bytes)}
    return {
        name: value for name, value in plain.items() if len(json.dumps(value, ensure_ascii=False)) <= MAX_COLUMN_CHARS
    }


def _prompt_text(prompt: Prompt) -> str:
    text = "\n\n".join(f"{message['role']}: {text_with_calls(message)}" for message in prompt.messages)
    half = MAX_PROMPT_CHARS // 2 - 2
    return text if len(text) <= MAX_PROMPT_CHARS else f"{text[:half]} … {text[-half:]}"


def _box_records(boxes: tuple[Box, ...] | None) -> list[Record] | None:
    return None if boxes is None else [{"label": box.label, "corners": list(box.corners)} for box in boxes]


def plain_json(value: Any) -> Any:
    """What strict JSON cannot hold becomes text."""
    if isinstance(value, Mapping):
        return {str(key): plain_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_json(item) for item in value]
    if hasattr(value, "tolist"):
        return plain_json(value.tolist())
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)
