"""From a row in any supported layout to one shape."""

import base64
import binascii
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from urllib.parse import unquote, unquote_to_bytes

from vlrl.config.sections.data import Columns
from vlrl.data.messages import as_written, conversation_in, is_prefill, literal, read_messages
from vlrl.data.problems import BadRow, shown
from vlrl.data.template import render
from vlrl.types import IMAGE_MARK, Message

# Tried in order, where the config names no column. A dot reaches into a struct.
DEFAULT_COLUMNS = {
    "prompt": ("prompt", "messages", "problem", "question", "conversations", "conversation", "query"),
    "images": ("images", "image"),
    "ground_truth": ("reward_model.ground_truth", "ground_truth", "answer", "solution"),
    "tag": ("data_source",),
    "options": (),  # unless named, the rewards find them among the row's columns
    "system": ("system", "system_prompt"),
    "response": ("response",),
}
_OTHER_TRUTHS = ("target", "label", "gt", "gold", "reference", "final_answer", "answers")
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
ABSENT = object()
ImageT = TypeVar("ImageT")


@dataclass(frozen=True)
class Row(Generic[ImageT]):
    """A data row with its columns recognised: the messages, images, truth and tag."""

    messages: list[Message]
    images: list[ImageT]
    ground_truth: Any
    tag: str | None
    columns: dict[str, Any]
    text_prompt: tuple[str, str] | None  # the column and its text, unless the prompt is a list of messages
    response: str | None
    doubts: list[str]


def column_names(columns: Columns, role: str) -> tuple[str, ...]:
    return (name,) if (name := getattr(columns, role)) else DEFAULT_COLUMNS[role]


def lookup(record: Any, name: str) -> Any:
    if not isinstance(record, Mapping):
        return ABSENT
    outer, dot, inner = name.partition(".")
    return record.get(name, lookup(record.get(outer), inner) if dot else ABSENT)


def parse_row(record: Any, columns: Columns, template: str | None = None) -> Row[bytes | str]:
    """Each image comes out as its encoded bytes or its path."""
    if isinstance(record, BadRow):
        raise record
    if not isinstance(record, dict):
        raise BadRow(f"a row must be an object with named fields, not {shown(record)}")

    def first(role: str) -> tuple[str, Any]:
        values = ((name, lookup(record, name)) for name in column_names(columns, role))
        return next(((name, value) for name, value in values if value is not None and value is not ABSENT), ("", None))

    prompt_column, prompt = ("", render(template, record)) if template else first("prompt")
    if prompt is None:
        raise BadRow(f"no prompt in {' or '.join(column_names(columns, 'prompt'))}")
    if prompt_column == "messages" and isinstance(prompt, str) and prompt.lstrip().startswith("[{"):
        prompt = conversation_in(prompt)
    prompt = as_written(prompt)
    messages, inline_images = read_messages(prompt)
    if isinstance(system := first("system")[1], str) and system.strip() and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    listed = first("images")[1]
    if isinstance(listed, str) and listed.startswith("[") and listed.endswith("]"):  # a list in a table's cell
        listed = [*found] if isinstance(found := literal(listed), list) else listed
    if not isinstance(listed, list):
        listed = [] if listed in (None, "") else [listed]
    if listed and inline_images:
        raise BadRow("images come both inside the messages and in a column; keep one of the two")
    images = [_image(image, index) for index, image in enumerate(listed or inline_images)]

    ground_truth, response, doubts = first("ground_truth")[1], first("response")[1], []
    replies = []
    while messages and messages[-1]["role"] == "assistant":  # the model must not see the reference answer
        replies.append(messages.pop()["content"])
    if replies and is_prefill(replies[0]):
        doubts.append("its last assistant message looks like a prefill, which is neither shown nor taken as the truth")
    elif replies:
        response = replies[0] if response is None else response
        if ground_truth is None and (rivals := [name for name in _OTHER_TRUTHS if record.get(name) is not None]):
            fix = f"columns: {{ground_truth: {rivals[0]}}}"
            doubts.append(f"its truth is the last assistant message; for the column {rivals[0]}, set {fix}")
        ground_truth = replies[0] if ground_truth is None else ground_truth
    users = [message for message in messages if message["role"] == "user"]
    if not users or not (images or any(message["content"].strip() for message in users)):
        raise BadRow("the prompt is empty: it has no user message with text or an image")
    if not any(IMAGE_MARK in message["content"] for message in messages):
        users[0]["content"] = IMAGE_MARK * len(images) + users[0]["content"]

    tag = first("tag")[1]
    if isinstance(tag, dict | list | bytes):
        raise BadRow(f"the tag must be text, not {shown(tag)}")
    others = _without(record, [prompt_column, *column_names(columns, "images")])
    if columns.options:
        others["options"] = first("options")[1]
    return Row(
        messages,
        images,
        ground_truth,
        tag=None if tag is None else str(tag).strip() or None,
        columns=others,
        text_prompt=(prompt_column or "prompt", prompt) if isinstance(prompt, str) else None,
        response=str(response) if isinstance(response, str | int | float) else None,
        doubts=doubts,
    )


def looks_like_image(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(looks_like_image, value.values() if isinstance(value, dict) else value))
    if isinstance(value, bytes):
        return value.startswith((b"\xff\xd8\xff", b"\x89PNG", b"RIFF", b"GIF8"))
    return isinstance(value, str) and (value.startswith("data:image/") or value[-8:].lower().endswith(_IMAGE_SUFFIXES))


def _without(record: dict[str, Any], names: list[str]) -> dict[str, Any]:
    kept = {key: value for key, value in record.items() if key not in names}
    for outer, _, inner in (name.partition(".") for name in names):
        if inner and isinstance(kept.get(outer), dict):
            kept[outer] = _without(kept[outer], [inner])
    return kept


def _image(value: Any, index: int) -> bytes | str:
    if isinstance(value, dict):
        if isinstance(value.get("bytes"), str) and value["bytes"] and not value["bytes"].startswith("data:"):
            return _from_base64(value["bytes"], index)  # JSON has no bytes
        value = next((value[key] for key in ("bytes", "path", "image", "url") if value.get(key)), value)
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str):
        raise BadRow(f"image {index} must be bytes, {{bytes, path}}, a path or a data URI, not {shown(value)}")
    if value.startswith("data:"):
        header, _, body = value.partition(",")
        return _from_base64(unquote(body), index) if header.endswith(";base64") else unquote_to_bytes(body)
    if value.startswith("file://"):
        return unquote(value.removeprefix("file://"))
    if "://" in value:
        raise BadRow(f"image {index} is a URL, and URLs are not fetched; download {shown(value)} and give its path")
    return value


def _from_base64(text: str, index: int) -> bytes:
    try:
        return base64.b64decode(text + "==", altchars="-_")
    except (binascii.Error, ValueError):
        raise BadRow(f"image {index} is not valid base64") from None
