"""The format of run folders and checkpoints, and all that is needed to open and resume those of earlier releases.

Stored files are never rewritten in place. They are upgraded as they are read, so other code sees only today's format.
"""

import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from vlrl.config import Config, load_config
from vlrl.config.sections.data import Source
from vlrl.config.sections.domains import RewardConfig
from vlrl.config.sections.grpo import GrpoConfig
from vlrl.errors import UserError
from vlrl.runs.settings import EARLIER_DEFAULTS_KEY, READER_KEY, Settings, loss_setting

log = logging.getLogger("vlrl")
SectionT = TypeVar("SectionT", bound=BaseModel)
FORMAT_VERSION = 3
# Version 1 passed over these columns, and asked about none. In a run's earlier defaults, this key lists them.
_UNUSED_KEY = "data.*.columns.unused"
_UNUSED_IN_VERSION_1 = ["*", "hint", "history", "split", "tools"]
# Until version 3, `unused: ["*"]` also covered the columns that clips are now read from. This key lists them.
_UNDER_STAR_KEY = "data.*.columns.unused.*"
_CLIP_COLUMNS = ["videos", "video", "path"]
_COPY_SECONDS = 2  # A copy of a whole project may write the data a moment after the run.


def read_versioned(path: Path) -> dict[str, Any]:
    """Read a run.json or a state.json, in today's format."""
    try:
        stored = json.loads(path.read_text())
        version = int(stored["format_version"])
        if version == 1 and "settings" in stored:
            stored["settings"] = _settings_from_version_1(stored["settings"], path.parent / "model")
        if version <= 2 and "settings" in stored:
            stored["settings"] = _settings_from_version_2(stored["settings"], path.parent / "model")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path.parent} was not written by vlrl, or is damaged: {path.name}: {error}") from error
    if version > FORMAT_VERSION:
        raise UserError(f"{path.parent} has format version {version}, and this vlrl reads {FORMAT_VERSION}; upgrade it")
    return stored


def _settings_from_version_1(stored: Settings, model_folder: Path) -> Settings:
    # The first runs of version 1 predate these keys, and did what these values do.
    settings = {
        "grpo.loss": {"type": "clip"},
        "grpo.advantage.estimator": "grpo",
        "grpo.importance_mode": "truncate",
        "grpo.distill": None,
        **{f"domains.{name}.tools": [] for name in stored["domains"]},
        **{f"domains.{name}.environment": None for name in stored["domains"]},
        **stored,
    }
    settings["grpo.loss"] = loss_setting(GrpoConfig(loss=settings["grpo.loss"]).loss)
    settings["data.seed"] = stored["seed"]
    earlier_defaults = {"data.seed": stored["seed"], "data.on_overlong": "skip", "eval.temperature": 0.0}
    earlier_defaults[_UNUSED_KEY] = _UNUSED_IN_VERSION_1
    if settings["grpo.loss"]["type"] == "sft":
        settings["data.taught_turns"] = "last"
        earlier_defaults["data.taught_turns"] = "last"
    for name in stored["domains"]:
        earlier_defaults[f"domains.{name}.on_error"] = stored[f"domains.{name}.on_error"]
        rewards = stored[f"domains.{name}.rewards"]
        settings[f"domains.{name}.rewards"] = [RewardConfig(**reward).model_dump(mode="json") for reward in rewards]

    # Version 1 never fitted images to the prompt. Naming the model's own limit keeps them as they were.
    processor_path = model_folder / "preprocessor_config.json"
    if stored["data.max_pixels"] is None and processor_path.exists():
        max_pixels = json.loads(processor_path.read_text()).get("max_pixels")
        settings["data.max_pixels"] = max_pixels
        earlier_defaults["data.max_pixels"] = max_pixels
    return settings | {EARLIER_DEFAULTS_KEY: earlier_defaults}


def _settings_from_version_2(stored: Settings, model_folder: Path) -> Settings:
    """Until version 3, no model saw a clip, and SmolVLM saw each image as one tile, resized once."""
    earlier_defaults = stored.get(EARLIER_DEFAULTS_KEY, {}) | {_UNDER_STAR_KEY: _CLIP_COLUMNS}
    stored = stored | {EARLIER_DEFAULTS_KEY: earlier_defaults}
    config_path = model_folder / "config.json"
    if not config_path.exists():  # A run's folder has no model until it has finished. Its checkpoints have theirs.
        return stored
    if json.loads(config_path.read_text()).get("model_type") != "idefics3":
        return stored | {"model.processor_args": {}}
    one_tile = {"model.processor_args": {"do_image_splitting": False, "do_resize": False}}
    return stored | one_tile | {EARLIER_DEFAULTS_KEY: earlier_defaults | one_tile}


