"""The one place that deals with whatever a row holds and the reader did not use.

Every leftover is listed by `vlrl check`. One that looks meant for the model also raises an objection, which stops the
run until the source's `columns` maps it or lists it under `unused`.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import PurePosixPath
from typing import Any, Literal

from vlrl.data.media import listed_images, media_kind
from vlrl.data.messages import THOUGHT_FIELDS
from vlrl.types import IMAGE_MARK, VIDEO_MARK, Message

Scope = Literal["always", "prompts", "rewards", "responses"]
"""When an objection holds: always, where a model is prompted (so not in `vlrl score`), where rewards read the truth,
or where `vlrl sft` teaches the response."""

WEIGHT_FIELDS = ("weight", "loss", "loss_mask", "loss_scale", "loss_weight", "train", "trainable", "training")
_MESSAGE_FIELDS = ("role", "content", "tool_calls", "tool_call_id", "name", *THOUGHT_FIELDS)

# These match a column's name, once it is in lower case with underscores between its words.
_FOR_REWARDS = re.compile(
    r"(^|_)(reward|judge|grader|rubric|gt|gold|truth|target|expected|answer|solution|label|test|mask|seg|segmentation"
    r"|depth|has|is|num)s?(_|$)"
)
_FILE_LABEL = re.compile(
    r"(^|_)(id|uid|key|name|filename|file|path|url|link|source|src|orig\w*|raw|meta\w*|info)s?(_|$)"
)
_FURTHER_IMAGE = re.compile(r"\d|(^|_)(b|second|other|extra|left|right|before|after|ref|reference)(_|$)")
_IMAGE = re.compile(r"(image|img|photo|picture|screenshot|figure)s?(_?\d+|_(path|file|name|url|id|bytes|base64)s?)?")
_VIDEO_OR_AUDIO = re.compile(r"(?P<kind>video|audio)s?(_?\d+|_(path|file|url|frame|bytes)s?)?")
_OPTIONS = re.compile(
    r"(\w+_)?(options|choices)(_\w+)?|(option|choice|distractor|ending)s?_?([a-z]|\d+|list)|candidates|endings"
    r"|alternatives|distractors|(incorrect|wrong|candidate|possible)_answers?(_?\d)?|选项"
)
_CONTEXT = re.compile(
    r"(\w+_)?(context|hint|passage|instruction)s?(_text|_?\d)?|(user_)?inputs?(_text)?|system(_prompt|_message)?"
    r"|pre_?prompt|post_?prompt|(prompt|question)_(prefix|suffix)"
)
_LONG_CONTEXT = re.compile(r"(table|document|doc|article|story|background|paragraph|premise|scenario)s?(_text)?")
_EARLIER_TURNS = re.compile(r"(\w+_)?history|(previous|prior|earlier)_\w+|dialog(ue)?|turns|few_?shots?(_examples)?")
_TOOLS = re.compile(r"(available_)?(tools|functions)|tool_(schemas|definitions|list)")
_SETTING = re.compile(
    r"(sample|loss)_(weight|scale|mask)|chat_template_kwargs|enable_thinking|(min|max)_pixels|resized_(width|height)"
    r"|raw_fps"
)
_THOUGHT = re.compile(r"reasoning(_content)?|think(ing)?|thoughts?|cot|chain_of_thought")

_MEDIA_MARK = re.compile(r"\A\s*(<(?:video|audio)>)|(<(?:video|audio)>)\s*\Z")
_NUMBERED_IMAGE_MARK = re.compile(r"<\|?image[ _]?\d+\|?>")
_IMAGE_TAG = re.compile(r"<img>[^<>\n]{1,500}\.\w{3,4}</img>")
_WORD = re.compile(r"\w+")
_SHOWN_SHARE = 0.8  # A prompt that was made from a column often rewords a little of it.
_MIN_CONTEXT_CHARS = 40  # A shorter `document` or `table` is the name of one.


@dataclass
class Leftovers:
    """What one row holds besides its prompt, images, truth and tag."""

    settled: Collection[str]
    """The names that the source lists under `columns.unused`."""
    names: list[str] = field(default_factory=list)
    objections: dict[str, Scope] = field(default_factory=dict)

    def is_settled(self, name: str) -> bool:
        return name in self.settled or "*" in self.settled

    def object_to(self, name: str, problem: str, fix: str = "", scope: Scope = "prompts") -> None:
        """Record an objection, unless the user has settled it. Its text is the same for all rows of a file."""
        if self.is_settled(name):
            return
        written = name if re.fullmatch(r"[\w.]+", name) else json.dumps(name, ensure_ascii=False)
        settle = f"to go on without it, set columns: {{unused: [{written}]}}"
        self.objections["; ".join(filter(None, [problem, fix, settle]))] = scope


@dataclass
class Shown:
    """What the model gets of a row. A leftover that only repeats some of it loses nothing."""

    messages: Sequence[Message]
    images: Sequence[Any]
    """The images, as the row gives them."""
    image_columns: Sequence[str]
    response: str | None
    clips: Sequence[Any] = ()
    """The clips, as the row gives them."""

    @property
    def has_media(self) -> bool:
        return bool(self.images or self.clips)

    @cached_property
    def text(self) -> str:
        return _plain(" ".join(message["content"] for message in self.messages))

    @cached_property
    def words(self) -> set[str]:
        return set(self.text.split())

    def has_text(self, value: Any) -> bool:
        text = _plain(" ".join(_texts(value)))
        words = set(text.split())
        return f" {text} " in f" {self.text} " or len(words & self.words) >= _SHOWN_SHARE * len(words)

    def has_images(self, value: Any) -> bool:
        own = {_image_identity(image) for image in (*self.images, *self.clips)}
        return all(_image_identity(image) in own for image in listed_images(value))


def examine_columns(columns: Mapping[str, Any], shown: Shown, leftovers: Leftovers) -> None:
    """List each unread column, and object to those that look meant for the model."""
    for name, value in columns.items():
        leftovers.names.append(str(name))
        if not _is_empty(value) and not leftovers.is_settled(name):
            _examine_column(str(name), value, shown, leftovers)


def _examine_column(name: str, value: Any, shown: Shown, leftovers: Leftovers) -> None:
    words = _snake_case(name)
    unshown = f"the column {name} is not shown to the model"
    if _OPTIONS.fullmatch(words) and _is_text(value) and not shown.has_text(value):
        fix = f"give 2 to 26 options as a list and set columns: {{options: {name}}}, or use a `template`"
        leftovers.object_to(name, f"{unshown}, and looks like options", fix, scope="always")  # Graders read them.
    elif _SETTING.fullmatch(words):
        leftovers.object_to(name, f"{name} is a setting, and vlrl does not apply a row's own")
    elif shown.clips and words in ("video_start", "video_end"):
        fix = f"to cut the clip, give it as a mapping such as {{video: PATH, {words}: SECONDS}}"
        leftovers.object_to(name, f"the column {name} is not applied to the row's clip", fix)
    elif _is_for_rewards(words, value, shown):
        return
    elif kind := _unshown_media(words, value, shown):
        if kind == "image":
            columns = f"[{', '.join([*shown.image_columns, name])}]" if shown.image_columns else name
            leftovers.object_to(name, unshown, f"to show its images, set columns: {{images: {columns}}}")
        elif kind == "video":
            leftovers.object_to(name, unshown, f"to show its clips, list it under columns: {{videos: [{name}]}}")
        else:
            leftovers.object_to(name, f"the column {name} holds {kind}, which vlrl cannot show to the model")
    elif _TOOLS.fullmatch(words) and not shown.has_text(value):
        fix = f"give the tools as a list of JSON schemas and set columns: {{tools: {name}}}"
        leftovers.object_to(name, unshown, fix)
    elif _is_context(words, value) and not shown.has_text(value):
        fix = f"to put its text before the question, set columns: {{context: {name}}}, or use a `template`"
        leftovers.object_to(name, unshown, fix)
    elif _THOUGHT.fullmatch(words) and isinstance(value, str) and value.strip() not in (shown.response or ""):
        fix = "to teach it, give it as the `reasoning_content` of the last assistant message"
        leftovers.object_to(name, f"the column {name} is not part of the response", fix, scope="responses")


def _is_for_rewards(words: str, value: Any, shown: Shown) -> bool:
    """A mask or a target beside an image is a reward's input. A row's only image is not, whatever it is called."""
    if words in ("extra_info", "reward_model"):  # These are where verl keeps what its rewards read.
        return True
    return bool(_FOR_REWARDS.search(words)) and bool(shown.has_media or not media_kind(value))


def _unshown_media(words: str, value: Any, shown: Shown) -> str | None:
    """The kind of media in a column, unless the model sees it already or it only says where an image came from."""
    kind = media_kind(value)
    named = _VIDEO_OR_AUDIO.fullmatch(words)
    if named:
        is_shown = bool(shown.clips) and shown.has_images(value)
        return named["kind"] if (kind and not is_shown) or not shown.has_media else None
    if not shown.has_media:
        return kind or ("image" if _IMAGE.fullmatch(words) else None)
    if not kind or shown.has_images(value):
        return None
    is_embedded = any(isinstance(_image_identity(item), bytes) for item in listed_images(value))
    is_label = _FILE_LABEL.search(words) and not _FURTHER_IMAGE.search(words) and not is_embedded
    return None if is_label else kind


def _is_context(words: str, value: Any) -> bool:
    if _CONTEXT.fullmatch(words):
        return True
    if _EARLIER_TURNS.fullmatch(words):
        return _is_text(value)
    return bool(_LONG_CONTEXT.fullmatch(words)) and sum(map(len, _texts(value))) >= _MIN_CONTEXT_CHARS


def examine_rival_prompt(name: str, value: Any, shown: Shown, leftovers: Leftovers) -> None:
    """Object to a second prompt column, unless one of the two prompts holds the other."""
    if _is_empty(value) or shown.has_text(value):
        return
    question = next(message for message in reversed(shown.messages) if message["role"] == "user")
    rival = Shown([{"content": " ".join(_texts(value))}], (), (), None)
    if not rival.has_text(question["content"]):
        fix = "choose one with columns: {prompt: NAME}, or join them with a `template`"
        leftovers.object_to(name, f"the column {name} is a second prompt, which is not shown to the model", fix)


def examine_messages(messages: Sequence[Message], shown: Shown, leftovers: Leftovers) -> None:
    """Deal with the messages' other fields. The chat template gets them, but few templates read any."""
    for message in messages:
        for name, value in message.items():
            if name in _MESSAGE_FIELDS or name in WEIGHT_FIELDS:
                continue
            leftovers.names.append(f"messages.{name}")
            if _is_empty(value):
                continue
            words = _snake_case(str(name))
            if _unshown_media(words, value, shown) or _TOOLS.fullmatch(words) or _is_context(words, value):
                fix = "move it into the message's content, or into a column of the row"
                leftovers.object_to(name, f"a message's field {name} is not shown to the model", fix)


