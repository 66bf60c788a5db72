"""A model's chat template, and what it can do. That is found by rendering small chats, since no file declares it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import jinja2

from vlrl.processing.tool_prompt import text_with_calls
from vlrl.types import VIDEO_MARK, Message

SAMPLE_REPLY = "vlrl's reply"
_SAMPLE_TOOL = "vlrl_tool"


class ChatTemplate:
    def __init__(self, tokenizer: Any, takes_parts: bool) -> None:
        """A vision model's template takes each message's content as a list of parts, and a text model's as text."""
        self._tokenizer = tokenizer
        self._takes_parts = takes_parts
        self.sample_turns = [self._message("user", "Hello"), self._message("assistant", SAMPLE_REPLY)]

    def render(self, conversation: Sequence[Mapping[str, Any]], template_args: Mapping[str, Any]) -> str:
        """The text of a prompt, up to the start of the model's reply. Raises ValueError if the template refuses it."""
        try:
            return self._tokenizer.apply_chat_template(
                conversation, tokenize=False, add_generation_prompt=True, **template_args
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses these messages: {error}") from error

    def content(self, pieces: Sequence[str], marks: Sequence[str] = ()) -> str | list[dict[str, str]]:
        """A message's content. Between each two pieces of text stands an image, unless `marks` says it is a clip."""
        if not self._takes_parts:
            return pieces[0]
        parts = []
        for index, piece in enumerate(pieces):
            if index:
                is_clip = index <= len(marks) and marks[index - 1] == VIDEO_MARK
                parts.append({"type": "video" if is_clip else "image"})
            if piece:
                parts.append({"type": "text", "text": piece})
        return parts or [{"type": "text", "text": ""}]

    @cached_property
    def sample_chat(self) -> str:
        """What the template makes of one question and SAMPLE_REPLY. It is empty if the template refuses them."""
        return self._try(self.sample_turns)

    @cached_property
    def tool_section(self) -> str:
        """A prompt in which the template lists a tool. It is empty if the template has no section for tools."""
        tool = {"name": _SAMPLE_TOOL, "description": "", "parameters": {"type": "object", "properties": {}}}
        text = self._try(self.sample_turns[:1], tools=[{"type": "function", "function": tool}])
        return text if _SAMPLE_TOOL in text else ""

    @cached_property
    def writes_calls(self) -> bool:
        """Whether the template writes out a message's `tool_calls`, in which case it knows tools' replies too."""
        call = {"type": "function", "id": "a" * 9, "function": {"name": _SAMPLE_TOOL, "arguments": {}}}
        return _SAMPLE_TOOL in self._try([self.sample_turns[0], {**self.sample_turns[1], "tool_calls": [call]}])

    def reply_text(self, message: Message) -> str:
        """An assistant's message and its tool calls, as this template has the model write them."""
        if not self.writes_calls:
            return text_with_calls(message)
        reply = {"role": "assistant", "content": message["content"], "tool_calls": message["tool_calls"]}
        chat = self._try([self.sample_turns[0], reply])
        before, _, after = self.sample_chat.partition(SAMPLE_REPLY)
        if not chat.startswith(before):
            return text_with_calls(message)
        return chat.removeprefix(before).removesuffix(after)

    def _message(self, role: str, text: str) -> dict[str, Any]:
        return {"role": role, "content": self.content([text])}

    def _try(self, conversation: Sequence[Mapping[str, Any]], **template_args: Any) -> str:
        try:
            return self._tokenizer.apply_chat_template(conversation, tokenize=False, **template_args)
        except (jinja2.TemplateError, TypeError):
            return ""
