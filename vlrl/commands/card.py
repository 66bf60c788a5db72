"""Gathers what a run's model card says, from its config and its model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlrl.config import Config
from vlrl.data.routing import Domain, Routing
from vlrl.models.family import Family, VisionFamily
from vlrl.models.pixels import PixelRule
from vlrl.processing.prompts import PromptFormat
from vlrl.runs.model_card import EXAMPLE_QUESTION, DomainUsage, ModelCard


def model_card(config: Config, prompt_format: PromptFormat) -> ModelCard:
    """A card is published with its model, so it names a local base model without its path."""
    base = Path(config.model.path).expanduser()
    is_on_hub = not base.exists()
    domains = Routing(_with_references(config)).domains.values()
    trained_first = sorted(domains, key=lambda domain: domain.config.probability == 0)
    base_name = config.model.path if is_on_hub else base.resolve().name
    rules = prompt_format.domain_pixels(config)
    return ModelCard(
        base_name=base_name,
        base_is_on_hub=is_on_hub,
        method="supervised fine-tuning" if config.supervised else "reinforcement learning",
        domains=[_usage(domain, config, prompt_format.family, rules) for domain in trained_first],
    )


def _with_references(config: Config) -> Config:
    """A suffix that came from the environment may hold a secret, so the card shows the reference that was written."""

    def shown(section: Any, path: tuple[str, ...]) -> Any:
        reference = config._from_environment.get((*path, "prompt_suffix"))
        return section.model_copy(update={"prompt_suffix": reference}) if reference else section

    domains = {name: shown(domain, ("domains", name)) for name, domain in config.domains.items()}
    return config.model_copy(update={"data": shown(config.data, ("data",)), "domains": domains})


def _usage(domain: Domain, config: Config, family: Family, rules: Mapping[str, PixelRule]) -> DomainUsage:
    pixel_limits = None
    processor_args = {}
    if isinstance(family, VisionFamily):
        rule = rules[domain.name]
        pixel_limits = rule.min_pixels, rule.max_pixels
        processor_args = family.processor_args(rule)
    return DomainUsage(
        name=domain.name,
        system_prompt=domain.system_prompt,
        prompt_suffix=domain.prompt_suffix,
        example_text=domain.with_suffix(EXAMPLE_QUESTION),
        template_args=domain.template_args,
        pixel_limits=pixel_limits,
        processor_args=processor_args,
        max_completion_tokens=config.completion_tokens(domain.name),
    )