def weight_of(message: Message) -> tuple[str, Any]:
    """The field that says how much a message should be taught, and its value. The value is None if it has none."""
    return next(((name, message[name]) for name in WEIGHT_FIELDS if name in message), ("", None))


def examine_marks(columns: Mapping[str, Any], shown: Shown, leftovers: Leftovers) -> None:
    """Object to the placeholders that other frameworks fill in, which the model would get as text."""
    for text in (*(message["content"] for message in shown.messages), shown.response or ""):
        if "<" not in text:
            continue
        _examine_media_mark(text, shown, leftovers)
        if "<ref-object>" in text or ("<bbox>" in text and "</bbox>" not in text and columns.get("objects")):
            problem = "the placeholders <ref-object> and <bbox> are not filled in from the column objects"
            leftovers.object_to("objects", problem, "write the names and boxes into the text")
        if not shown.images and (_NUMBERED_IMAGE_MARK.search(text) or _IMAGE_TAG.search(text)):
            problem = "the text has a placeholder such as <image 1> or <img>, but the row has no image"
            leftovers.object_to("images", problem, "name the images' columns with columns: {images: [NAME, ...]}")


def _examine_media_mark(text: str, shown: Shown, leftovers: Leftovers) -> None:
    """A `<video>` or `<audio>` is a placeholder at either end of a text. Elsewhere it is likely to be HTML."""
    text = text.replace(IMAGE_MARK, "")
    if shown.clips:
        text = text.replace(VIDEO_MARK, "")
    stray = _MEDIA_MARK.search(text)
    if stray and VIDEO_MARK in stray[0]:
        problem = f"the prompt has a {VIDEO_MARK} placeholder, but the row has no video"
        leftovers.object_to(VIDEO_MARK, problem, "name the clips' column with columns: {videos: NAME}")
    elif stray:
        leftovers.object_to("<audio>", "the prompt has an <audio> placeholder, but vlrl cannot give the model audio")


