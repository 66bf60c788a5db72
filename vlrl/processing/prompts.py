"""Messages to token ids and back, for one model under one pair of pixel limits."""

import hashlib
import json
import re
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import transformers
from numpy.typing import NDArray

from vlrl.config.schema import Config
from vlrl.errors import UserError
from vlrl.models.families import load_family
from vlrl.models.family import Family, VisionFamily
from vlrl.models.files import model_folder, read_json
from vlrl.models.pixels import PixelRule
from vlrl.processing.tool_prompt import REPLY_CLOSING, REPLY_OPENING, lists_tools, with_tool_section
from vlrl.types import IMAGE_MARK, BoxFrame, Message, Prompt, Size

# Stands in for special-token text while the template is rendered. Lone surrogates occur in no valid text.
_ESCAPE = "\ud800{}\udfff"
_ESCAPED = re.compile(_ESCAPE.format(r"(\d*)"))
_BREAK = _ESCAPE.format("")  # the text on its two sides is tokenised apart
_REPLY_TAG = re.compile(r"<(?=/?(?:tool_call|tool_response|think)>)")  # ordinary added tokens in Qwen's vocabularies
_VISION_MARK = re.compile(r"<\|(?:image|video|vision)_\w+\|>")  # Qwen's text models have them too, and may sample them
_TOKENIZER_LOCK = threading.Lock()  # `split_special_tokens` changes the tokenizer, which several threads use
_REPLY = "vlrl's reply"
_SAMPLE_TURNS = (("user", "Hello"), ("assistant", _REPLY))
_OPENING_TOKENS = 16  # enough for `<think>` and its newlines, byte by byte


def _ids(given: int | list[int] | None) -> set[int]:
    return {int(token) for token in np.atleast_1d(given)} if given is not None else set()


def _load_tokenizer(folder: Path) -> Any:
    # With no vocabulary, transformers builds an empty tokenizer that turns every prompt into nothing.
    if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
        raise UserError(f"model {folder}: has no tokenizer.json; save the tokenizer beside the model")
    try:
        return transformers.AutoTokenizer.from_pretrained(folder)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise UserError(f"model {folder}: its tokenizer cannot be read; copy or download it again ({error})") from None


