"""From a row in any supported layout to one shape."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from vlrl.config.sections.data import Columns
from vlrl.data import leftovers as rules
from vlrl.data.leftovers import Leftovers, Scope, Shown
from vlrl.data.media import read_image
from vlrl.data.messages import (
    Conversation,
    as_written,
    conversation_in,
    is_chat,
    is_prefill,
    read_conversation,
    read_history,
    thought_of,
)
from vlrl.data.option_columns import is_answered_by, option_columns, options_in
from vlrl.data.problems import BadRow, shown
from vlrl.data.record import DEFAULT_COLUMNS, SEED_COLUMN, Cell, Record, column_names
from vlrl.data.row_media import place_marks, take_media
from vlrl.data.template import render, template_columns
from vlrl.data.videos import ClipSource, read_clip, unread_keys
from vlrl.grading.options import column_options, unshown_options
from vlrl.processing.tool_prompt import text_with_calls, with_thought
from vlrl.system.literals import read_literal
from vlrl.types import IMAGE_MARK, VIDEO_MARK, Message

_OTHER_TRUTHS = ("target", "label", "gt", "gold", "reference", "final_answer", "answers")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|VALUE!|REF!|DIV/0!|NAME\?|NUM!|NULL!|SPILL!|CALC!)")
_NO_PROMPT = Cell("", "")
EMPTY_PROMPT = "the prompt is empty: it has no user message with text or an image"
FileT = TypeVar("FileT")


@dataclass(frozen=True)
class Row(Generic[FileT]):
    """A data row with its columns recognised."""

    messages: list[Message]
    images: list[FileT]
    clips: list[ClipSource[FileT]]
    ground_truth: Any
    tag: str | None
    columns: dict[str, Any]
    """All columns but the prompt and the images, for the rewards."""
    text_prompt: tuple[str, str] | None
    """The prompt's column and its text, unless the prompt is a list of messages."""
    response: str | None
    reply: Message | None
    """The response as a message, with its tool calls, its thought and its weight."""
    reply_closes_chat: bool
    """Whether the reply was the last message of the prompt's conversation, and not a column of its own."""
    has_prompt: bool
    """A row that has only a `seed` leaves the prompt to its environment."""
    has_question: bool
    """Whether a user message has text, an image or a clip."""
    option_lines: str
    """The lettered options that the question does not list itself."""
    tools: list[dict[str, Any]]
    """The JSON schemas of the row's own tools."""
    unused: list[str]
    """The names of the columns and fields that nothing reads."""
    objections: dict[str, Scope]
    """A message for each of those that could change the result, and in which runs it could."""

    @property
    def files(self) -> list[FileT]:
        """The files of its images and of its clips."""
        return self.images + [file for clip in self.clips for file in clip.files]

    @property
    def marks(self) -> list[str]:
        """The marks that stand for media in its messages. Any other is plain text."""
        marks = []
        if self.images:
            marks.append(IMAGE_MARK)
        if self.clips:
            marks.append(VIDEO_MARK)
        return marks


def parse_row(values: Any, columns: Columns, template: str | None = None) -> Row[bytes | str]:
    """Read a row. Each image and video comes out as its encoded bytes or its path."""
    if isinstance(values, BadRow):
        raise values
    if not isinstance(values, dict):
        raise BadRow(f"a row must be an object with named fields, not {shown(values)}")
    record = Record(values, columns)
    leftovers = Leftovers(columns.unused)

    prompt = _take_prompt(record, template)
    conversation = read_conversation(prompt.value)
    messages = conversation.messages
    closing_reply = _pop_reply(messages, leftovers)
    _add_earlier_turns(record, messages)
    media = take_media(record, conversation)
    has_text = any(map(str.strip, _questions(messages)))
    _add_context(record, messages, is_templated=bool(template))
    place_marks(messages, media)

    ground_truth = _take_truth(record, closing_reply, leftovers)
    reply = _take_reply(record, closing_reply)
    response = with_thought(thought_of(reply), text_with_calls(reply)) if reply else None
    tag = _take_tag(record)
    tools = _take_tools(record)
    reward_columns = record.without([prompt.name, *column_names(columns, "images"), *media.embedded_columns])
    option_lines = _take_options(record, reward_columns, messages, ground_truth, leftovers)

    shown_messages = [*messages, {"role": "options", "content": option_lines}]
    seen = Shown(shown_messages, media.images, media.image_columns, response, media.clips)
    _examine_leftovers(record, conversation, seen, leftovers, has_chosen_prompt=bool(template or columns.prompt))
    rules.examine_messages([*messages, reply] if reply else messages, seen, leftovers)
    text_prompt = (prompt.name or "prompt", prompt.value) if isinstance(prompt.value, str) else None
    return Row(
        messages=messages,
        images=[read_image(image, index) for index, image in enumerate(media.images)],
        clips=[read_clip(clip, index) for index, clip in enumerate(media.clips)],
        ground_truth=ground_truth,
        tag=tag,
        columns=reward_columns,
        text_prompt=text_prompt,
        response=response,
        reply=reply,
        reply_closes_chat=reply is not None and reply is closing_reply,
        has_prompt=prompt is not _NO_PROMPT,
        has_question=has_text or bool(media.images or media.clips),
        option_lines=option_lines,
        tools=tools,
        unused=list(dict.fromkeys(leftovers.names)),
        objections=leftovers.objections,
    )