@lru_cache(maxsize=1024)
def _snake_case(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.sub(r"[\W_]+", "_", spaced).strip("_").lower()


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip().lower() in ("", "[]", "{}", "none", "null", "nan", "n/a")
    if isinstance(value, dict):
        return all(map(_is_empty, value.values()))
    if isinstance(value, list):
        return all(map(_is_empty, value))
    return value is None or value != value  # pandas writes a missing value as NaN.


def _is_text(value: Any) -> bool:
    """Whether the value is text or a list, and not a count or a mapping of settings."""
    if isinstance(value, dict):
        return all(map(_is_text, value.values()))
    return isinstance(value, list) or (isinstance(value, str) and not value.isdigit())


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [inner for key, inner in value.items() if key not in ("role", "from", "type")]
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, str | int | float) and not isinstance(value, bool):
        yield str(value)


def _plain(text: str) -> str:
    return " ".join(_WORD.findall(text.replace(IMAGE_MARK, " ").replace(VIDEO_MARK, " ").casefold()))


def _image_identity(image: Any) -> Any:
    """An image's bytes, or else its path, by which two columns are seen to give the same image."""
    if isinstance(image, dict):
        image = next(filter(None, map(image.get, ("bytes", "path", "image", "video", "url"))), None)
    if isinstance(image, bytes):
        return image
    return PurePosixPath(str(image).replace("\\", "/"))
