"""Which domain takes a row, and what that domain adds to its prompt."""

from __future__ import annotations

import glob
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from vlrl.config.schema import Config
from vlrl.config.sections.data import VideoConfig
from vlrl.config.sections.domains import DomainConfig
from vlrl.data.problems import BadRow
from vlrl.data.rows import Row
from vlrl.errors import UserError
from vlrl.rollout.tools.signature import Schema
from vlrl.rollout.tools.tool import offers_tools, tool_schemas
from vlrl.types import IMAGE_MARK, VIDEO_MARK, Message, split_at_marks

if TYPE_CHECKING:
    from vlrl.models.pixels import PixelRule

T = TypeVar("T")


class Chat(NamedTuple):
    """All that the chat template gets of a row."""

    messages: list[Message]
    tools: list[Schema]
    runs_tools: bool
    """Whether the tools are the domain's, whose calls are run. A row's own tools are only shown."""

    def in_order(self, images: Sequence[T], clips: Sequence[T]) -> list[T]:
        """The row's images and clips together, in the order of their marks."""
        if not images or not clips:
            return [*images, *clips]
        unplaced = {IMAGE_MARK: iter(images), VIDEO_MARK: iter(clips)}
        _, marks = split_at_marks(" ".join(message["content"] for message in self.messages), unplaced)
        return [next(unplaced[mark]) for mark in marks]


@dataclass(frozen=True)
class Domain:
    """A domain's settings, with those that it takes from `data` filled in."""

    name: str
    config: DomainConfig
    system_prompt: str | None
    prompt_suffix: str
    template_args: dict[str, Any]
    tool_schemas: list[Schema]
    fits_images: bool
    """Whether images are shrunk to fit the prompt, as they are when no pixel limit is set."""
    video: dict[str, Any]
    """The keys of `video` that the domain or `data` sets."""
    prompts_model: bool
    """If no model gets the prompt, a row may lack the images that its placeholders stand for."""

    def chat_for(self, row: Row[Any]) -> Chat:
        """Add the row's options, the suffix, the system prompt and the tools to its messages."""
        messages = [dict(message) for message in row.messages]
        question = next(message for message in reversed(messages) if message["role"] == "user")
        question["content"] += row.option_lines
        if not self.prompts_model and not row.images:
            for message in messages:
                message["content"] = message["content"].replace(IMAGE_MARK, "")
        if row.has_prompt:
            question["content"] = self.with_suffix(question["content"], ends_with_options=bool(row.option_lines))
        else:
            question["content"] += self.prompt_suffix
        if self.system_prompt is not None:
            turns = [message for message in messages if message["role"] != "system"]
            messages = [{"role": "system", "content": self.system_prompt}, *turns]
        if offers_tools(self.config, row.columns):
            return Chat(messages, self.tool_schemas, runs_tools=True)
        return Chat(messages, row.tools, runs_tools=False)

    def with_suffix(self, question: str, ends_with_options: bool = False) -> str:
        if not self.prompt_suffix:
            return question
        return question + self._gap_before_suffix(question, ends_with_options) + self.prompt_suffix

    def _gap_before_suffix(self, question: str, ends_with_options: bool) -> str:
        if ends_with_options:
            return "" if self.prompt_suffix.startswith("\n") else "\n"
        has_space = self.prompt_suffix[0].isspace() or question[-1:].isspace()
        return "" if has_space else " "


class Routing:
    """Assigns each row to a domain by its tag."""

    def __init__(self, config: Config, prompts_model: bool = True) -> None:
        self.prompts_model = prompts_model
        self.domains = {name: _domain(name, config, prompts_model) for name in config.domains}
        self.takers: dict[str, list[str]] = {}
        """The domains that list each tag or pattern."""
        for name, domain in config.domains.items():
            for tag in dict.fromkeys(domain.tags):
                self.takers.setdefault(tag, []).append(name)

    def route(self, row: Row[Any], given_tag: str | None) -> tuple[str, Domain]:
        """Return the row's tag and its domain. A domain that takes every row gives its name to those with no tag."""
        tag = given_tag or row.tag
        if not self.takers and len(self.domains) == 1:
            (domain,) = self.domains.values()
            return tag or domain.name, domain
        if tag is None and isinstance(row.columns.get("tag"), str):
            tag = row.columns["tag"].strip()
        if tag is None and "*" in self.takers:
            name = self.takers["*"][0]
            return name, self.domains[name]
        if tag is None:
            raise BadRow(
                "has no tag (no data_source); give its file one in the config, {path: ..., tag: NAME}, or name the "
                "column, {path: ..., columns: {tag: NAME}}"
            )
        names = self.takers.get(tag) or self._takers_by_pattern(tag)
        if not names:
            raise BadRow(f"no domain takes the tag {tag!r}; add it to a domain's tags (now {', '.join(self.takers)})")
        if len(names) > 1:
            raise BadRow(f"the tag {tag!r} is taken by the domains {' and '.join(names)}; list it by name in one")
        return tag, self.domains[names[0]]

    def _takers_by_pattern(self, tag: str) -> list[str]:
        """A pattern gives way to a narrower one, as `*` does to `coco*`. Other overlaps are for the user to settle."""
        patterns = [pattern for pattern in self.takers if glob.has_magic(pattern) and fnmatchcase(tag, pattern)]
        names: list[str] = []
        for pattern in patterns:
            has_narrower = any(other != pattern and fnmatchcase(other, pattern) for other in patterns)
            if not has_narrower:
                names += self.takers[pattern]
        return list(dict.fromkeys(names))

    def settings(self) -> list[Any]:
        """The routing settings that affect the data check, for its cache key."""
        return [
            (vars(domain) | {"config": domain.config.model_dump(include={"tags", "rewards", "environment"})})
            for domain in self.domains.values()
        ]


def _domain(name: str, config: Config, prompts_model: bool) -> Domain:
    data = config.data
    domain = config.domains[name]
    suffix = data.prompt_suffix if domain.prompt_suffix is None else domain.prompt_suffix
    return Domain(
        name=name,
        config=domain,
        system_prompt=_system_prompt(name, config),
        prompt_suffix=suffix or "",
        template_args=config.template_args(name),
        tool_schemas=tool_schemas(name, domain),
        fits_images=not (domain.max_pixels or data.max_pixels),
        video=_video_settings(data.video) | _video_settings(domain.video),
        prompts_model=prompts_model,
    )


def _video_settings(section: VideoConfig | None) -> dict[str, Any]:
    return section.model_dump(exclude_none=True) if section else {}


def _system_prompt(name: str, config: Config) -> str | None:
    own_path = config.domains[name].system_prompt_file
    path = own_path or config.data.system_prompt_file
    if not path:
        return None
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        section = f"domains.{name}" if own_path else "data"
        reason = getattr(error, "strerror", "save it as UTF-8")
        raise UserError(f"{section}.system_prompt_file: cannot read {path}: {reason}") from error


@dataclass(frozen=True)
class RowRules:
    """What a worker needs to make a prompt of a row."""

    routing: Routing
    pixels: dict[str, PixelRule]
    """Each domain's rule. There are none for a model that reads only text."""
    max_images: int
    max_prompt_tokens: int
    taught_turns: Literal["all", "last"] | None = None
    """The turns that `vlrl sft` teaches. It is None for every other command."""
    takes_clips: bool = False
    needs_response: bool = False
    """Whether rows need a response in place of a truth, as they do for supervised training."""
