"""Keys that are set, and that the rest of the config leaves without an effect."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from vlrl.config.engines import ENGINES
from vlrl.config.schema import Config


def idle_keys(config: Config) -> Iterator[str]:
    """Yield a warning for each reason that applies. A key at its default does not count."""
    for keys, reason in _unread_keys(config):
        changed_keys = [name for key in keys for name in _changed(config, key)]
        if changed_keys:
            yield f"{', '.join(changed_keys)}: no effect, since {reason}"
    data = config.data
    for split in ("train", "eval"):
        for index, source in enumerate(getattr(data, split)):
            if source.tag and source.columns.tag:
                yield f"data.{split}.{index}.columns.tag: no effect, since `tag` gives every row its tag"
    for key in ("system_prompt_file", "prompt_suffix", "chat_template_args"):
        if getattr(data, key) and all(getattr(domain, key) is not None for domain in config.domains.values()):
            yield f"data.{key}: no effect, since every domain sets this key"


def _unread_keys(config: Config) -> Iterator[tuple[list[str], str]]:
    """Yield keys or whole sections that nothing reads under this config, with the reason."""
    train = config.train
    grpo = config.grpo
    yield _other_engines_sections(config), f"rollout.engine is {config.rollout.engine}"
    if not config.uses_reference:
        if grpo.distill:  # The teacher runs as the rest of `reference` says.
            yield ["reference.path"], "grpo.kl_coef is 0"
        elif not config.supervised:
            yield ["reference", "grpo.kl_estimator"], "grpo.kl_coef is 0"
    if grpo.advantage.estimator != "grpo":
        yield ["grpo.advantage.scale"], "grpo.advantage.estimator is not grpo"
    if grpo.loss.type != "clip":
        yield ["grpo.dual_clip"], "grpo.loss is not clip"
    if grpo.loss.type not in ("clip", "cispo"):
        yield ["grpo.clip_low", "grpo.clip_high"], "grpo.loss is not clip or cispo"
    if grpo.importance_cap is None:
        yield ["grpo.importance_mode"], "grpo.importance_cap is null"
    if train.schedule == "constant":
        yield ["train.min_learning_rate"], "train.schedule is constant"
    if not train.weight_decay:
        yield ["train.decay_norms_and_biases"], "train.weight_decay is 0"
    if not config.model.freeze_vision and not config.model.lora:
        yield ["model.vision_cache_gib"], "the tower is not frozen"
    if not config.data.evaluates and config.eval.every_steps != 0:
        yield ["eval"], "there is no data.eval and no holdout"
    if not config.eval_temperature:
        yield ["eval.top_p", "eval.top_k"], "eval.temperature is 0"
    if not config.checkpoint.saves:
        yield ["checkpoint.keep", "checkpoint.optimizer"], "checkpoint.every_steps is 0"


def _other_engines_sections(config: Config) -> list[str]:
    all_sections = dict.fromkeys(name for kind in ENGINES.values() for name in kind.sections)
    return [f"rollout.{name}" for name in all_sections if name not in config.engine_role.kind.sections]


def _changed(section: Any, key: str, prefix: str = "") -> Iterator[str]:
    """Yield the dotted key if it differs from its default. For a whole section, yield each of its keys that does."""
    name, _, rest = key.partition(".")
    value = getattr(section, name)
    if rest:
        yield from _changed(value, rest, f"{prefix}{name}.")
    elif isinstance(value, BaseModel):
        for inner in type(value).model_fields:
            yield from _changed(value, inner, f"{prefix}{name}.")
    elif value != type(section).model_fields[name].default:
        yield prefix + name