class PromptFormat:
    """A model's tokenizer, chat template and image sizes: what transformers calls its processor."""

    def __init__(self, family: Family, min_pixels: int | None = None, max_pixels: int | None = None) -> None:
        self.family = family
        self.pixels = family.pixel_rule(min_pixels, max_pixels) if isinstance(family, VisionFamily) else None
        self.tokenizer = _load_tokenizer(family.folder)
        # A processor's template knows about images; the tokenizer's own may not.
        processor_template = read_json(family.folder / "chat_template.json").get("chat_template")
        self.tokenizer.chat_template = processor_template or self.tokenizer.chat_template
        if not self.tokenizer.chat_template:
            raise UserError(f"model {family.folder}: has no chat template; add a chat_template.jinja to the folder")
        self._special = sorted(
            (token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special),
            key=lambda text: (-len(text), text),
        )
        self._special_text = re.compile("|".join(map(re.escape, self._special)) or "(?!)")

    @classmethod
    def load(
        cls, model_path: str | Path, min_pixels: int | None = None, max_pixels: int | None = None
    ) -> "PromptFormat":
        return cls(load_family(model_folder(str(model_path), weights=False)), min_pixels, max_pixels)

    def domain_pixels(self, config: Config) -> dict[str, PixelRule]:
        """Each domain's rule. Where it sets one limit, the run's other limit gives way. Empty for a text model."""
        if not (run := self.pixels) or not isinstance(self.family, VisionFamily):
            return {}
        rules = {}
        for name, domain in config.domains.items():
            most = domain.max_pixels or max(run.max_pixels, domain.min_pixels or 0)
            try:
                rules[name] = self.family.pixel_rule(domain.min_pixels or min(run.min_pixels, most), most)
            except UserError as error:
                raise UserError(str(error).replace("data.", f"domains.{name}.")) from None
        return rules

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
        return self.family.text.max_position_embeddings

    @cached_property
    def fingerprint(self) -> str:
        described = f"{self.tokenizer.backend_tokenizer.to_str()}{self.tokenizer.chat_template}{self.pixels}"
        return hashlib.sha256(described.encode()).hexdigest()

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """Every end token that one of the model's files names, and the template's end of turn."""
        generation, config = (
            read_json(self.family.folder / f"{name}.json") for name in ("generation_config", "config")
        )
        stops = _ids(generation.get("eos_token_id")) | _ids(self.tokenizer.eos_token_id)
        # config.json may hold its class's default, which in this vocabulary is an ordinary token.
        in_config = _ids(config.get("eos_token_id")) | _ids((config.get("text_config") or {}).get("eos_token_id"))
        marks = self.tokenizer.added_tokens_decoder
        stops |= {token for token in in_config if token in marks and marks[token].special}
        end_of_turn = self.tokenizer.encode(self._sample_chat.partition(_REPLY)[2].strip(), add_special_tokens=False)
        return tuple(sorted(stops | {token for token in end_of_turn[:1] if token in marks}))

    @cached_property
    def _sample_chat(self) -> str:
        """What the template makes of one question and its reply; empty if it refuses them."""
        try:
            return self.tokenizer.apply_chat_template(self._sample_turns, tokenize=False)
        except (jinja2.TemplateError, TypeError):
            return ""

    @cached_property
    def _sample_turns(self) -> list[dict[str, Any]]:
        return [{"role": role, "content": self._content(text, False)} for role, text in _SAMPLE_TURNS]

    @cached_property
    def _template_lists_tools(self) -> bool:
        """Whether it has a section for tools, which asks for calls in the tags that vlrl reads."""
        tool = {"name": _REPLY, "description": "", "parameters": {"type": "object", "properties": {}}}
        try:
            text = self._rendered(self._sample_turns[:1], {"tools": [{"type": "function", "function": tool}]})
        except ValueError:
            return False
        return _REPLY in text and "<tool_call>" in text

    @cached_property
    def _unwritten_ids(self) -> frozenset[int]:
        """Special tokens that frame a chat. The others, such as `<answer>` or `<|box_start|>`, are the model's text."""
        tokenizer = self.tokenizer
        framing = set(self._special_text.findall(self._sample_chat)) - {"<think>", "</think>", "<answer>", "</answer>"}
        framing |= {tokenizer.bos_token, tokenizer.pad_token, tokenizer.unk_token}
        framing |= set(filter(_VISION_MARK.fullmatch, self._special))
        return frozenset({*self.stop_ids, *(tokenizer.convert_tokens_to_ids(token) for token in framing if token)})

    @cached_property
    def barred_ids(self) -> tuple[int, ...]:
        """Never sampled: vision placeholders, and rows of the head past the tokenizer's vocabulary."""
        names = self.family.placeholder_tokens if isinstance(self.family, VisionFamily) else ()
        vocabulary = self.tokenizer.get_vocab()
        placeholders = [vocabulary[name] for name in names if name in vocabulary]
        return (*sorted(placeholders), *range(len(self.tokenizer), self.family.text.vocab_size))

    def encode(
        self,
        messages: Sequence[Message],
        resized_sizes: Sequence[Size],
        template_args: Mapping[str, Any],
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> NDArray[Any]:
        """The prompt's ids, with each image mark expanded to that image's tokens. `tools` are JSON schemas."""
        if tools and not lists_tools(messages):
            if self._template_lists_tools:
                escaped = json.loads(self._escaped(json.dumps(list(tools), ensure_ascii=False)))
                template_args = {**template_args, "tools": escaped}
            else:
                messages = with_tool_section(messages, tools)
        conversation = [{**turn, "content": self._content(turn["content"], bool(resized_sizes))} for turn in messages]
        return self._token_ids(self._rendered(conversation, template_args), resized_sizes)

    def encode_response(self, prompt_ids: NDArray[Any], response: str) -> NDArray[Any]:
        """The ids that the model would sample to give this response, with the end of its turn."""
        response.encode()  # raises a ValueError for lone surrogates
        before, _, after = self._sample_chat.partition(_REPLY)
        if self._opened_thought(prompt_ids):
            closing = "" if "think>" in response else "</think>\n\n"  # a thought that stays open would never score
            response = closing + response.strip().removeprefix("<think>").lstrip()
        elif before.endswith(" ") and not self.decode(prompt_ids[-1:]).endswith(" "):  # as after SmolVLM's "Assistant:"
            response = " " + response
        framing = self._unwritten_ids | set(self.barred_ids)

        def escaped(found: re.Match[str]) -> str:
            return self._escaped(found[0]) if self.tokenizer.convert_tokens_to_ids(found[0]) in framing else found[0]

        ends = [token for token in self._token_ids(after, []).tolist() if token in self.stop_ids] or self.stop_ids
        return np.append(self._token_ids(self._special_text.sub(escaped, response), []), np.int32(ends[0]))

    def tool_turn(
        self, replies: Sequence[Sequence[str | NDArray[Any]]], stop_id: int, template_args: Mapping[str, Any]
    ) -> NDArray[Any]:
        """The ids between a turn that ended in `stop_id` and the next: a user turn with each call's texts and images.

        It is rendered after a stand-in chat, since some templates change earlier turns when they render them again.
        """
        texts, sizes = [""], []  # an image stands between each two texts
        for index, reply in enumerate(replies):
            texts[-1] += "\n" * (index > 0) + REPLY_OPENING
            for part in reply:
                if isinstance(part, str):
                    # Breaks keep a tag, or a special token in two parts, from becoming that token.
                    texts[-1] += _REPLY_TAG.sub(f"<{_BREAK}", self._escaped(part)) + _BREAK * (len(reply) > 1)
                else:
                    sizes.append((part.shape[1], part.shape[0]))
                    texts.append("")
            texts[-1] += REPLY_CLOSING
        chat = [*self._sample_turns, {"role": "user", "content": self._parts(texts)}]
        ids = self._token_ids(self._rendered(chat, template_args).partition(_REPLY)[2], sizes)
        return ids[int(ids[0] == stop_id) :]

    def _rendered(self, conversation: Sequence[Mapping[str, Any]], template_args: Mapping[str, Any]) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                conversation, tokenize=False, add_generation_prompt=True, **template_args
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses these messages: {error}") from None

    def _token_ids(self, text: str, resized_sizes: Sequence[Size]) -> NDArray[Any]:
        ids: list[int] = []
        with _TOKENIZER_LOCK:
            for index, piece in enumerate(_ESCAPED.split(text)):
                if index % 2 == 0:
                    ids += self.tokenizer.encode(piece, add_special_tokens=False, verbose=False)
                elif piece:
                    special = self._special[int(piece)]
                    ids += self.tokenizer.encode(special, add_special_tokens=False, split_special_tokens=True)
        return np.array(self._expanded(ids, resized_sizes) if self.pixels else ids, np.int32)

    def decode(self, token_ids: NDArray[Any]) -> str:
        ids = [token for token in token_ids.tolist() if token not in self._unwritten_ids]
        return self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)

    def response(self, before: NDArray[Any], token_ids: NDArray[Any]) -> str:
        """One turn as a reward sees it, given the ids before it."""
        return self._opened_thought(before) + self.decode(token_ids)

    def as_response(self, text: str, prompt: Prompt) -> str:
        """Text that was decoded elsewhere, as `response` would have given it."""
        stops = (self.tokenizer.decode([token]) for token in self.stop_ids)
        text = next((text.removesuffix(stop) for stop in stops if stop and text.endswith(stop)), text)
        return self._opened_thought(prompt.token_ids) + text if "</think>" in text and "<think>" not in text else text

    def _opened_thought(self, before: NDArray[Any]) -> str:
        """The `<think>` that some templates write for the model, which is the start of its response."""
        found = re.search(r"<think>\s*$", self.decode(before[-_OPENING_TOKENS:]))
        return found[0] if found else ""

    def collapsed(self, token_ids: NDArray[Any]) -> list[int]:
        """The ids with one bare placeholder per image, for engines that expand them themselves."""
        if not self.pixels:
            return token_ids.tolist()
        before, after = self._wrapping
        is_image = token_ids == self.family.config.image_token_id
        edges = np.flatnonzero(np.diff(is_image, prepend=False, append=False))
        keep = np.ones(len(token_ids), bool)
        for start, end in edges.reshape(-1, 2):
            keep[start - len(before) : start] = keep[start + 1 : end + len(after)] = False
        return token_ids[keep].tolist()

    def _content(self, text: str, has_images: bool) -> str | list[dict[str, str]]:
        text.encode()  # raises a ValueError for lone surrogates, which the tokenizer cannot take
        return self._parts([self._escaped(piece) for piece in (text.split(IMAGE_MARK) if has_images else [text])])

    def _escaped(self, text: str) -> str:
        return self._special_text.sub(lambda found: _ESCAPE.format(self._special.index(found[0])), text)

    def _parts(self, pieces: Sequence[str]) -> str | list[dict[str, str]]:
        """A message's content, with an image between each two pieces."""
        if not self.pixels:
            return pieces[0]
        parts = [part for piece in pieces for part in ({"type": "image"}, {"type": "text", "text": piece})][1:]
        return [part for part in parts if part.get("text") != ""] or parts

    @cached_property
    def _wrapping(self) -> list[list[int]]:
        assert isinstance(self.family, VisionFamily)
        return [self.tokenizer.convert_tokens_to_ids(list(tokens)) for tokens in self.family.image_wrapping]

    def _expanded(self, ids: list[int], resized_sizes: Sequence[Size]) -> list[int]:
        assert self.pixels
        placeholder = self.family.config.image_token_id
        if ids.count(placeholder) != len(resized_sizes):
            raise ValueError(f"the chat template placed {ids.count(placeholder)} of {len(resized_sizes)} images")
        before, after = self._wrapping
        runs = iter([*before, *[placeholder] * self.pixels.token_count(size), *after] for size in resized_sizes)
        return [token for found in ids for token in (next(runs) if found == placeholder else (found,))]
