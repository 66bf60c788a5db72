"""From a prompt in any of its usual forms to a list of messages.

A message keeps all of its fields, so that the model's chat template gets it whole. Only its content is changed: it
becomes text, with a mark in the place of each image and clip.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from vlrl.data.problems import BadRow, shown
from vlrl.system.literals import read_literal
from vlrl.types import IMAGE_MARK, VIDEO_MARK, Message

ROLES = ("system", "developer", "user", "assistant", "tool")
THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
_CALL = "tool_call"  # Some formats give each call a message of its own, under this role.
_ROLE_NAMES = {
    **{role: role for role in ROLES},
    "human": "user",
    **dict.fromkeys(("gpt", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "tool_result"), "tool"),
    "ipython": "tool",
    **dict.fromkeys(("tool_call", "function_call"), _CALL),
}
_REWRITTEN_FIELDS = ("role", "from", "content", "value", "tool_calls", "function_call")
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_VIDEO_PARTS = ("video", "video_url")
_VIDEO_KEYS = ("video", "video_url", "path", "url")
_IMAGE_KEYS = ("image", "image_url", "path", "url", "base64")

_SPEAKER = re.compile(rf"""\\?["'](?:role|from)\\?["']\s*:\s*\\?["'](?:{"|".join(_ROLE_NAMES)})\\?["']""", re.I)
_PARTS_START = re.compile(r"""\[\s*\{\s*["']type["']\s*:\s*["'](?:text|image|image_url|video|audio)["']""")
_MESSAGES_START = re.compile(r'"?(\[\s*)?"?\{')
_CHATML_TURN = re.compile(rf"\s*<\|im_start\|>({'|'.join(ROLES)})\n(.*?)<\|im_end\|>", re.DOTALL)
_CHATML_IMAGE = re.compile(r"<\|vision_start\|>(?:<\|image_pad\|>)+<\|vision_end\|>")
_CHATML_VIDEO = re.compile(r"<\|vision_start\|>(?:<\|video_pad\|>)+<\|vision_end\|>")
_LEAD_IN = re.compile(r"([^\W\d]:|\\boxed\{|```json|step by step\W?)\s*$", re.IGNORECASE)


@dataclass
class Conversation:
    """A prompt's messages, and what came with them."""

    messages: list[Message] = field(default_factory=list)
    images: list[Any] = field(default_factory=list)
    """The images that the messages' parts carry, in order."""
    clips: list[Any] = field(default_factory=list)
    """The parts that carry a clip, whole, since they may have settings for it."""
    unread: dict[str, Any] = field(default_factory=dict)
    """The other keys of the parts, and of a mapping that held the messages."""


def as_written(prompt: Any) -> Any:
    """Parse text that holds a conversation as JSON, as a Python literal or in ChatML. Other text stays as it is."""
    if not isinstance(prompt, str):
        return prompt
    text = prompt.strip()
    if text.startswith("<|im_start|>"):
        return _from_chatml(text) or prompt
    parts = _parts_in(text)
    if parts:
        return [{"role": "user", "content": parts}]
    if _MESSAGES_START.match(text) and text.endswith(("]", "}", ']"', '}"')) and _SPEAKER.search(text):
        return as_written(conversation_in(text))
    return prompt


def conversation_in(text: str) -> Any:
    value = read_literal(text, numpy_lists=True)
    if value is None:
        raise BadRow(f"the messages are text that is not valid JSON: {shown(text)}")
    return value


def _parts_in(text: str) -> list[Any] | None:
    """The content parts that this text spells out, if it does."""
    parts = read_literal(text, numpy_lists=True) if _PARTS_START.match(text) else None
    return parts if isinstance(parts, list) else None


def _from_chatml(text: str) -> list[Message]:
    turns: list[Message] = []
    position = 0
    while turn := _CHATML_TURN.match(text, position):
        content = _CHATML_VIDEO.sub(VIDEO_MARK, _CHATML_IMAGE.sub(IMAGE_MARK, turn[2]))
        turns.append({"role": turn[1], "content": content})
        position = turn.end()
    opening, _, begun_reply = text[position:].strip().partition("\n")
    if opening not in ("", "<|im_start|>assistant"):
        return []
    if turns and begun_reply:
        turns.append({"role": "assistant", "content": begun_reply})
    return turns