def with_earlier_defaults(config: Config, earlier_defaults: Mapping[str, Any]) -> Config:
    """The config with each key that it leaves unset at the default that a stored run began with."""
    data = _with_defaults(config.data, "data", earlier_defaults)
    if _UNUSED_KEY in earlier_defaults:
        unused = earlier_defaults[_UNUSED_KEY]
        train = [_with_unused(source, unused) for source in config.data.train]
        held_out = [_with_unused(source, unused) for source in config.data.eval]
        # The run's rows passed its own release's check, so one that is bad today must not keep it from going on.
        data = data.model_copy(update={"train": train, "eval": held_out, "on_bad_row": "skip"})
    if _UNDER_STAR_KEY in earlier_defaults:
        unused = earlier_defaults[_UNDER_STAR_KEY]
        train = [_with_unused_under_star(source, unused) for source in data.train]
        held_out = [_with_unused_under_star(source, unused) for source in data.eval]
        data = data.model_copy(update={"train": train, "eval": held_out})
    evaluation = _with_defaults(config.eval, "eval", earlier_defaults)
    domains = {
        name: _with_defaults(domain, f"domains.{name}", earlier_defaults) for name, domain in config.domains.items()
    }
    model = _with_defaults(config.model, "model", earlier_defaults)
    return config.model_copy(update={"model": model, "data": data, "eval": evaluation, "domains": domains})


def _with_unused(source: Source, names: list[str]) -> Source:
    unused = list(dict.fromkeys([*source.columns.unused, *names]))
    return source.model_copy(update={"columns": source.columns.model_copy(update={"unused": unused})})


def _with_unused_under_star(source: Source, names: list[str]) -> Source:
    return _with_unused(source, names) if "*" in source.columns.unused else source


def _with_defaults(section: SectionT, prefix: str, defaults: Mapping[str, Any]) -> SectionT:
    changes = {}
    for name, value in section:
        is_set = name in section.model_fields_set and value not in (None, {})
        if f"{prefix}.{name}" in defaults and not is_set:
            changes[name] = defaults[f"{prefix}.{name}"]
    return section.model_copy(update=changes)


def as_read_today(
    stored: Settings, saved: Path, current: Settings, config: Config, data_modified: Callable[[], float]
) -> Settings:
    """`stored`, without the differences from `current` that come from this release and not from the user."""
    began_in_version_1 = _UNUSED_KEY in stored.get(EARLIER_DEFAULTS_KEY, {})
    if began_in_version_1:
        stored = _with_secrets_hidden(stored, current)
    if stored["data.train"] == current["data.train"] or stored.get(READER_KEY) == current[READER_KEY]:
        return stored
    earlier = _config_of(saved, config)
    if not earlier or _data_files(earlier) != _data_files(config):
        return stored
    if data_modified() > saved.stat().st_mtime + _COPY_SECONDS:
        return stored
    log.warning(
        "data.train is unchanged, but this release reads some of its rows differently than the one that wrote %s. "
        "The run goes on with the rows as they are read now, so their order may differ from an unbroken run's",
        saved,
    )
    stored = stored | {"data.train": current["data.train"]}
    counts_epochs = config.train.steps is None and earlier.train.steps is None
    if counts_epochs and earlier.train.epochs == config.train.epochs:
        stored["train.steps"] = current["train.steps"]  # The run's length follows the number of rows.
    return stored


def _with_secrets_hidden(stored: Settings, current: Settings) -> Settings:
    """Version 1 stored the value of a loss's option that came from the environment. Today it is the reference."""
    references = {key: value for key, value in current["grpo.loss"].items() if "${" in str(value)}
    return stored | {"grpo.loss": stored["grpo.loss"] | references}


def _data_files(config: Config) -> list[dict[str, Any]]:
    """The training sources, apart from `columns.unused`, which a later release may ask a stored run to add."""
    return [source.model_dump(exclude={"columns": {"unused"}}) for source in config.data.train]


def _config_of(saved: Path, config: Config) -> Config | None:
    """The config of the run that wrote `saved`, if it can still be read."""
    for folder in (Path(config.output_dir).expanduser(), *saved.parents):
        if (folder / "run.json").exists():
            try:
                return load_config(folder / "config.yaml")
            except UserError:
                return None
    return None
