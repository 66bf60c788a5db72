"""The settings that say which run a folder or a checkpoint belongs to."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from vlrl.config import Config
from vlrl.config.files import map_strings, public_values
from vlrl.config.keys import KeyPath
from vlrl.config.sections.grpo import Loss, UserLoss
from vlrl.workers.user_code import stable_name

Settings = dict[str, Any]
# These two are stored with the settings, and are never compared.
READER_KEY = "data.reader"  # This is the version of the code that made rows of the files.
EARLIER_DEFAULTS_KEY = "earlier_defaults"  # These are the run's first defaults, where they have changed since.

# How and where the run executes, and what it writes: a resumed run may change these.
_FREE = (
    "name output_dir model.path model.revision model.vision_cache_gib "
    "data.train.* data.eval.* data.workers data.cache_dir data.on_* "
    "data.timeout_seconds domains.*.workers domains.*.concurrency domains.*.timeout_seconds domains.*.retries "
    "rollout.engine rollout.colocate rollout.replicas rollout.parallel.* rollout.weight_transfer rollout.vllm.* "
    "rollout.server.* rollout.max_lag_steps train.ranks train.parallel.* train.steps train.epochs train.master_weights "
    "train.max_tokens_per_pack train.recompute train.offload train.compile "
    "reference.* placement.* eval.* checkpoint.* tracking.* guards.*"
)
# What the stored weights, optimizer state and step count mean. No continuation may change these.
_FIXED = "seed model.* *.m??_pixels rollout.prompts_per_step train.backend train.updates_per_step train.passes_per_step"
# These are compared as one value, so that an entry that comes or goes is a difference.
_WHOLE = (
    ".rewards",
    ".tools",
    ".environment",
    ".loss",
    ".distill",
    ".lora",
    ".processor_args",
    ".chat_template_args",
    ".overlong_buffer",
    ".tags",
    ".betas",
)


def matches(key: str, patterns: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns.split())


def flat_values(value: Any, key: str = "", whole: tuple[str, ...] = _WHOLE) -> Iterator[tuple[str, Any]]:
    """Flatten nested values to dotted keys. A key that ends in one of `whole` is not taken apart."""
    if not isinstance(value, dict | list) or key.endswith(whole):
        yield key, value
        return
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for name, inner in items:
        yield from flat_values(inner, f"{key}.{name}" if key else str(name), whole)


def _digest(content: bytes) -> str:
    return f"content {hashlib.sha256(content).hexdigest()[:12]}"


def weights_digest(folder: Path) -> str:
    """A fingerprint from samples of each weight file, which tells models apart without reading gigabytes."""
    samples = b""
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            for sixteenths in range(16):
                file.seek(path.stat().st_size * sixteenths // 16)
                samples += file.read(1 << 14)
    # Imported here, since it loads torch, and the report reads this module.
    from vlrl.models.adapters import has_adapter, read_settings

    if has_adapter(folder):  # Its scale is in its config, and its base may have moved.
        settings = read_settings(folder)
        scaling = [settings.get(key) for key in ("lora_alpha", "alpha_pattern", "use_rslora")]
        samples += json.dumps(scaling).encode()
    return _digest(samples)


def _is_function_option(path: KeyPath) -> bool:
    """The options of a user's function or class may be secrets, which are not stored and may be renewed."""
    if path[:2] == ("grpo", "loss"):
        return len(path) > 2 and path[2] != "type"
    is_within_function = len(path) > 2 and path[2] in ("rewards", "tools", "environment")
    return is_within_function and path[-1] not in ("weight", "only_if_correct")


def loss_setting(loss: Loss) -> dict[str, Any]:
    """The loss's type and the options that differ from their defaults, so that a later option changes nothing."""
    return {"type": loss.type, **loss.model_dump(mode="json", exclude_defaults=True)}


def run_settings(
    config: Config,
    *,
    model: Path,
    tokenizer: Any,
    frozen: Mapping[str, Path],
    dtype: str,
    data_fingerprint: str,
    reader_version: int,
    total_steps: int,
    earlier_defaults: Mapping[str, Any],
) -> Settings:
    """The settings that a resumed run is compared by. Files count by content, so a run can change machines."""
    values = map_strings(public_values(config, is_secret=_is_function_option), stable_name)
    settings = {key: value for key, value in flat_values(values) if not matches(key, _FREE)}
    for key, value in flat_values(config.model_dump(mode="json")):
        if key.endswith("system_prompt_file") and value:
            settings[key] = _digest(Path(value).expanduser().read_bytes())
    if not isinstance(config.grpo.loss, UserLoss):
        settings["grpo.loss"] = loss_setting(config.grpo.loss)
    for name in config.domains:
        environment = settings[f"domains.{name}.environment"] or {}
        for key in ("workers", "timeout_seconds"):  # A resumed run may change these.
            environment.pop(key, None)
    if not config.supervised:
        del settings["data.taught_turns"]
    if earlier_defaults:
        settings[EARLIER_DEFAULTS_KEY] = dict(earlier_defaults)
    settings["reference.path"] = None
    if config.reference.path:
        settings["reference.path"] = weights_digest(frozen.get("reference", model))
    settings["grpo.distill"] = None
    if config.grpo.distill:
        settings["grpo.distill"] = [weights_digest(frozen["teacher"]), config.grpo.distill.coef]
    return settings | {
        "model.path": weights_digest(model),
        "model.path's chat template": _digest(json.dumps(tokenizer.chat_template).encode()),
        "model.path's vocabulary": _digest(json.dumps(tokenizer.get_vocab(), sort_keys=True).encode()),
        "model.dtype": dtype,
        "data.train": f"rows {data_fingerprint[:12]}",
        READER_KEY: reader_version,
        "domains": list(config.domains),
        # Only a constant schedule stays the same when a run is made longer.
        "train.steps": None if config.train.schedule == "constant" else total_steps,
    }


def differences(stored: Settings, current: Settings, *, only_fixed: bool = False) -> list[str]:
    """The settings that differ. A key that one side lacks came with another release or domain, and is skipped."""
    lines = []
    for key, value in current.items():
        if key not in stored or key in (READER_KEY, EARLIER_DEFAULTS_KEY):
            continue
        if stored[key] != value and (not only_fixed or matches(key, _FIXED)):
            lines.append(f"  {key}: was {stored[key]}, is now {value}")
    return lines
