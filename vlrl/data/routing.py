"""Which domain takes a row, and what that domain adds to its prompt."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlrl.config.schema import Config
from vlrl.config.sections.domains import DomainConfig
from vlrl.data.problems import BadRow
from vlrl.data.rows import Row
from vlrl.errors import UserError
from vlrl.grading.options import unshown_options
from vlrl.rollout.tools.signature import Schema
from vlrl.rollout.tools.tool import tool_schemas
from vlrl.types import Message

if TYPE_CHECKING:
    from vlrl.models.pixels import PixelRule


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

    def messages_for(self, row: Row[Any]) -> list[Message]:
        """The row's messages with its options, the suffix and the system prompt."""
        dressed = [dict(message) for message in row.messages]
        last = next(message for message in reversed(dressed) if message["role"] == "user")
        last["content"] += (options := unshown_options(row.columns, row.messages))
        if self.prompt_suffix:
            spaced = self.prompt_suffix[0].isspace() or last["content"][-1:].isspace()
            space = "\n" * (self.prompt_suffix[0] != "\n") if options else " " * (not spaced)
            last["content"] += space + self.prompt_suffix
        if self.system_prompt is None:
            return dressed
        return [{"role": "system", "content": self.system_prompt}, *(m for m in dressed if m["role"] != "system")]


class Routing:
    """Assigns each row to a domain by its tag."""

    def __init__(self, config: Config) -> None:
        self.domains = {name: _domain(name, config) for name in config.domains}
        self.takers: dict[str, list[str]] = {}
        for name, domain in config.domains.items():
            for tag in dict.fromkeys(domain.tags):
                self.takers.setdefault(tag, []).append(name)

    def route(self, row: Row[Any], given_tag: str | None) -> tuple[str, Domain]:
        """The row's tag and its domain. Under a lone domain with no tags, a row with no tag takes the domain's name."""
        tag = given_tag or row.tag
        if not self.takers and len(self.domains) == 1:
            (domain,) = self.domains.values()
            return tag or domain.name, domain
        if tag is None and isinstance(row.columns.get("tag"), str):
            tag = row.columns["tag"].strip()
        if tag is None:
            raise BadRow(
                "has no tag (no data_source); give its file one in the config, {path: ..., tag: NAME}, or name the "
                "column, {path: ..., columns: {tag: NAME}}"
            )
        names = self.takers.get(tag, [])
        if not names:
            raise BadRow(f"no domain takes the tag {tag!r}; add it to a domain's tags (now {', '.join(self.takers)})")
        if len(names) > 1:
            raise BadRow(f"the tag {tag!r} is taken by the domains {' and '.join(names)}")
        return tag, self.domains[names[0]]

    def settings(self) -> list[Any]:
        """The routing settings that affect the data check, for its cache key."""
        return [
            (vars(domain) | {"config": domain.config.model_dump(include={"tags", "rewards"})})
            for domain in self.domains.values()
        ]


def _domain(name: str, config: Config) -> Domain:
    data, domain = config.data, config.domains[name]
    suffix = data.prompt_suffix if domain.prompt_suffix is None else domain.prompt_suffix
    system_prompt = None
    if path := domain.system_prompt_file or data.system_prompt_file:
        try:
            system_prompt = Path(path).expanduser().read_text(encoding="utf-8-sig").strip()
        except (OSError, UnicodeError) as error:
            key = f"domains.{name}" if domain.system_prompt_file else "data"
            reason = getattr(error, "strerror", "save it as UTF-8")
            raise UserError(f"{key}.system_prompt_file: cannot read {path}: {reason}") from None
    fits_images = not (domain.max_pixels or data.max_pixels)
    schemas = tool_schemas(name, domain)
    return Domain(name, domain, system_prompt, suffix or "", config.template_args(name), schemas, fits_images)


@dataclass(frozen=True)
class RowRules:
    """What a worker needs to make a prompt of a row."""

    routing: Routing
    pixels: dict[str, PixelRule]  # by domain; empty for a model that reads only text
    max_images: int
    max_prompt_tokens: int
    needs_response: bool = False  # in place of a truth, for supervised training
