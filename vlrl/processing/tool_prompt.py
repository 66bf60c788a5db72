"""How tools, calls and replies are put to a model whose chat template knows none of them, such as Qwen2.5-VL."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from vlrl.types import IMAGE_MARK, Message

# The tags are those that Qwen's models were trained on, and that their later templates write.
REPLY_OPENING = "<tool_response>\n"
REPLY_CLOSING = "\n</tool_response>"
_SECTION = """\
# Tools

You can call these tools before you answer:
<tools>
{schemas}
</tools>

To call one, write its name and arguments as JSON, and end your turn:
<tool_call>
{{"name": <function-name>, "arguments": <args-json-object>}}
</tool_call>"""


def lists_tools(messages: Sequence[Message]) -> bool:
    """Whether the system prompt has a section for tools already, as DeepEyes' rows do."""
    return any(message["role"] == "system" and "<tools>" in message["content"] for message in messages)


def with_tool_section(messages: Sequence[Message], schemas: Sequence[Mapping[str, Any]]) -> list[Message]:
    section = _SECTION.format(schemas="\n".join(map(_as_json, schemas)))
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": section}, *messages]
    return [{"role": "system", "content": f"{messages[0]['content']}\n\n{section}"}, *messages[1:]]


def _as_json(value: Any) -> str:
    """The escape leaves the JSON's meaning as it is, and keeps its text from being taken for an image's mark."""
    return json.dumps(value, ensure_ascii=False, default=str).replace(IMAGE_MARK, "\\u003cimage>")


def text_with_calls(message: Message) -> str:
    """A message's content followed by its tool calls, as a model writes them in an episode."""
    if "tool_calls" not in message:
        return message["content"]
    calls = [f"<tool_call>\n{_as_json(call['function'])}\n</tool_call>" for call in message["tool_calls"]]
    return "\n".join(filter(None, [message["content"], *calls]))


def with_thought(thought: str, text: str) -> str:
    """A reply as a thinking model writes it."""
    if not thought.strip() or "</think>" in text:
        return text
    return f"<think>\n{thought.strip()}\n</think>\n\n{text.lstrip()}"


def as_episode_turns(messages: Sequence[Message]) -> list[Message]:
    """Write the calls into their messages' text, and each run of tool replies into one user turn."""
    turns: list[Message] = []
    follows_reply = False
    for message in messages:
        if message["role"] == "tool":
            reply = REPLY_OPENING + message["content"] + REPLY_CLOSING
            if follows_reply:
                turns[-1]["content"] += "\n" + reply
            else:
                turns.append({"role": "user", "content": reply})
        else:
            fields = {name: value for name, value in message.items() if name != "tool_calls"}
            turns.append(fields | {"content": text_with_calls(message)})
        follows_reply = message["role"] == "tool"
    return turns
