"""Messages to token ids and back, for one model under one pair of pixel limits."""

import hashlib
import itertools
import re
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
from vlrl.models.family import Family, ProcessorOptions, VisionFamily
from vlrl.models.files import read_json
from vlrl.models.folders import model_folder
from vlrl.models.pixels import PixelRule
from vlrl.processing.escaping import BREAK, Escaper
from vlrl.processing.media_tokens import MediaTokens
from vlrl.processing.template import SAMPLE_REPLY, ChatTemplate
from vlrl.processing.tool_prompt import REPLY_CLOSING, REPLY_OPENING, as_episode_turns, lists_tools, with_tool_section
from vlrl.types import BoxFrame, Content, Media, MediaShape, Message, Prompt, Size, shapes_of, split_at_marks

_REPLY_TAG = re.compile(r"<(?=/?(?:tool_call|tool_response|think)>)")  # Qwen has ordinary added tokens for these.
_VISION_MARK = re.compile(r"<\|(?:image|video|vision)_\w+\|>")  # Qwen's text models have them too, and may sample them.
_OPEN_THOUGHT = re.compile(r"<think>\s*$")
_EMPTY_THOUGHT = re.compile(r"\s*<think>\s*</think>\s*")
_OPENING_TOKENS = 32  # This is enough for an empty thought and its newlines, byte by byte.
_TRIAL_SIZES = ((224, 224), (896, 672), (448, 1792))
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
    domain_limits = []
    for domain in config.domains.values():
        domain_limits += [limit for limit in (domain.min_pixels, domain.max_pixels) if limit]
    data = config.data
    return ProcessorOptions(data.min_pixels, data.max_pixels, config.model.processor_args, tuple(domain_limits))


class PromptFormat:
    """A model's tokenizer, chat template and image sizes: what transformers calls its processor."""

    def __init__(self, family: Family) -> None:
        self.family = family
        self.pixels: PixelRule | None = None
        if isinstance(family, VisionFamily):
            self.pixels = family.pixel_rule(family.options.min_pixels, family.options.max_pixels)
        self.tokenizer = _load_tokenizer(family.folder)
        self.template = ChatTemplate(self.tokenizer, takes_parts=bool(self.pixels))
        self._placeholders = family.placeholder_tokens if isinstance(family, VisionFamily) else ()
        self._escaper = Escaper(self.tokenizer, self._placeholders)
        self._media: MediaTokens | None = None
        if isinstance(family, VisionFamily):
            self._media = MediaTokens(family, self.tokenizer, self._escaper)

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
            rules[name] = self.family.pixel_rule(min_pixels, max_pixels, section=f"domains.{name}")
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
        described += repr((self.family.options.arguments, self.image_token_counts))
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
        framing = set(self._escaper.special_pattern.findall(self.template.sample_chat))
        framing -= {"<think>", "</think>", "<answer>", "</answer>"}
        framing |= {tokenizer.bos_token, tokenizer.pad_token, tokenizer.unk_token}
        framing |= set(filter(_VISION_MARK.fullmatch, self._escaper.special_tokens))
        return frozenset({*self.stop_ids, *(tokenizer.convert_tokens_to_ids(token) for token in framing if token)})

    @cached_property
    def barred_ids(self) -> tuple[int, ...]:
        """The ids that are never sampled: vision placeholders, and rows of the head past the tokenizer's vocabulary."""
        vocabulary = self.tokenizer.get_vocab()
        placeholders = {vocabulary[name] for name in self._placeholders if name in vocabulary}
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
                template_args = {**template_args, "tools": self._escaper.escaped_value(list(tools))}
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
        text = self._escaper.special_pattern.sub(self._escaped_if_framing, self._continuation(prompt_ids, response))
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
        return self._escaper.escaped(special[0]) if is_framing else special[0]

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
            first, *later = self._pieces(reply, after_text=BREAK if len(reply) > 1 else "")
            pieces[-1] += REPLY_OPENING + first
            pieces += later
            pieces[-1] += REPLY_CLOSING
        return pieces

    def _pieces(self, parts: Sequence[Any], after_text: str = "") -> list[str]:
        """The texts that stand around the images, escaped so that none can become a special token or a tag."""
        pieces = [""]
        for part in parts:
            if isinstance(part, str):
                pieces[-1] += _REPLY_TAG.sub(f"<{BREAK}", self._escaper.escaped(part)) + after_text
            else:
                pieces.append("")
        return pieces

    def _token_ids(self, text: str, shapes: Sequence[MediaShape]) -> NDArray[Any]:
        ids = self._media.expanded(text, shapes) if self._media else self._escaper.token_ids(text)
        return np.array(ids, np.int32)

    def media_token_count(self, shape: MediaShape) -> int:
        """How many tokens of a prompt an image takes, or a clip with its timestamps."""
        return self._media.token_count(shape) if self._media else 0

    @property
    def image_token_counts(self) -> list[int]:
        """The tokens of images of a few sizes. Two models that see images differently differ in these."""
        return [self.image_token_count(size) for size in _TRIAL_SIZES]

    def image_token_count(self, size: Size) -> int:
        return self.media_token_count(self.stand_in_shape(size))

    def stand_in_shape(self, size: Size) -> MediaShape:
        """An image that gets the same tokens as one of this size, and may be quicker to encode."""
        if isinstance(self.family, VisionFamily):
            size = self.family.stand_in_size(size)
        return MediaShape(size)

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
        if not self._media:
            return token_ids.tolist()
        return self._media.collapsed(token_ids.tolist(), shapes_of(media))

    def _for_template(self, message: Message, marks: Collection[str]) -> dict[str, Any]:
        """The whole message, with its special-token text escaped and its images as parts."""
        text = message["content"]
        others = {name: value for name, value in message.items() if name not in ("content", _OBSERVATION)}
        fields = {name: self._escaper.escaped_value(value) for name, value in others.items()}
        if not text and "tool_calls" in message:  # Templates start a new line for a call after any list of parts.
            return fields | {"content": ""}
        texts, placed_marks = split_at_marks(text, marks)
        pieces = [self._escaper.escaped_value(piece) for piece in texts]
        if _OBSERVATION in message:
            first, *later = self._pieces(message[_OBSERVATION])
            pieces[-1] += first
            pieces += later
        return fields | {"content": self.template.content(pieces, placed_marks)}
