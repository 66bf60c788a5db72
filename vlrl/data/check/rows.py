"""The half of the check that runs in workers: everything about a row but its token count."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from vlrl.data.images import decode, stored_size
from vlrl.data.problems import BadRow
from vlrl.data.read.coco import SIZE_COLUMN
from vlrl.data.read.store import RowStore
from vlrl.data.routing import RowRules
from vlrl.data.rows import Row
from vlrl.errors import counted
from vlrl.rewards import truth_doubts, truth_problem
from vlrl.rollout.tools.tool import offers_tools
from vlrl.types import IMAGE_MARK, Message, Sample, Size
from vlrl.workers.jobs import reporting

# JSON reads the \b of \boxed as a backspace, the \f of \frac as a form feed, and so on.
_EATEN_BACKSLASH = re.compile(r"[\x08\x0c][a-z]{2}|\t(imes|heta|ext\w*\{|riangle|an\b)|\r(ight|ho\b)|\n(eq|abla)\b")
_TEMPLATE_MARK = re.compile(r"<\|(im_start|start_header_id|user|image_pad)\|>|\[/INST\]|<start_of_turn>|<｜User｜>")
_MAX_DOUBTED_CHARS = 1_000_000  # a longer prompt is refused as overlong anyway


@dataclass
class Inspection:
    """What a data worker finds out about one row, short of tokenising it."""

    tag: str | None = None
    domain: str = ""
    problem: str | None = None
    doubts: list[str] = field(default_factory=list)  # what is probably a mistake, but does not stop a run
    messages: list[Message] = field(default_factory=list)
    original_sizes: list[Size] = field(default_factory=list)
    resized_sizes: list[Size] = field(default_factory=list)
    has_tools: bool = False
    response: str | None = None  # only for supervised training
    digest: int = 0  # of the row's content, in 64 bits
    question: int = 0  # of its prompt and images
    pictures: list[int] = field(default_factory=list)  # of each image


def inspect_rows(store: RowStore, rows: Sequence[int], given_tag: str | None, rules: RowRules) -> list[Inspection]:
    results = [Inspection() for _ in rows]
    for row, result in zip(reporting(rows), results, strict=True):
        try:
            _inspect(store, row, given_tag, rules, result)
        except BadRow as problem:
            result.problem = str(problem)
    return results


def _inspect(store: RowStore, number: int, given_tag: str | None, rules: RowRules, result: Inspection) -> None:
    row = store.read(number)
    result.tag = given_tag or row.tag  # counted even if no domain takes it
    result.tag, domain = rules.routing.route(row, given_tag)
    result.domain, result.messages = domain.name, domain.messages_for(row)
    result.has_tools = offers_tools(domain.config, row.columns)
    marks = sum(message["content"].count(IMAGE_MARK) for message in result.messages)
    if marks != len(row.images):
        raise BadRow(
            f"has {counted(marks, f'{IMAGE_MARK} placeholder')} but {counted(len(row.images), 'image')}; "
            "give one placeholder per image, or none"
        )
    content = [row.messages, row.ground_truth, row.columns, result.tag, domain.name]
    if rules.needs_response:
        if not (row.response or "").strip():
            raise BadRow(
                "has no response to learn from; give it a `response` column or a final assistant message, or name the "
                "column: {path: ..., columns: {response: NAME}}"
            )
        result.response = row.response
        content.append(row.response)
    digest = hashlib.sha256(json.dumps(content, sort_keys=True, default=repr).encode())
    original_sizes = result.original_sizes
    for index, ref in enumerate(row.images):
        if not rules.pixels:
            raise BadRow("has an image, but the model reads only text; use a vision model or text-only data")
        try:
            data = ref.read()
            # A row with too many images is refused anyway, so its headers are enough to count its tokens.
            size = stored_size(data) if len(row.images) > rules.max_images else decode(data).size
            result.resized_sizes.append(rules.pixels[domain.name].resized_size(size))
        except ValueError as error:
            raise BadRow(f"image {index}{' ' if isinstance(error, BadRow) else ': '}{error}") from None
        original_sizes.append(size)
        digest.update(data)
        result.pictures.append(_digest(data))
    result.digest = int.from_bytes(digest.digest()[:8])
    asked = [message["content"].replace(IMAGE_MARK, "").strip() for message in row.messages]
    result.question = _digest(json.dumps([asked, result.pictures]).encode())
    annotated = row.columns.get(SIZE_COLUMN)
    if isinstance(annotated, list) and all(annotated) and original_sizes[:1] != [tuple(map(int, annotated))]:
        raise BadRow(
            f"its boxes are for an image of {'x'.join(map(str, annotated))}, but upright it is "
            f"{'x'.join(map(str, original_sizes[0]))}; it was resized, or its EXIF orientation turns it"
        )
    if sum(map(len, asked)) > _MAX_DOUBTED_CHARS > rules.max_prompt_tokens * 10:
        return
    if rules.needs_response:
        result.doubts = list(_doubts(row))
        return
    unanswered = Sample(
        response="",
        ground_truth=row.ground_truth,
        messages=tuple(result.messages),
        row=row.columns,
        original_sizes=tuple(original_sizes),
        resized_sizes=tuple(result.resized_sizes),
    )
    result.doubts = list(dict.fromkeys([*_doubts(row), *truth_doubts(domain.config, unanswered)]))
    if problem := truth_problem(domain.config, unanswered):
        hint = "; to name its column: {path: ..., columns: {ground_truth: NAME}}" if row.ground_truth is None else ""
        raise BadRow(problem + hint)


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def _doubts(row: Row[Any]) -> Iterator[str]:
    yield from row.doubts
    texts = [message["content"] for message in row.messages]
    truths = row.ground_truth if isinstance(row.ground_truth, list) else [row.ground_truth]
    if any(_EATEN_BACKSLASH.search(text) for text in (*texts, *truths) if isinstance(text, str)):
        yield r"a control character stands where LaTeX has a backslash; in JSON, write \\frac with two"
    if any(map(_TEMPLATE_MARK.search, texts)):
        yield "its text is already in a chat template, and would be templated again; give the plain messages"
