"""A domain's stateless tools, as an environment that answers the calls in each turn."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vlrl.config.sections.domains import DomainConfig
from vlrl.processing.prompts import PromptFormat
from vlrl.rollout.environments.base import Action, Reaction
from vlrl.rollout.tools.syntax import written_calls
from vlrl.rollout.tools.tool import offers_tools
from vlrl.rollout.tools.toolbox import Toolbox
from vlrl.types import Completion, Prompt, Turn


@dataclass(frozen=True)
class ToolEnvironment:
    domain: DomainConfig
    toolbox: Toolbox
    """All domains have the same one, so that those with the same tools share workers."""
    prompt_format: PromptFormat
    template_args: dict[str, Any]
    needs_reset = False

    def sessions(self, prompt: Prompt, count: int) -> Sequence["ToolSession"]:
        if not offers_tools(self.domain, prompt.columns) or self.domain.max_turns == 1:
            return []
        return [ToolSession(self, prompt) for _ in range(count)]

    async def reset(self, prompt: Prompt, sessions: Sequence[Any]) -> Prompt:
        return prompt

    def wait_ready(self) -> None:
        self.toolbox.workers.wait_ready()

    def close(self) -> None:
        self.toolbox.workers.close()


@dataclass
class ToolSession:
    environment: ToolEnvironment
    prompt: Prompt
    error: str | None = None

    async def step(self, action: Action) -> Reaction:
        environment = self.environment
        calls = written_calls(action.text)
        if action.was_cut:
            return Reaction(Turn(text=action.text), "length")
        if not calls:
            return Reaction(Turn(text=action.text), "done")
        if action.is_last:
            return Reaction(Turn(text=action.text), "max_turns")

        max_images = environment.domain.max_tool_images - action.images_so_far
        answered = await environment.toolbox.run(self.prompt, calls, max_images, action.room_tokens)
        replies = [parts for _, parts in answered]
        turn = Turn(text=action.text, calls=tuple(call for call, _ in answered))
        token_ids = environment.prompt_format.tool_turn(replies, action.last_token_id, environment.template_args)
        images = tuple(part for parts in replies for part in parts if not isinstance(part, str))
        return Reaction(turn, token_ids=token_ids, media=images)

    async def close(self, episode: Completion) -> Completion:
        return episode

    def abandon(self) -> None:
        """Tools keep no state."""
