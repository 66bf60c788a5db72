"""What `vlrl sft` teaches of a row: its conversation as an episode, with the tokens that it would have in RL."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlrl.data.leftovers import weight_of
from vlrl.data.messages import thought_of
from vlrl.data.problems import BadRow, shown
from vlrl.data.routing import Chat, Domain
from vlrl.data.rows import Row
from vlrl.processing.tool_prompt import REPLY_CLOSING, REPLY_OPENING, with_thought
from vlrl.types import Completion, Content, Media, Message, Turn, split_at_marks

if TYPE_CHECKING:
    from vlrl.processing.prompts import PromptFormat

_WRITTEN_REPLY = re.compile(f"{REPLY_OPENING}(.*?){REPLY_CLOSING}", re.DOTALL)


class Exchange(NamedTuple):
    """One assistant turn, and the messages that come before the next."""

    reply: Message
    weight: float
    answers: list[Message]


class Lesson(NamedTuple):
    opening: Chat
    opening_media_count: int
    exchanges: list[Exchange]


def lesson_of(row: Row[Any], domain: Domain, taught_turns: Literal["all", "last"]) -> Lesson:
    """Divide the row's conversation into the opening, which is the prompt, and the turns that follow it."""
    if not row.reply or not (row.response or "").strip():
        raise BadRow(
            "has no response to learn from; give it a `response` column or a final assistant message, or name "
            "the column: {path: ..., columns: {response: NAME}}"
        )
    # Where a column holds the response, the row has said which part is its prompt.
    usual_weight = 1.0 if row.reply_closes_chat else 0.0
    first_question = next(index for index, message in enumerate(row.messages) if message["role"] == "user")
    opening = row.messages[: first_question + 1]
    exchanges: list[Exchange] = []
    for message in row.messages[first_question + 1 :]:
        if message["role"] == "assistant" and taught_turns == "all":
            weight = _weight(message, usual_weight)
            if exchanges or weight or row.reply_closes_chat:
                exchanges.append(Exchange(message, weight, []))
                continue
        (exchanges[-1].answers if exchanges else opening).append(message)
    exchanges.append(Exchange(row.reply, _weight(row.reply, 1.0), []))

    if not any(exchange.weight for exchange in exchanges):
        raise BadRow("has nothing to learn from, since each of its assistant messages has a weight of 0")
    if _mark_count([exchange.reply for exchange in exchanges[:-1]], row.marks):
        raise BadRow("has an image or a clip in an assistant message, and a model can be taught to write only text")
    while not exchanges[-1].weight:  # What follows the last taught turn cannot change its loss.
        exchanges.pop()
    exchanges[-1].answers.clear()
    return Lesson(domain.chat_for(replace(row, messages=opening)), _mark_count(opening, row.marks), exchanges)


def _mark_count(messages: Sequence[Message], marks: Collection[str]) -> int:
    return sum(message["content"].count(mark) for message in messages for mark in marks)


def _weight(message: Message, usual: float) -> float:
    field, weight = weight_of(message)
    if weight is None:
        return usual
    if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
        raise BadRow(f"a message's `{field}` must be true, false or a number from 0 up, not {shown(weight)}")
    return float(weight)


def written_reply(reply: Message, prompt_format: PromptFormat) -> str:
    """An assistant message as the model would write it, with any tool calls in its chat template's form."""
    text = prompt_format.template.reply_text(reply) if reply.get("tool_calls") else reply["content"]
    return with_thought(thought_of(reply), text)


def encode_episode(
    lesson: Lesson,
    opening_ids: NDArray[Any],
    media: Sequence[Media],
    prompt_format: PromptFormat,
    template_args: Mapping[str, Any],
) -> Completion:
    """All that follows the opening. `media` are the row's. A turn of weight 0 carries no loss, like a reply."""
    later_media = media[lesson.opening_media_count :]
    unplaced_media = iter(later_media)
    marks = {item.shape.mark for item in media}
    pieces: list[tuple[NDArray[Any], float]] = []  # Each is some ids, and their weight.
    turns = []
    before = opening_ids
    for exchange in lesson.exchanges:
        text = written_reply(exchange.reply, prompt_format)
        written = prompt_format.encode_response(before, text)
        pieces.append((written, exchange.weight))
        observation = "\n".join(answer["content"] for answer in exchange.answers)
        media_count = _mark_count(exchange.answers, marks)
        turns.append(Turn(text=text, observation=observation or None, image_count=media_count))
        if exchange is not lesson.exchanges[-1]:
            answers = [(role, _parts(content, marks, unplaced_media)) for role, content in _answers(exchange.answers)]
            before = prompt_format.between_turns(answers, int(written[-1]), template_args)
            pieces.append((before, 0.0))

    weights = np.concatenate([np.full(len(ids), weight, np.float32) for ids, weight in pieces])
    edges = np.flatnonzero(np.diff(weights == 0, prepend=False, append=False)).reshape(-1, 2)
    taught = weights[weights > 0]
    untaught_spans = tuple(range(start, stop) for start, stop in edges.tolist())
    placed_count = sum(turn.image_count for turn in turns)
    return Completion(
        token_ids=np.concatenate([ids for ids, _ in pieces]),
        logprobs=np.zeros_like(taught),
        finish_reason="stop",
        replies=untaught_spans,
        media=tuple(later_media[:placed_count]),
        turns=tuple(turns),
        token_weights=None if (taught == 1).all() else taught,
    )


def _answers(messages: Sequence[Message]) -> Iterator[tuple[str, str]]:
    """Each message's role and content. Some data sets write tools' replies out in a user message, tags and all."""
    for message in messages:
        content = message["content"]
        replies = _WRITTEN_REPLY.findall(content)
        if message["role"] == "user" and replies and not _WRITTEN_REPLY.sub("", content).strip():
            yield from (("tool", reply) for reply in replies)
        else:
            yield message["role"], content


def _parts(content: str, marks: Collection[str], media: Iterator[Media]) -> Content:
    parts: list[str | Media] = []
    texts, _ = split_at_marks(content, marks)
    for index, text in enumerate(texts):
        if index:
            parts.append(next(media))
        if text:
            parts.append(text)
    return parts
