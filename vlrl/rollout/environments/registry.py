"""From a domain's config to its environment: checked without running it, or started."""

from collections.abc import Collection
from contextlib import ExitStack, closing

from vlrl.config import Config
from vlrl.errors import UserError, missing_extra, suggest
from vlrl.processing.prompts import PromptFormat
from vlrl.rollout.environments.base import Environment
from vlrl.rollout.environments.hosted import BUILT_INS
from vlrl.rollout.environments.stateful import StatefulEnvironment
from vlrl.rollout.environments.tools import ToolEnvironment
from vlrl.rollout.tools.toolbox import Toolbox
from vlrl.types import BoxFrame
from vlrl.workers.user_code import check_named


def check_environments(config: Config) -> None:
    """Refuse an environment that cannot exist, without importing the user's code."""
    for name, domain in config.domains.items():
        if domain.environment:
            try:
                _check(domain.environment.type, domain.environment.options)
            except ValueError as error:
                raise UserError(f"domains.{name}.environment: {error}") from error


def _check(kind: str, options: dict[str, object]) -> None:
    if kind == "gymnasium":
        if "id" not in options or "actions" not in options:
            raise ValueError("give the game's `id` and a name for each of its `actions`, as in [left, down, right, up]")
        message = missing_extra("gymnasium", "gymnasium", "type: gymnasium")
        if message:
            raise ValueError(message)
    elif kind == "trl":
        if not isinstance(options.get("factory"), str):
            raise ValueError('give the class as `factory`, as in "game.py:Game"')
        check_named(str(options["factory"]))
    elif ":" in kind:
        check_named(kind)
    else:
        raise ValueError(f"unknown type {kind!r}; {suggest(kind, BUILT_INS)} (write your own as file.py:name)")


def start_environments(
    config: Config, names: Collection[str], prompt_format: PromptFormat, box_frame: BoxFrame | None, stack: ExitStack
) -> dict[str, Environment]:
    """The environments of these domains, where they have one. Their workers load in the background."""
    domains = {name: config.domains[name] for name in names}
    toolbox = Toolbox(domains, prompt_format.domain_pixels(config), box_frame)
    stack.callback(toolbox.workers.close)
    environments: dict[str, Environment] = {}
    for name, domain in domains.items():
        if domain.environment:
            environments[name] = stack.enter_context(closing(StatefulEnvironment(config, name, prompt_format)))
        elif domain.tools:
            environments[name] = ToolEnvironment(domain, toolbox, prompt_format, config.template_args(name))
    return environments
