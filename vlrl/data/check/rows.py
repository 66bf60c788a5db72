"""The half of the check that runs in workers: everything about a row but its token count."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from vlrl.data.check.duplicates import perceptual_hash
from vlrl.data.images import decode, is_animation, upright_size
from vlrl.data.leftovers import Leftovers
from vlrl.data.lessons import Lesson, lesson_of
from vlrl.data.messages import thought_of
from vlrl.data.problems import BadRow, shown
from vlrl.data.read.boxes import SIZE_COLUMN
from vlrl.data.read.store import RowStore
from vlrl.data.record import SEED_COLUMN
from vlrl.data.routing import Chat, Domain, RowRules
from vlrl.data.rows import EMPTY_PROMPT, Row, tool_name
from vlrl.data.videos import content_digest, measure
from vlrl.errors import counted, missing_extra
from vlrl.processing.tool_prompt import text_with_calls
from vlrl.processing.video import VideoInfo
from vlrl.rewards import truth_doubts, truth_problem
from vlrl.rewards.coco import CROWD_COLUMN
from vlrl.system.literals import whole_number
from vlrl.types import IMAGE_MARK, VIDEO_MARK, Message, Sample, Size
from vlrl.workers.jobs import reporting

# JSON reads the \b of \boxed as a backspace, the \f of \frac as a form feed, and so on.
_LOST_BACKSLASH = re.compile(r"\x08(oxed|egin|eta|inom|ar\{)|\x0c(rac[{\d ]|orall)|\t(imes\b|heta\b|ext\w*\{)|\right\b")
_MAYBE_LOST_BACKSLASH = re.compile(r"[\x08\x0c][a-z]{2}|\t(riangle|an\b)|\r(ight|ho\b)|\n(eq|abla)\b")
_TEMPLATE_MARK = re.compile(r"<\|(im_start|start_header_id|user|image_pad)\|>|\[/INST\]|<start_of_turn>|<｜User｜>")
_TEMPLATED_START = re.compile(r"(<image>|\s)*(<s>|<bos>|<[|｜]\w|\[INST\]|<start_of_turn>)")
_TEMPLATED_END = re.compile(r"(\[/INST\]|assistant\s*(\|>|｜>|<\|end_header_id\|>)?|>model)\s*(<think>\s*)?$", re.I)
_TEMPLATED = "its text is already in a chat template, and would be templated again; give the plain messages"
_BACKSLASH = r"a control character stands where LaTeX has a backslash; in JSON, write \\frac with two"
_MAX_DOUBTED_CHARS = 1_000_000  # A longer prompt is refused as overlong anyway.


@dataclass
class Inspection:
    """What a data worker finds out about one row, short of tokenising it."""

    tag: str | None = None
    domain: str = ""
    problem: str | None = None
    doubts: list[str] = field(default_factory=list)
    """What may be a mistake, but does not stop a run."""
    objections: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    chat: Chat = field(default_factory=lambda: Chat([], [], runs_tools=False))
    original_sizes: list[Size] = field(default_factory=list)
    resized_sizes: list[Size] = field(default_factory=list)
    videos: list[VideoInfo] = field(default_factory=list)
    has_animation: bool = False
    lesson: Lesson | None = None
    """This is set only for supervised training."""
    digest: int = 0
    """A 64-bit hash of the row's content."""
    question: int = 0
    """A hash of its prompt and images."""
    pictures: list[int] = field(default_factory=list)
    """A hash of each image, and then of each clip."""
    perceptual_hashes: dict[int, bytes] = field(default_factory=dict)
    """These are by position, for the images that were decoded. A clip has its digest, so only exact copies match."""


def inspect_rows(store: RowStore, rows: Sequence[int], given_tag: str | None, rules: RowRules) -> list[Inspection]:
    results = [Inspection() for _ in rows]
    for row, result in zip(reporting(rows), results, strict=True):
        try:
            _inspect(store.read(row), given_tag, store.file.unused_names, rules, result)
        except BadRow as problem:
            result.problem = str(problem)
    return results


