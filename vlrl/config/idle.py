"""Keys that are set, and that the rest of the config leaves without an effect."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from vlrl.config.schema import Config


def idle_keys(config: Config) -> Iterator[str]:
    """A warning for each reason that applies. A key at its default does not count."""
    data = config.data
    rollout = config.rollout
    train = config.train
    grpo = config.grpo
    read_sections = config.engine_role.kind.sections
    unread_sections = [f"rollout.{name}" for name in ("vllm", "server") if name not in read_sections]
    # Each row has some keys, whether they are without effect in this config, and why.
    table = [
        (" ".join(unread_sections), True, f"rollout.engine is {rollout.engine}"),
        (
            "reference grpo.kl_estimator",
            not (config.uses_reference or grpo.distill or config.supervised),
            "grpo.kl_coef is 0",
        ),
        ("reference.path", not config.uses_reference and grpo.distill, "grpo.kl_coef is 0"),
        ("grpo.advantage.scale", grpo.advantage.estimator != "grpo", "grpo.advantage.estimator is not grpo"),
        ("grpo.dual_clip", grpo.loss.type != "clip", "grpo.loss is not clip"),
        ("grpo.clip_low grpo.clip_high", grpo.loss.type not in ("clip", "cispo"), "grpo.loss is not clip or cispo"),
        ("grpo.importance_mode", grpo.importance_cap is None, "grpo.importance_cap is null"),
        ("train.min_learning_rate", train.schedule == "constant", "train.schedule is constant"),
        ("train.decay_norms_and_biases", not train.weight_decay, "train.weight_decay is 0"),
        ("model.vision_cache_gib", not (config.model.freeze_vision or config.model.lora), "the tower is not frozen"),
        ("eval", not data.evaluates and config.eval.every_steps != 0, "there is no data.eval and no holdout"),
        ("eval.top_p eval.top_k", not config.eval_temperature, "eval.temperature is 0"),
        ("checkpoint.keep checkpoint.optimizer", not config.checkpoint.saves, "checkpoint.every_steps is 0"),
    ]
    for keys, applies, reason in table:
        changed_keys = [name for key in keys.split() for name in _changed(config, key)]
        if applies and changed_keys:
            yield f"{', '.join(changed_keys)}: no effect, since {reason}"
    for split in ("train", "eval"):
        for index, source in enumerate(getattr(data, split)):
            if source.tag and source.columns.tag:
                yield f"data.{split}.{index}.columns.tag: no effect, since `tag` gives every row its tag"
    for key in ("system_prompt_file", "prompt_suffix", "chat_template_args"):
        if getattr(data, key) and all(getattr(domain, key) is not None for domain in config.domains.values()):
            yield f"data.{key}: no effect, since every domain sets this key"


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
