"""Messages to token ids and back, for one model under one pair of pixel limits."""

import hashlib
import itertools
import re
import threading
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from numpy.typing import NDArray

from vlrl.config.schema import Config
from vlrl.errors import UserError
from vlrl.models.clips import ClipRule
from vlrl.models.families import load_family
from vlrl.models.family import Family, ImageTokens, ProcessorOptions, VisionFamily
from vlrl.models.files import read_json
from vlrl.models.folders import model_folder
from vlrl.models.pixels import PixelRule
from vlrl.processing import image_tokens
from vlrl.processing.template import SAMPLE_REPLY, ChatTemplate
from vlrl.processing.tool_prompt import REPLY_CLOSING, REPLY_OPENING, as_episode_turns, lists_tools, with_tool_section
from vlrl.types import BoxFrame, Content, Media, MediaShape, Message, Prompt, Size, shapes_of, split_at_marks

# This stands in for special-token text while the template is rendered. Lone surrogates occur in no valid text.
_ESCAPE = "\ud800{}\udfff"
_IMAGE = "image"  # An escape with this in place of a number stands for an image's tokens.
_ESCAPED = re.compile(_ESCAPE.format(rf"(\d*|{_IMAGE})"))
_BREAK = _ESCAPE.format("")  # The text on its two sides is tokenised apart.
_REPLY_TAG = re.compile(r"<(?=/?(?:tool_call|tool_response|think)>)")  # Qwen has ordinary added tokens for these.
_VISION_MARK = re.compile(r"<\|(?:image|video|vision)_\w+\|>")  # Qwen's text models have them too, and may sample them.
_OPEN_THOUGHT = re.compile(r"<think>\s*$")
_EMPTY_THOUGHT = re.compile(r"\s*<think>\s*</think>\s*")
_TOKENIZER_LOCK = threading.Lock()  # `split_special_tokens` changes the tokenizer, which several threads use.
_OPENING_TOKENS = 32  # This is enough for an empty thought and its newlines, byte by byte.
_OBSERVATION = "vlrl.observation"  # This field of a message holds the parts that follow its content.


def _ids(given: int | list[int] | None) -> set[int]:
    if given is None:
        return set()
    return {int(token) for token in np.atleast_1d(given)}


def _load_tokenizer(folder: Path) -> Any:
    # With no vocabulary, transformers builds an empty tokenizer that turns every prompt into nothing.
    if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
        raise UserError(f"model {folder}: has no tokenizer.json; save the tokenizer beside the model")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise UserError(f"model {folder}: its tokenizer cannot be read; copy or download it again ({error})") from error
    # A processor's template knows about images, and the tokenizer's own may not.
    processor_template = read_json(folder / "chat_template.json").get("chat_template")
    tokenizer.chat_template = processor_template or tokenizer.chat_template
    if not tokenizer.chat_template:
        raise UserError(f"model {folder}: has no chat template; add a chat_template.jinja to the folder")
    return tokenizer


def processor_options(config: Config) -> ProcessorOptions:
    return ProcessorOptions(config.data.min_pixels, config.data.max_pixels, config.model.processor_args)