def _inspect(
    row: Row[Any], given_tag: str | None, unused_names: Sequence[str], rules: RowRules, result: Inspection
) -> None:
    scopes = ["always", "responses" if rules.needs_response else "rewards"]
    if rules.routing.prompts_model:
        scopes.append("prompts")
    result.objections = [objection for objection, scope in row.objections.items() if scope in scopes]
    result.tag = given_tag or row.tag  # The tag is counted even if no domain takes it.
    result.tag, domain = rules.routing.route(row, given_tag)
    result.unused = [name for name in row.unused if name != "tag" or row.columns.get("tag") != result.tag]
    result.domain = domain.name
    if domain.config.environment and not rules.needs_response:  # Its `reset` gets the whole row.
        result.unused = []
        result.objections = []
        _require_usable_seed(row)
    elif not row.has_prompt:
        raise BadRow(
            f"has a seed but no prompt, and domains.{domain.name} has no environment to give it one; to name the "
            "prompt's column: {path: ..., columns: {prompt: NAME}}"
        )
    if rules.routing.prompts_model and row.has_prompt and not row.has_question:
        raise BadRow(EMPTY_PROMPT)
    result.chat = domain.chat_for(row)
    if rules.routing.prompts_model:
        result.objections += _objections_to_tools(row, result.chat)
    if row.clips:
        _require_marks(result.chat, "video", len(row.clips))
    _require_marks(result.chat, "image", len(row.images))
    if rules.needs_response and rules.taught_turns:
        result.lesson = lesson_of(row, domain, rules.taught_turns)
    _inspect_images_and_hash(row, rules, result)
    if result.has_animation and rules.routing.prompts_model:
        result.objections += _objections_to_animation(unused_names)
    _require_annotated_size(row, result.original_sizes)
    if sum(len(message["content"]) for message in row.messages) > _MAX_DOUBTED_CHARS > rules.max_prompt_tokens * 10:
        return
    result.doubts = list(_doubts_about_text(row, rules))
    if not rules.needs_response:
        _inspect_truth(row, domain, result)


def _require_marks(chat: Chat, kind: Literal["image", "video"], count: int) -> None:
    mark = IMAGE_MARK if kind == "image" else VIDEO_MARK
    marks = sum(message["content"].count(mark) for message in chat.messages)
    if marks != count:
        raise BadRow(
            f"has {counted(marks, f'{mark} placeholder')} but {counted(count, kind)}; "
            f"give one placeholder per {kind}, or none"
        )


def _require_usable_seed(row: Row[Any]) -> None:
    seed = row.columns.get(SEED_COLUMN)
    if seed is None and not row.has_prompt:
        raise BadRow("has neither a seed nor a prompt")
    if seed is not None and whole_number(seed) is None:
        raise BadRow(f"its seed should be a whole number from 0 up, not {shown(seed)}")


def _objections_to_tools(row: Row[Any], chat: Chat) -> list[str]:
    """A domain's tools take the place of a row's own, so the row must not count on any other."""
    if not row.tools or set(map(tool_name, row.tools)) <= set(map(tool_name, chat.tools)):
        return []
    leftovers = Leftovers(settled=())
    leftovers.object_to("tools", "the column tools lists a tool that the row's domain lacks", "add it to the domain")
    return list(leftovers.objections)


def _objections_to_animation(unused_names: Sequence[str]) -> list[str]:
    leftovers = Leftovers(settled=unused_names)
    problem = "an image is an animation, and the model would be shown only its first frame"
    leftovers.object_to("animation", problem, "give it as a video, or save the frames that matter as images")
    return list(leftovers.objections)


def _inspect_images_and_hash(row: Row[Any], rules: RowRules, result: Inspection) -> None:
    """A resumed run compares the row's hash with the one that it began with, so its inputs must not change."""
    messages = [_hashed_fields(message) for message in row.messages]
    columns = {name: value for name, value in row.columns.items() if name != CROWD_COLUMN}
    content = [messages, row.ground_truth, columns, result.tag, result.domain]
    if rules.needs_response:
        content.append(row.response)
    if result.lesson and len(result.lesson.exchanges) > 1:
        content.append([exchange.weight for exchange in result.lesson.exchanges])
    digest = hashlib.sha256(json.dumps(content, sort_keys=True, default=repr).encode())
    for index, ref in enumerate(row.images):
        if not rules.pixels:
            raise BadRow("has an image, but the model reads only text; use a vision model or text-only data")
        try:
            data = ref.read()
            # A row with too many images is refused anyway, so its headers are enough to count its tokens.
            if len(row.images) > rules.max_images:
                size = upright_size(data)
            else:
                image = decode(data)
                size = image.size
                result.perceptual_hashes[index] = perceptual_hash(image)
                result.has_animation |= is_animation(data)
            result.resized_sizes.append(rules.pixels[result.domain].resized_size(size))
        except BadRow as error:
            raise BadRow(f"image {index} {error}") from error
        except ValueError as error:
            raise BadRow(f"image {index}: {error}") from error
        result.original_sizes.append(size)
        digest.update(data)
        result.pictures.append(_digest(data))
    for index, clip in enumerate(row.clips):
        clip_digest = _inspect_clip(row, index, rules, result)
        digest.update(clip_digest + json.dumps(clip.settings, sort_keys=True).encode())
    result.digest = int.from_bytes(digest.digest()[:8])
    asked = [message["content"].replace(IMAGE_MARK, "").strip() for message in messages]
    if rules.routing.domains[result.domain].config.environment:  # What it shows follows from the columns.
        asked.append(json.dumps(columns, sort_keys=True, default=repr))
    asked += [json.dumps(clip.settings, sort_keys=True) for clip in row.clips]  # These may pick a part of the video.
    result.question = _digest(json.dumps([asked, result.pictures]).encode())