def _examine_leftovers(
    record: Record, conversation: Conversation, seen: Shown, leftovers: Leftovers, has_chosen_prompt: bool
) -> None:
    record.mark_read("split", "env_name")  # These choose the row's split, and whether it gets its domain's tools.
    unread = record.unread()
    image_settings = {key: value for image in seen.images for key, value in _settings_of(image).items()}
    clip_settings = {key: value for clip in seen.clips for key, value in unread_keys(clip).items()}
    rules.examine_columns(conversation.unread | image_settings | clip_settings | unread, seen, leftovers)
    rules.examine_marks(record.values, seen, leftovers)
    if not has_chosen_prompt:
        for name in DEFAULT_COLUMNS["prompt"]:
            if name in unread:
                rules.examine_rival_prompt(name, _text_or_chat(unread[name]), seen, leftovers)


def _text_or_chat(value: Any) -> Any:
    """Parse messages that are stored as text, and leave alone any text that cannot be parsed."""
    try:
        return as_written(value)
    except BadRow:
        return value


def _settings_of(image: Any) -> dict[str, Any]:
    """The keys of an image's mapping besides the image itself, such as Qwen's `max_pixels`."""
    if not isinstance(image, dict):
        return {}
    own_keys = ("bytes", "path", "image", "url", "type")
    return {key: value for key, value in image.items() if key not in own_keys and value is not None}


def _take_prompt(record: Record, template: str | None) -> Cell:
    if template:
        names = template_columns(template)
        for name in names:
            _refuse_spreadsheet_error(Cell(name, record.values.get(name)))
        read_columns = record.values if "row" in names else names  # Through `row`, a template can read any column.
        record.mark_read(*read_columns)
        return Cell("", as_written(render(template, record.values)))
    cell = record.take("prompt")
    name, prompt = cell
    if prompt is None and SEED_COLUMN in record.values:
        return _NO_PROMPT
    if prompt is None:
        raise BadRow(f"no prompt in {' or '.join(column_names(record.columns, 'prompt'))}")
    _refuse_spreadsheet_error(cell)
    if name == "messages" and isinstance(prompt, str) and prompt.lstrip().startswith("[{"):
        prompt = conversation_in(prompt)
    return Cell(name, as_written(prompt))


def _refuse_spreadsheet_error(cell: Cell) -> None:
    if isinstance(cell.value, str) and _SPREADSHEET_ERROR.fullmatch(cell.value):
        raise BadRow(f"its {cell.name} is the spreadsheet error {cell.value}")


def _pop_reply(messages: list[Message], leftovers: Leftovers) -> Message | None:
    """Remove a closing assistant message, which the model must not see, and return it if it is a whole reply."""
    if messages[-1]["role"] != "assistant":
        return None
    reply = messages.pop()
    if messages and messages[-1]["role"] == "assistant":
        raise BadRow("ends with two assistant messages, so its reply is unclear; join them into one")
    if not is_prefill(reply):
        return reply
    if not leftovers.is_settled("prefill"):
        raise BadRow(
            "its last assistant message looks like a prefill, and vlrl cannot make the model go on from one; to ask "
            "the question without it, set columns: {unused: [prefill]}"
        )
    return None


def _add_earlier_turns(record: Record, messages: list[Message]) -> None:
    """Put the `history` column after any system message, and the `system` column first."""
    history = record.peek("history")
    earlier_turns = read_history(history.value)
    questions = sum(message["role"] == "user" for message in messages)
    if earlier_turns is not None and questions == 1:  # With several, the prompt has its history already.
        record.mark_read(history.name)
        start = 1 if messages[0]["role"] == "system" else 0
        messages[start:start] = earlier_turns
    elif record.columns.history and history.value:
        raise BadRow(f"its {history.name} must be messages, or pairs of a question and a reply, before one question")

    system = record.peek("system")
    if isinstance(system.value, str) and messages and messages[0]["role"] != "system":
        record.mark_read(system.name)
        if system.value.strip():
            messages.insert(0, {"role": "system", "content": system.value})


def _questions(messages: list[Message]) -> list[str]:
    questions = [message["content"] for message in messages if message["role"] == "user"]
    if not questions:
        raise BadRow(EMPTY_PROMPT)
    return questions


def _add_context(record: Record, messages: list[Message], is_templated: bool) -> None:
    cells = record.take_all("context")
    is_vlmevalkit = record.values.keys() >= {"index", "question", "hint"}
    if is_vlmevalkit and not (cells or is_templated or "hint" in record.columns.unused):
        record.mark_read("hint")
        cells = [Cell("hint", record.values["hint"])]
    question = next(message for message in reversed(messages) if message["role"] == "user")
    for cell in reversed(cells):
        text = _context_text(cell.value)
        if text:
            question["content"] = f"{text}\n\n{question['content']}"


def _context_text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value).strip()


