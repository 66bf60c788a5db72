"""How tools are put to a model whose chat template has no section for them, such as Qwen2.5-VL."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from vlrl.types import IMAGE_MARK, Message

# The tags are those that Qwen's models were trained on, and that their later templates write.
REPLY_OPENING, REPLY_CLOSING = "<tool_response>\n", "\n</tool_response>"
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
    lines = "\n".join(json.dumps(schema, ensure_ascii=False) for schema in schemas)
    section = _SECTION.format(schemas=lines.replace(IMAGE_MARK, "\\u003cimage>"))  # the same JSON, and no image mark
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": section}, *messages]
    return [{"role": "system", "content": f"{messages[0]['content']}\n\n{section}"}, *messages[1:]]