def _inspect_clip(row: Row[Any], index: int, rules: RowRules, result: Inspection) -> bytes:
    """Returns a hash of the clip's files."""
    if not rules.takes_clips:
        raise BadRow("has a video, but the model takes none; use one that does, such as Qwen3-VL or SmolVLM2")
    if len(row.clips) > rules.max_images:
        raise BadRow(f"has {counted(len(row.clips), 'video')}, above data.max_images_per_prompt ({rules.max_images})")
    clip = row.clips[index]
    missing = None if clip.is_frame_list else missing_extra("av", "video", "reading a video")
    if missing:
        result.objections.append(missing)  # This is no fault of the row, so `on_bad_row: skip` must not pass over it.
        raise BadRow(f"video {index} is not read")
    try:
        result.videos.append(measure(clip))
        digest = content_digest(clip)
    except BadRow as error:
        is_own_file = not clip.is_frame_list and clip.files[0].length < 0
        name = f" ({shown(os.path.basename(clip.files[0].path))})" if is_own_file else ""
        raise BadRow(f"video {index}{name} {error}") from error
    result.perceptual_hashes[len(result.pictures)] = digest
    result.pictures.append(_digest(digest))
    return digest


def _hashed_fields(message: Message) -> Message:
    fields = {"role": message["role"], "content": text_with_calls(message)}
    if len(message) > 2 and thought_of(message):
        fields["thought"] = thought_of(message)
    return fields


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def _require_annotated_size(row: Row[Any], sizes: list[Size]) -> None:
    annotated = row.columns.get(SIZE_COLUMN)
    if sizes and isinstance(annotated, list) and all(annotated) and list(sizes[0]) != annotated:
        raise BadRow(
            f"its boxes are for an image of {'x'.join(map(str, annotated))}, but upright it is "
            f"{sizes[0][0]}x{sizes[0][1]}; it was resized, or its EXIF orientation turns it"
        )


def _doubts_about_text(row: Row[Any], rules: RowRules) -> Iterator[str]:
    """Raise BadRow for text that was plainly mangled, and yield a warning for text that may have been."""
    texts = [message["content"] for message in row.messages] if rules.routing.prompts_model else []
    answer = row.response if rules.needs_response else row.ground_truth
    answers = answer if isinstance(answer, list) else [answer]
    all_text = " ".join([*texts, *(text for text in answers if isinstance(text, str))])
    if _LOST_BACKSLASH.search(all_text):
        raise BadRow(_BACKSLASH)
    if _MAYBE_LOST_BACKSLASH.search(all_text):
        yield _BACKSLASH
    if isinstance(answer, str) and answer.strip().lower() in ("nan", "n/a"):
        yield "its answer is NaN or n/a, which may stand for a missing value"
    marked = [text for text in texts if _TEMPLATE_MARK.search(text)]
    if any(_TEMPLATED_START.match(text) and _TEMPLATED_END.search(text[-80:]) for text in marked):
        raise BadRow(_TEMPLATED)
    if marked:
        yield "its text has a chat template's marks, which the model gets as plain text"


def _inspect_truth(row: Row[Any], domain: Domain, result: Inspection) -> None:
    unanswered = Sample(
        response="",
        ground_truth=row.ground_truth,
        messages=tuple(result.chat.messages),
        row=row.columns,
        original_sizes=tuple(result.original_sizes),
        resized_sizes=tuple(result.resized_sizes),
    )
    result.doubts += dict.fromkeys(truth_doubts(domain.config, unanswered))
    problem = truth_problem(domain.config, unanswered)
    if problem and row.ground_truth is None:
        problem += "; to name its column: {path: ..., columns: {ground_truth: NAME}}"
    if problem:
        raise BadRow(problem)
