"""From checked rows to Prompts: workers read and resize, and this process, which has the tokenizer, tokenises."""

from __future__ import annotations

import math
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

from vlrl.data.images import load_images
from vlrl.data.lessons import Lesson, encode_episode, lesson_of
from vlrl.data.problems import BadRow
from vlrl.data.read.store import RowStore
from vlrl.data.routing import Chat, RowRules
from vlrl.data.videos import load_clip, load_videos
from vlrl.errors import UserError
from vlrl.types import Completion, Group, Media, MediaShape, Prompt, shapes_of
from vlrl.workers.jobs import WorkerPool, reporting

if TYPE_CHECKING:
    from vlrl.processing.prompts import PromptFormat

MIN_ROWS_PER_TASK = 8  # Below this, the round trip costs more than small rows do.


class RowRef(NamedTuple):
    """Where a worker finds one row."""

    store: RowStore
    row: int
    given_tag: str | None
    token_cap: int
    """The cap that the check chose for each image, so that the prompt fits. At 0, there is none."""
    clip_shapes: list[MediaShape]
    """The frames and the size that the check chose for each clip."""


class LoadedRow(NamedTuple):
    """What a worker sends back for one row."""

    chat: Chat
    lesson: Lesson | None
    fields: dict[str, Any]
    """The Prompt's fields that need no tokenizer."""


Pending = list[Future[list[LoadedRow]]]


class Loader:
    """Turns rows into prompts: workers decode the images and clips, and this process tokenises the text."""

    def __init__(self, pool: WorkerPool, rules: RowRules, prompt_format: PromptFormat) -> None:
        self.pool = pool
        self.rules = rules
        self.prompt_format = prompt_format

    def encode(self, chat: Chat, shapes: Sequence[MediaShape], domain: str) -> NDArray[Any]:
        template_args = self.rules.routing.domains[domain].template_args
        return self.prompt_format.encode(chat.messages, shapes, template_args, chat.tools, chat.runs_tools)

    def encode_lesson(self, lesson: Lesson, media: Sequence[Media], domain: str) -> tuple[NDArray[Any], Completion]:
        """The ids of the lesson's opening, and the episode that follows them."""
        opening_ids = self.encode(lesson.opening, shapes_of(media[: lesson.opening_media_count]), domain)
        template_args = self.rules.routing.domains[domain].template_args
        return opening_ids, encode_episode(lesson, opening_ids, media, self.prompt_format, template_args)

    def start(self, refs: Sequence[RowRef]) -> Pending:
        """Share the rows among the workers."""
        rows_per_task = math.ceil(len(refs) / self.pool.size)
        has_clips = any(ref.clip_shapes for ref in refs)
        if not has_clips:  # A single clip takes long enough to be worth a round trip.
            rows_per_task = max(MIN_ROWS_PER_TASK, rows_per_task)
        pending = []
        for start in range(0, len(refs), rows_per_task):
            task = refs[start : start + rows_per_task]
            pending.append(self.pool.submit(load_rows, task, self.rules, about=_described(task)))
        return pending

    def finish(self, pending: Pending) -> list[Prompt]:
        return [self._prompt(row) for task in pending for row in task.result()]

    def _prompt(self, row: LoadedRow) -> Prompt:
        fields = row.fields
        token_ids = self.encode(row.chat, shapes_of(fields["media"]), fields["domain"])
        if len(token_ids) > self.rules.max_prompt_tokens:
            raise UserError(
                f"{fields['file']}, row {fields['row']}: since the check, an image has changed, and the prompt has "
                f"{len(token_ids)} tokens, above data.max_prompt_tokens ({self.rules.max_prompt_tokens})"
            )
        prompt = Prompt(token_ids=token_ids, messages=tuple(row.chat.messages), tools=row.chat.tools, **fields)
        if row.lesson:
            with suppress(ValueError):  # This is a held-out row, since the check has passed those for training.
                return replace(prompt, demonstration=self._demonstration(prompt, row.lesson))
        return prompt

    def _demonstration(self, prompt: Prompt, lesson: Lesson) -> Group:
        opening_ids, episode = self.encode_lesson(lesson, prompt.media, prompt.domain)
        opening = replace(
            prompt,
            token_ids=opening_ids,
            messages=tuple(lesson.opening.messages),
            media=prompt.media[: lesson.opening_media_count],
        )
        return Group(slot=0, prompt=opening, completions=(episode,))


def _described(refs: Sequence[RowRef]) -> str:
    return "loading " + "; ".join(f"{ref.store.file.name}, row {ref.row}" for ref in refs[:MIN_ROWS_PER_TASK])


def load_rows(refs: Sequence[RowRef], rules: RowRules) -> list[LoadedRow]:
    return [_load_row(ref, rules) for ref in reporting(refs)]


def _load_row(ref: RowRef, rules: RowRules) -> LoadedRow:
    row = ref.store.read(ref.row)
    tag, domain = rules.routing.route(row, ref.given_tag)
    try:
        originals = load_images(row.images)
        token_cap = ref.token_cap if domain.fits_images else 0
        images = [rules.pixels[domain.name].media(image, token_cap) for image in originals]
    except ValueError as error:
        reason = f"an image {error}" if isinstance(error, BadRow) else f"an image has changed: {error}"
        raise UserError(f"{ref.store.file.name}, row {ref.row}: since the check, {reason}") from error
    try:
        clips = [load_clip(clip, shape) for clip, shape in zip(row.clips, ref.clip_shapes, strict=True)]
    except BadRow as error:
        raise UserError(f"{ref.store.file.name}, row {ref.row}: since the check, a video {error}") from error
    chat = domain.chat_for(row)
    fields = {
        "file": ref.store.file.name,
        "row": ref.row,
        "tag": tag,
        "domain": domain.name,
        "media": tuple(chat.in_order(images, clips)),
        "text_prompt": row.text_prompt and tuple(row.text_prompt),
        "ground_truth": row.ground_truth,
        "columns": row.columns,
        "load_images": partial(load_images, row.images),
        "load_videos": partial(load_videos, row.clips, ref.clip_shapes),
    }
    lesson = None
    if rules.taught_turns:
        with suppress(BadRow):  # A held-out row needs no response.
            lesson = lesson_of(row, domain, rules.taught_turns)
    return LoadedRow(chat, lesson, fields)