class PromptFormat:
    """A model's tokenizer, chat template and image sizes: what transformers calls its processor."""

    def __init__(self, family: Family) -> None:
        self.family = family
        self.pixels: PixelRule | None = None
        if isinstance(family, VisionFamily):
            self.pixels = family.pixel_rule(family.options.min_pixels, family.options.max_pixels)
        self.tokenizer = _load_tokenizer(family.folder)
        self.template = ChatTemplate(self.tokenizer, takes_parts=bool(self.pixels))
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self._special = sorted(special, key=lambda text: (-len(text), text))
        self._special_text = re.compile("|".join(map(re.escape, self._special)) or "(?!)")

    @classmethod
    def load(
        cls, model_path: str | Path, min_pixels: int | None = None, max_pixels: int | None = None
    ) -> "PromptFormat":
        options = ProcessorOptions(min_pixels, max_pixels)
        return cls(load_family(model_folder(str(model_path), weights=False), options))

    @classmethod
    def for_config(cls, model_path: str | Path, config: Config) -> "PromptFormat":
        """Under the config's pixel limits and processor arguments."""
        return cls(load_family(model_folder(str(model_path), weights=False), processor_options(config)))

    def domain_pixels(self, config: Config) -> dict[str, PixelRule]:
        """Each domain's rule, or none for a text model. Where a domain sets one limit, the run's other gives way."""
        if not self.pixels or not isinstance(self.family, VisionFamily):
            return {}
        rules = {}
        for name, domain in config.domains.items():
            max_pixels = domain.max_pixels or max(self.pixels.max_pixels, domain.min_pixels or 0)
            min_pixels = domain.min_pixels or min(self.pixels.min_pixels, max_pixels)
            try:
                rules[name] = self.family.pixel_rule(min_pixels, max_pixels)
            except UserError as error:
                raise UserError(str(error).replace("data.", f"domains.{name}.")) from error
        return rules

    @property
    def clip_rule(self) -> ClipRule | None:
        return self.family.clip_rule

    @property
    def box_frame(self) -> BoxFrame | None:
        return self.family.box_frame

    def uses_template_argument(self, name: str) -> bool:
        return name in str(self.tokenizer.chat_template)

    def tokenize(self, text: str) -> NDArray[Any]:
        """The ids of plain text, with no template around it."""
        encodable = text.encode(errors="replace").decode()
        return np.array(self.tokenizer.encode(encodable, add_special_tokens=False, verbose=False), np.int32)

    @property
    def context_tokens(self) -> int:
        return self.family.context_tokens

    @cached_property
    def fingerprint(self) -> str:
        described = f"{self.tokenizer.backend_tokenizer.to_str()}{self.tokenizer.chat_template}{self.pixels}"
        described += repr(self.family.options.arguments)
        return hashlib.sha256(described.encode()).hexdigest()

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """Every end token that one of the model's files names, and the template's end of turn."""
        generation = read_json(self.family.folder / "generation_config.json")
        config = read_json(self.family.folder / "config.json")
        added = self.tokenizer.added_tokens_decoder
        stops = _ids(generation.get("eos_token_id")) | _ids(self.tokenizer.eos_token_id)
        # config.json may hold its class's default, which in this vocabulary is an ordinary token.
        in_config = _ids(config.get("eos_token_id")) | _ids((config.get("text_config") or {}).get("eos_token_id"))
        stops |= {token for token in in_config if token in added and added[token].special}
        after_reply = self.template.sample_chat.partition(SAMPLE_REPLY)[2].strip()
        end_of_turn = self.tokenizer.encode(after_reply, add_special_tokens=False)
        stops |= {token for token in end_of_turn[:1] if token in added}
        return tuple(sorted(stops))

    @cached_property
    def _unwritten_ids(self) -> frozenset[int]:
        """Special tokens that frame a chat. The others, such as `<answer>` or `<|box_start|>`, are the model's text."""
        tokenizer = self.tokenizer
        framing = set(self._special_text.findall(self.template.sample_chat))
        framing -= {"<think>", "</think>", "<answer>", "</answer>"}
        framing |= {tokenizer.bos_token, tokenizer.pad_token, tokenizer.unk_token}
        framing |= set(filter(_VISION_MARK.fullmatch, self._special))
        return frozenset({*self.stop_ids, *(tokenizer.convert_tokens_to_ids(token) for token in framing if token)})

    @cached_property
    def barred_ids(self) -> tuple[int, ...]:
        """The ids that are never sampled: vision placeholders, and rows of the head past the tokenizer's vocabulary."""
        names = self.family.placeholder_tokens if isinstance(self.family, VisionFamily) else ()
        vocabulary = self.tokenizer.get_vocab()
        placeholders = {vocabulary[name] for name in names if name in vocabulary}
        return (*sorted(placeholders), *range(len(self.tokenizer), self.family.text.vocab_size))

    def encode(
        self,
        messages: Sequence[Message],
        shapes: Sequence[MediaShape],
        template_args: Mapping[str, Any],
        tools: Sequence[Mapping[str, Any]] = (),
        runs_tools: bool = True,
        observation: Sequence[str | None] = (),
    ) -> NDArray[Any]:
        """The prompt's ids, with each image mark expanded to that image's tokens.

        An `observation` joins the last user message. None stands for each of its images, and its texts have no marks.

        `tools` are JSON schemas. The template writes them, and the calls and replies among the messages, if it can.
        If their calls will be run, it must also ask for the tags that an episode reads. Otherwise vlrl writes them.
        """
        template = self.template
        if observation:
            last = max(index for index, message in enumerate(messages) if message["role"] == "user")
            messages = [*messages[:last], {**messages[last], _OBSERVATION: observation}, *messages[last + 1 :]]
        has_usable_form = not (tools and runs_tools) or "<tool_call>" in template.tool_section
        if not (has_usable_form and template.writes_calls):
            messages = as_episode_turns(messages)
        if tools and not lists_tools(messages):
            if has_usable_form and template.tool_section:
                template_args = {**template_args, "tools": self._escaped_value(list(tools))}
            else:
                messages = with_tool_section(messages, tools)
        marks = {shape.mark for shape in shapes[: len(shapes) - observation.count(None)]}
        conversation = [self._for_template(message, marks) for message in messages]
        text = template.render(conversation, self._for_media(template_args, shapes))
        return self._token_ids(self._opening(text) + text, shapes)

    def _for_media(self, template_args: Mapping[str, Any], shapes: Sequence[MediaShape]) -> Mapping[str, Any]:
        """The template's arguments, which name another template if the model has one for clips."""
        has_clip = any(shape.is_clip for shape in shapes)
        if has_clip and isinstance(self.family, VisionFamily) and self.family.clip_template:
            return {**template_args, "chat_template": self.family.clip_template}
        return template_args

    def _opening(self, text: str) -> str:
        """A processor lets its tokenizer add a first token, unless the template has written it. LLaVA's has not."""
        first_token = self._added_first_token
        return "" if text.startswith(first_token) else first_token

    @cached_property
    def _added_first_token(self) -> str:
        adds_it = self.tokenizer.encode("")[:1] == [self.tokenizer.bos_token_id]
        return self.tokenizer.bos_token if self.pixels and adds_it else ""

    def encode_response(self, prompt_ids: NDArray[Any], response: str) -> NDArray[Any]:
        """The ids that the model would sample to give this response, with the end of its turn."""
        response.encode()  # This raises a ValueError for lone surrogates.
        text = self._special_text.sub(self._escaped_if_framing, self._continuation(prompt_ids, response))
        after_reply = self.template.sample_chat.partition(SAMPLE_REPLY)[2]
        ends = [token for token in self._token_ids(after_reply, []).tolist() if token in self.stop_ids]
        return np.append(self._token_ids(text, []), np.int32((ends or self.stop_ids)[0]))

    def _continuation(self, prompt_ids: NDArray[Any], response: str) -> str:
        """What is left of the response for the model to write, after the start that the template gives it."""
        prompt_end = self.decode(prompt_ids[-_OPENING_TOKENS:])
        if _OPEN_THOUGHT.search(prompt_end):
            closing = "" if "think>" in response else "</think>\n\n"  # A thought that stays open would never score.
            return closing + response.strip().removeprefix("<think>").lstrip()
        if prompt_end.rstrip().endswith("</think>"):
            empty_thought = _EMPTY_THOUGHT.match(response)
            if empty_thought:
                return response[empty_thought.end() :]
            if response.lstrip().startswith("<think>"):
                raise ValueError(
                    "the response has a thought, but the chat template has closed an empty one before it; set "
                    "chat_template_args: {enable_thinking: true}, or remove the thought"
                )
        before_reply = self.template.sample_chat.partition(SAMPLE_REPLY)[0]
        if before_reply.endswith(" ") and not prompt_end.endswith(" "):  # SmolVLM's prompt ends in "Assistant:".
            return " " + response
        return response

    def _escaped_if_framing(self, special: re.Match[str]) -> str:
        token = self.tokenizer.convert_tokens_to_ids(special[0])
        is_framing = token in self._unwritten_ids or token in self.barred_ids
        return self._escaped(special[0]) if is_framing else special[0]

    def tool_turn(self, replies: Sequence[Content], stop_id: int, template_args: Mapping[str, Any]) -> NDArray[Any]:
        """The ids between a turn that ended in `stop_id` and the next, when the turn's tool calls are answered."""
        return self.between_turns([("tool", reply) for reply in replies], stop_id, template_args)

    def between_turns(
        self, messages: Sequence[tuple[str, Content]], stop_id: int, template_args: Mapping[str, Any]
    ) -> NDArray[Any]:
        """The ids between a turn that ended in `stop_id` and the next. Each message is a role and its parts.

        A run of tool replies becomes one user turn. The messages are rendered after a stand-in chat, since some
        templates change earlier turns when they render them again.
        """
        chat = list(self.template.sample_turns)
        for role, run in itertools.groupby(messages, key=lambda message: message[0]):
            contents = [parts for _, parts in run]
            if role == "tool":
                chat.append({"role": "user", "content": self.template.content(self._tool_replies(contents))})
            else:
                for parts in contents:
                    marks = [part.shape.mark for part in parts if isinstance(part, Media)]
                    chat.append({"role": role, "content": self.template.content(self._pieces(parts), marks)})
        media = [part for _, parts in messages for part in parts if not isinstance(part, str)]
        text = self.template.render(chat, self._for_media(template_args, shapes_of(media))).partition(SAMPLE_REPLY)[2]
        ids = self._token_ids(text, shapes_of(media))
        return ids[1:] if ids[0] == stop_id else ids

    def _tool_replies(self, replies: Sequence[Content]) -> list[str]:
        pieces = [""]
        for index, reply in enumerate(replies):
            if index:
                pieces[-1] += "\n"
            # A break keeps a special token that is split over two parts from becoming that token.
            first, *later = self._pieces(reply, after_text=_BREAK if len(reply) > 1 else "")
            pieces[-1] += REPLY_OPENING + first
            pieces += later
            pieces[-1] += REPLY_CLOSING
        return pieces

    def _pieces(self, parts: Sequence[Any], after_text: str = "") -> list[str]:
        """The texts that stand around the images, escaped so that none can become a special token or a tag."""
        pieces = [""]
        for part in parts:
            if isinstance(part, str):
                pieces[-1] += _REPLY_TAG.sub(f"<{_BREAK}", self._escaped(part)) + after_text
            else:
                pieces.append("")
        return pieces

    def _token_ids(self, text: str, shapes: Sequence[MediaShape]) -> NDArray[Any]:
        images = self._image_tokens(shapes)
        if isinstance(self.family, VisionFamily):
            text = image_tokens.with_surrounding_text(text, self.family.image_placeholder, images)
            # A clip may be written with the images' placeholder, so until it is, those are set apart.
            text = text.replace(self.family.image_placeholder, _ESCAPE.format(_IMAGE))
        text = self._with_clips(text, [shape for shape in shapes if shape.is_clip])
        remaining_images = iter(images)
        ids: list[int] = []
        with _TOKENIZER_LOCK:
            for index, piece in enumerate(_ESCAPED.split(text)):
                if index % 2 == 0:
                    ids += self.tokenizer.encode(piece, add_special_tokens=False, verbose=False)
                elif piece == _IMAGE:
                    ids += next(remaining_images).ids
                elif piece:
                    special = self._special[int(piece)]
                    ids += self.tokenizer.encode(special, add_special_tokens=False, split_special_tokens=True)
        return np.array(ids, np.int32)

    def _image_tokens(self, shapes: Sequence[MediaShape]) -> list[ImageTokens]:
        if not isinstance(self.family, VisionFamily):
            return []
        images = [shape for shape in shapes if not shape.is_clip]
        if len(images) > 1 and not self.family.takes_several_images:
            raise ValueError("has several images, which this model's processor writes in a way that vlrl cannot follow")
        return [self.family.image_tokens(shape) for shape in images]

    def image_token_count(self, size: Size) -> int:
        """How many tokens of a prompt an image takes, given its size after its pixel rule."""
        return sum(len(image.ids) for image in self._image_tokens([MediaShape(size)]))

    def _with_clips(self, text: str, clips: Sequence[MediaShape]) -> str:
        """Write each clip's tokens in the place of its placeholder."""
        if not clips:
            return text
        assert isinstance(self.family, VisionFamily)
        first, *later = text.split(self.family.clip_placeholder)
        if len(later) != len(clips):
            raise ValueError(f"the chat template placed {len(later)} of {len(clips)} videos")
        # Where vLLM expands a clip itself, it tokenises the first timestamp apart from the text before it.
        opening = "" if self.family.frame_tokens else _BREAK
        pieces = [first]
        for clip, after in zip(clips, later, strict=True):
            pieces += [opening, self.family.clip_text(clip), after]
        return "".join(pieces)

    def decode(self, token_ids: NDArray[Any]) -> str:
        ids = [token for token in token_ids.tolist() if token not in self._unwritten_ids]
        return self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)

    def response(self, before: NDArray[Any], token_ids: NDArray[Any]) -> str:
        """One turn as a reward sees it, given the ids before it."""
        return self._opened_thought(before) + self.decode(token_ids)

    def as_response(self, text: str, prompt: Prompt) -> str:
        """Text that was decoded elsewhere, as `response` would have given it."""
        for token in self.stop_ids:
            stop = self.tokenizer.decode([token])
            if stop and text.endswith(stop):
                text = text.removesuffix(stop)
                break
        if "</think>" in text and "<think>" not in text:
            return self._opened_thought(prompt.token_ids) + text
        return text

    def _opened_thought(self, before: NDArray[Any]) -> str:
        """The `<think>` that some templates write for the model, which is the start of its response."""
        opening = _OPEN_THOUGHT.search(self.decode(before[-_OPENING_TOKENS:]))
        return opening[0] if opening else ""

    def collapsed(self, token_ids: NDArray[Any], media: Sequence[Media]) -> list[int]:
        """The ids with one bare placeholder per image and clip, for engines that expand them themselves."""
        if not isinstance(self.family, VisionFamily):
            return token_ids.tolist()
        shapes = shapes_of(media)
        ids = token_ids.tolist()
        frame_tokens = self.family.frame_tokens
        if frame_tokens:  # Each frame then keeps a placeholder of its own.
            images = []
            for shape in shapes:
                images += [frame_tokens] * shape.frame_count if shape.is_clip else [self.family.image_tokens(shape)]
        else:
            images = self._image_tokens(shapes)
            ids = self._without_clips(ids, [shape for shape in shapes if shape.is_clip])
        placeholder_id = self.tokenizer.convert_tokens_to_ids(self.family.image_placeholder)
        with _TOKENIZER_LOCK:
            return image_tokens.collapsed(ids, placeholder_id, images, self.tokenizer)

    def clip_tokens(self, clip: MediaShape) -> int:
        """How many tokens of a prompt a clip takes, with its timestamps."""
        return len(self._clip_ids(clip))

    def _clip_ids(self, clip: MediaShape) -> list[int]:
        assert isinstance(self.family, VisionFamily)
        return self._token_ids(self.family.clip_placeholder, [clip]).tolist()

    def _without_clips(self, ids: list[int], clips: Sequence[MediaShape]) -> list[int]:
        searched = 0
        for clip in clips:
            placeholder = self.family.config.video_token_id
            clip_ids = self._clip_ids(clip)
            start = ids.index(placeholder, searched) - clip_ids.index(placeholder)
            ids[start : start + len(clip_ids)] = [placeholder]
            searched = start + 1
        return ids

    def _for_template(self, message: Message, marks: Collection[str]) -> dict[str, Any]:
        """The whole message, with its special-token text escaped and its images as parts."""
        text = message["content"]
        others = {name: value for name, value in message.items() if name not in ("content", _OBSERVATION)}
        fields = {name: self._escaped_value(value) for name, value in others.items()}
        if not text and "tool_calls" in message:  # Templates start a new line for a call after any list of parts.
            return fields | {"content": ""}
        texts, placed_marks = split_at_marks(text, marks)
        pieces = [self._escaped_value(piece) for piece in texts]
        if _OBSERVATION in message:
            first, *later = self._pieces(message[_OBSERVATION])
            pieces[-1] += first
            pieces += later
        return fields | {"content": self.template.content(pieces, placed_marks)}

    def _escaped_value(self, value: Any) -> Any:
        if isinstance(value, str):
            value.encode()  # This raises a ValueError for lone surrogates, which the tokenizer cannot take.
            return self._escaped(value)
        if isinstance(value, Mapping):
            return {self._escaped_value(key): self._escaped_value(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self._escaped_value(item) for item in value]
        return value

    def _escaped(self, text: str) -> str:
        text = self._special_text.sub(lambda special: _ESCAPE.format(self._special.index(special[0])), text)
        for token in self._ordinary_placeholders:
            text = text.replace(token, token[0] + _BREAK + token[1:])
        return text

    @cached_property
    def _ordinary_placeholders(self) -> list[str]:
        """A tokenizer can be told to split only its special tokens, and GLM's placeholders are not among those."""
        names = self.family.placeholder_tokens if isinstance(self.family, VisionFamily) else ()
        added = self.tokenizer.get_added_vocab()
        return [name for name in names if name in added and name not in self._special]
