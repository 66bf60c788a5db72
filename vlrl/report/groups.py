"""What the page shows of one prompt and its completions."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import TypeVar

from vlrl.evaluation.samples import Record
from vlrl.report.outlines import UNREWARDED, answer_of, equals_truth, result, sample_symptoms, truth_text
from vlrl.types import IMAGE_MARK

MAX_TEXT_CHARS = 4000
MAX_COMPLETIONS = 16
MAX_BOXES = 100
MAX_IMAGES = 4
_MAX_LABEL_CHARS = 60
T = TypeVar("T")


def shown_group(records: Sequence[Record], symptoms: Sequence[str] = ()) -> Record:
    first = records[0]
    known_boxes = (record["true_boxes"] for record in records if record["true_boxes"] is not None)
    completions = [_completion(record, symptoms) for record in records]
    return {
        "file": first["file"],
        "row": first["row"],
        "tag": first["tag"],
        "domain": first["domain"],
        "symptoms": symptoms,
        "prompt": _shorten(first["prompt"]),
        "truth": _shorten(truth_text(first)),
        "images": first["images"][:MAX_IMAGES],
        "image_count": len(first["images"]) or first["prompt"].count(IMAGE_MARK),
        "true_boxes": _boxes(next(known_boxes, None)),
        "completion_count": len(records),
        "completions": _of_every_kind(completions),
    }


def picture_names(shown: Record) -> list[str]:
    """The images of a shown group: its prompt's, and then those that tools or an environment returned."""
    names = list(shown["images"])
    for completion in shown["completions"]:
        for turn in completion["turns"]:
            for reply in turn["replies"]:
                names += filter(None, reply["images"])
    return names


def alternate(lists: Iterable[Sequence[T]]) -> list[T]:
    """Each list's first item, then each one's second, and so on."""
    return [item for items in zip_longest(*lists) for item in items if item is not None]


def _of_every_kind(completions: Sequence[Record]) -> list[Record]:
    """The kinds take turns, so that a large group keeps its one error, right answer or truncated answer."""
    indices_by_kind = defaultdict(list)
    for index, completion in enumerate(completions):
        indices_by_kind[completion["result"], *completion["symptoms"]].append(index)
    kept_indices = alternate(indices_by_kind.values())[:MAX_COMPLETIONS]
    return [completions[index] for index in sorted(kept_indices)]


def _completion(record: Record, group_symptoms: Sequence[str]) -> Record:
    answer = answer_of(record)
    symptoms = sample_symptoms(record)
    if UNREWARDED in group_symptoms and equals_truth(answer, truth_text(record)):
        symptoms.append(UNREWARDED)
    turns = _turns(record)
    return {
        "reward": record["reward"],
        "parts": record["parts"],
        "advantage": record.get("advantage"),
        "token_count": record["token_count"],
        "result": result(record),
        "symptoms": symptoms,
        "response": None if turns else _shorten(record["response"]),
        "turns": turns,
        "answer": answer and _shorten(answer.strip()),
        "error": record["error"] and _shorten(record["error"]),
        "boxes": _boxes(record["predicted_boxes"]),
        "box_count": len(record["predicted_boxes"] or ()),
    }


def _turns(record: Record) -> list[Record]:
    """An episode's turns. A plain answer, to which nothing replied or could have, has none."""
    turns = [_turn(turn) for turn in record.get("turns", ())]
    if len(turns) == 1 and turns[0] == _turn({"text": record["turns"][0]["text"], "calls": []}):
        return []
    return turns


def _turn(turn: Record) -> Record:
    """Runs stored before there were environments have only `text` and `calls`."""
    replies = []
    for call in turn["calls"]:
        reply = _reply(call["reply"], call["images"], call["image_count"])
        reply["tool"] = call["name"][:_MAX_LABEL_CHARS]
        reply["error"] = call["error"] and _shorten(call["error"])
        replies.append(reply)
    if turn.get("observation") is not None:
        replies.append(_reply(turn["observation"], turn["images"], turn["image_count"]))
    return {
        "text": _shorten(turn["text"]),
        "replies": replies,
        "reward": turn.get("reward", 0.0),
        "done": turn.get("done", False),
        "success": turn.get("success"),
    }


def _reply(text: str, image_names: Sequence[str], image_count: int) -> Record:
    """An image that was not saved has an empty name, so that the page can mark its place."""
    names = image_names or [""] * image_count
    return {"text": _shorten(text.replace(IMAGE_MARK, "", image_count)), "images": names[:MAX_IMAGES]}


def _shorten(text: str) -> str:
    """Shorten a long text in the middle, since its end holds the answer."""
    extra_chars = len(text) - MAX_TEXT_CHARS
    if extra_chars <= 0:
        return text
    half = MAX_TEXT_CHARS // 2
    return f"{text[:half]}\n[… {extra_chars:,} characters left out …]\n{text[-half:]}"


def _boxes(boxes: Sequence[Record] | None) -> list[list[str | float]] | None:
    """Each box as its label and its four corners. A box with a corner that is not finite cannot be drawn."""
    if boxes is None:
        return None
    shown = []
    for box in boxes[:MAX_BOXES]:
        if None not in box["corners"]:
            corners = [round(value, 1) for value in box["corners"]]
            shown.append([box["label"][:_MAX_LABEL_CHARS], *corners])
    return shown