def is_chat(value: Any) -> bool:
    """Whether the value is a message, or a list of them."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and _role(first) is not None


def read_conversation(prompt: Any) -> Conversation:
    if isinstance(prompt, str):
        return Conversation([{"role": "user", "content": prompt}])
    conversation = Conversation()
    if isinstance(prompt, dict):
        prompt = _messages_in_mapping(prompt, conversation)
    if not isinstance(prompt, list) or not prompt:
        raise BadRow(f"the prompt must be text or a list of messages, not {shown(prompt)}")
    for written in prompt:
        _add_message(written, conversation)
    return conversation


def _messages_in_mapping(prompt: dict[str, Any], conversation: Conversation) -> Any:
    if prompt.keys() & {"role", "from"} and all(isinstance(values, list) for values in prompt.values()):
        # `datasets` once stored a list of objects as an object of lists.
        return [dict(zip(prompt, values, strict=True)) for values in zip(*prompt.values(), strict=False)]
    for key in ("messages", "conversations"):
        if prompt.get(key):
            conversation.unread |= {name: value for name, value in prompt.items() if name != key}
            return prompt[key]
    return [prompt]


def _role(fields: dict[str, Any]) -> str | None:
    return _ROLE_NAMES.get(str(fields.get("role") or fields.get("from")).lower())


def _add_message(written: Any, conversation: Conversation) -> None:
    fields = read_literal(written) if isinstance(written, str) else written
    role = _role(fields) if isinstance(fields, dict) else None
    if not role:
        raise BadRow(
            f"a message needs `content` and a `role` ({', '.join(ROLES)}), or `value` and `from` (human, gpt); "
            f"found {shown(written)}"
        )
    content = fields.get("value") if fields.get("content") is None else fields["content"]
    # Parquet gives each message the fields of all the others, as nulls.
    others = {key: value for key, value in fields.items() if key not in _REWRITTEN_FIELDS and value is not None}
    messages = conversation.messages
    if role == _CALL:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        messages[-1].update(others)
        messages[-1].setdefault("tool_calls", []).extend(_calls(content))
        return

    calls = _calls(fields.get("tool_calls") or fields.get("function_call") or [])
    if calls:
        others["tool_calls"] = calls
    if content is None and (calls or thought_of(others)):
        content = ""
    if role == "tool" and not _is_content(content):
        content = json.dumps(content, ensure_ascii=False, default=str)  # An episode shows a tool's data in this way.
    if role == "user" and isinstance(content, str):  # A reply that looks like parts may be a page's layout.
        content = _parts_in(content) or content
    messages.append({"role": role, "content": _text(content, conversation), **others})


def _calls(written: Any) -> list[dict[str, Any]]:
    calls = read_literal(written) if isinstance(written, str) else written
    if not isinstance(calls, list):
        calls = [calls or written]
    return [_call(call) for call in calls]


def _call(call: Any) -> dict[str, Any]:
    """Bring a tool call into the form that chat templates take, whose arguments are a mapping."""
    fields = call if isinstance(call, dict) else {}
    function = fields.get("function") or fields
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"each of a message's `tool_calls` needs a function's `name`; found {shown(call)}")
    written = function.get("arguments") or function.get("parameters") or function.get("args") or {}
    arguments = read_literal(written) if isinstance(written, str) else written
    if not isinstance(arguments, dict):
        raise BadRow(f"a tool call's `arguments` must be a JSON object, not {shown(written)}")
    whole = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    if fields.get("id"):
        whole["id"] = fields["id"]
    return whole


def _is_content(value: Any) -> bool:
    parts = value if isinstance(value, list) else [value]
    return all(isinstance(part, str) or _part_kind(part) for part in parts)


def _part_kind(part: Any) -> str | None:
    if not isinstance(part, dict):
        return None
    kind = part.get("type")
    if kind is None:  # Qwen-VL's parts have one key and no type.
        given = [key for key, value in part.items() if value is not None]
        kind = given[0] if len(given) == 1 else None
    return kind if kind in (*_TEXT_PARTS, *_IMAGE_PARTS, *_VIDEO_PARTS, "audio", "input_audio") else None


def _text(content: Any, conversation: Conversation) -> str:
    parts = content if isinstance(content, list) else [content]
    return "".join(_part_text(part, conversation) for part in parts)


def _part_text(part: Any, conversation: Conversation) -> str:
    """Return the text that stands for one part of a message, and add any media that it carries to the conversation."""
    if isinstance(part, str):
        return part
    kind = _part_kind(part)
    if kind in _TEXT_PARTS and isinstance(part.get("text"), str):
        text = part["text"]
        read_keys = ["type", "text"]
    elif kind in _IMAGE_PARTS:
        text = IMAGE_MARK
        image_keys = [key for key in _IMAGE_KEYS if part.get(key)][:1]
        conversation.images.extend(part[key] for key in image_keys)
        read_keys = ["type", *image_keys]
    elif kind in _VIDEO_PARTS and any(part.get(key) for key in _VIDEO_KEYS):
        conversation.clips.append(part)
        return VIDEO_MARK
    elif kind in _VIDEO_PARTS:
        text = VIDEO_MARK
        read_keys = ["type"]
    else:
        raise BadRow(f"a message's content must be text, or text, image and video parts; found {shown(part)}")
    conversation.unread |= {key: value for key, value in part.items() if key not in read_keys and value is not None}
    return text


def read_history(history: Any) -> list[Message] | None:
    """Read earlier turns, given as messages or as pairs of a question and its reply. Return None for anything else."""
    if isinstance(history, str):
        history = read_literal(history, numpy_lists=True)
    if not isinstance(history, list):
        return None
    if is_chat(history):
        conversation = read_conversation(history)
        return None if conversation.images or conversation.clips else conversation.messages
    messages: list[Message] = []
    for pair in history:
        if not isinstance(pair, list | tuple) or list(map(type, pair)) != [str, str]:
            return None
        messages.append({"role": "user", "content": pair[0]})
        messages.append({"role": "assistant", "content": pair[1]})
    return messages


def thought_of(message: Message) -> str:
    """The reasoning that a message keeps apart from its content, if any."""
    thoughts = (message.get(name) for name in THOUGHT_FIELDS)
    return next((thought for thought in thoughts if thought and isinstance(thought, str)), "")


def is_prefill(message: Message) -> bool:
    """Whether an assistant's message is only the start of a reply, for the model to go on from."""
    if message.get("tool_calls"):
        return False
    text = message["content"]
    has_open_tag = any(text.count(f"<{tag}>") > text.count(f"</{tag}>") for tag in ("think", "answer", "reasoning"))
    return has_open_tag or bool(_LEAD_IN.search(text[-40:]))