def _take_truth(record: Record, closing_reply: Message | None, leftovers: Leftovers) -> Any:
    cell = record.take("ground_truth")
    _refuse_spreadsheet_error(cell)
    if isinstance(cell.value, float) and math.isnan(cell.value):
        raise BadRow(f"its {cell.name} is NaN, which is how pandas writes a missing value")
    if cell.value is not None or not closing_reply:
        return cell.value
    truth = text_with_calls(closing_reply)
    for name in _OTHER_TRUTHS:
        rival = record.values.get(name)
        if rival is not None and str(rival).strip() != truth.strip():
            problem = f"its truth is the last assistant message, and not the column {name}"
            leftovers.object_to(name, problem, f"for the column, set columns: {{ground_truth: {name}}}", "rewards")
    weight_field, weight = rules.weight_of(closing_reply)
    if weight == 0:
        problem = f"its truth is the last assistant message, whose {weight_field} says that it should not be learned"
        leftovers.object_to(weight_field, problem, "remove that turn", "rewards")
    return truth


def _take_reply(record: Record, closing_reply: Message | None) -> Message | None:
    """The reference reply, from the response column or else the end of the conversation."""
    value = record.take("response").value
    if value is None:
        return closing_reply
    reply = _only_reply(_text_or_chat(value))
    if not reply and isinstance(value, str | int | float):
        return {"role": "assistant", "content": str(value)}
    return reply


def _only_reply(chat: Any) -> Message | None:
    if not is_chat(chat):
        return None
    try:
        messages = read_conversation(chat).messages
    except BadRow:  # Only `vlrl sft` needs a response, and it refuses a row that has none.
        return None
    if len(messages) == 1 and messages[0]["role"] == "assistant":
        return messages[0]
    return None


def _take_tag(record: Record) -> str | None:
    tag = record.take("tag").value
    if isinstance(tag, dict | list | bytes):
        raise BadRow(f"the tag must be text, not {shown(tag)}")
    if tag is None:
        return None
    return str(tag).strip() or None


def _take_tools(record: Record) -> list[dict[str, Any]]:
    """The row's tools, if they are JSON schemas. A column that holds anything else stays unread."""
    cell = record.peek("tools")
    if cell.value is None:
        return []
    listed = read_literal(cell.value) if isinstance(cell.value, str) else cell.value
    if isinstance(listed, dict):
        listed = [listed]
    if isinstance(listed, list):
        tools = [read_literal(tool) if isinstance(tool, str) else tool for tool in listed]
        if all(map(tool_name, tools)):
            record.mark_read(cell.name)
            return tools
    if record.columns.tools and cell.value:
        raise BadRow(f"its {cell.name} must be a list of JSON schemas that each have a name, not {shown(cell.value)}")
    return []


def tool_name(schema: Any) -> str | None:
    """The name in a tool's JSON schema, which may be wrapped in `function` as OpenAI's are."""
    if not isinstance(schema, dict):
        return None
    function = schema.get("function") or schema
    if not isinstance(function, dict):
        return None
    name = function.get("name")
    return name if isinstance(name, str) else None


def _take_options(
    record: Record, reward_columns: dict[str, Any], messages: list[Message], truth: Any, leftovers: Leftovers
) -> str:
    """Return the lines of options to add to the question. The rewards find the options among their columns."""
    if record.columns.options:
        cells = record.take_all("options")
        value = cells[0].value if len(cells) == 1 else options_in(dict(cells))
        reward_columns["options"] = value
        if value not in (None, "", [], "[]") and not column_options({"options": value}):
            raise BadRow(f"its options must be a list of 2 to 26 texts, not {shown(value)}")
        return unshown_options({"options": value}, messages)

    for name in column_names(record.columns, "options"):
        if name not in record.values:
            continue
        listed = {name: record.values[name]}
        if column_options(listed):
            record.mark_read(name)
            return unshown_options(listed, messages)
        if isinstance(listed[name], list) and len(listed[name]) == 1:  # With one option, there is nothing to choose.
            record.mark_read(name)

    options = _options_by_column(record, truth, leftovers)
    if not options:
        return ""
    reward_columns["options"] = options
    return unshown_options({"options": options}, messages)


def _options_by_column(record: Record, truth: Any, leftovers: Leftovers) -> list[str]:
    """Read a run of columns such as A to D. Listing the first of them as unused leaves out the whole run."""
    unread = record.unread()
    names = option_columns(tuple(unread))
    if not names:
        return []
    record.mark_read(*names)
    cells = {name: unread[name] for name in names}
    if all(value is None for value in cells.values()):
        return []
    is_named_for_options = len(names[0]) > 1 or names[0].isupper()
    are_options = is_named_for_options if truth is None else is_answered_by(cells, truth)
    if are_options and not leftovers.is_settled(names[0]):
        return options_in(cells)
    leftovers.names += names
    if is_named_for_options:
        listed = ", ".join(names)
        problem = f"the columns {listed} look like options, but the truth is not the letter or the text of one"
        leftovers.object_to(names[0], problem, f"to show them, set columns: {{options: [{listed}]}}", "always")
    return []
