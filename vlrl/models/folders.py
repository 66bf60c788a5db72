"""From what a user calls a model to a local folder that has its config, tokenizer and weights."""

import hashlib
import json
import os
import re
from pathlib import Path

from filelock import FileLock
from huggingface_hub import cached_assets_path, snapshot_download
from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

from vlrl.config.sections.model import ModelConfig
from vlrl.errors import UserError
from vlrl.models.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, has_adapter, read_settings
from vlrl.models.files import read_json

BASE_FILE = "vlrl_base.json"  # In a folder of links, this says where the adapter's base came from.
_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model")
# The files of each set override one another, so a model takes a set whole from the adapter or whole from its base.
_ALTERNATIVES = (("chat_template.json", "chat_template.jinja"), ("preprocessor_config.json", "processor_config.json"))


def configured_folder(model: ModelConfig, *, weights: bool = True) -> Path:
    """The folder of `model.path`, at `model.revision`."""
    if model.revision and Path(model.path).expanduser().exists():
        raise UserError(f"model.revision: it pins a model on the hub, but {model.path} is a local folder; remove it")
    return model_folder(model.path, model.revision, weights=weights)


def model_folder(path: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """The local folder of a model folder, checkpoint, finished run, PEFT adapter or hub name."""
    folder = _find(path, revision, weights)
    if has_adapter(folder) and not (folder / "config.json").is_file():
        return _joined_with_base(folder, weights)
    return folder


def _find(path: str, revision: str | None, weights: bool) -> Path:
    local = Path(path).expanduser()
    if (local / "config.json").is_file() or has_adapter(local):
        return local.absolute()
    if (local / "model" / "config.json").is_file():
        return local.absolute() / "model"
    if local.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", path):
        raise UserError(
            f"model {path}: not a folder with a config.json, a checkpoint, an adapter, or a hub name (owner/model)"
        )
    return _download(path, revision, weights)


def _download(name: str, revision: str | None, weights: bool) -> Path:
    weight_files = "*.safetensors" if weights else ADAPTER_WEIGHTS  # An adapter's are small, so they always come.
    patterns = [*_SMALL_FILES, weight_files]
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except GatedRepoError as error:
        raise UserError(
            f"model {name}: it is gated. Accept its terms at https://huggingface.co/{name}, and then log in with "
            "`hf auth login`, or put that account's token in HF_TOKEN"
        ) from error
    except RevisionNotFoundError as error:
        raise UserError(f"model {name}: the hub has no branch, tag or commit of it called {revision}") from error
    except Exception as error:  # The hub client's errors share no base class.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"model {name}: no such folder, and the hub did not give it: {reason}") from error


def _joined_with_base(adapter: Path, weights: bool) -> Path:
    """A folder of links in which the adapter lies beside its base's weights, so that all other code sees one layout."""
    settings = read_settings(adapter)
    base_name = settings.get("base_model_name_or_path")
    revision = settings.get("revision")
    fix = f"set base_model_name_or_path in {adapter / ADAPTER_CONFIG}"
    if not base_name or not isinstance(base_name, str):
        raise UserError(f"adapter {adapter}: it names no base model; {fix}")
    try:
        base = _find(base_name, revision, weights)
    except UserError as error:
        raise UserError(f"adapter {adapter}: its base cannot be loaded. If that has moved, {fix}. {error}") from error
    if not (base / "config.json").is_file():
        raise UserError(f"adapter {adapter}: its base, {base_name}, is not a whole model; {fix}")
    if Path(base_name).expanduser().exists():
        base_name = str(base)

    key = hashlib.sha256(f"{adapter}\n{base}".encode()).hexdigest()[:16]
    try:
        joined = cached_assets_path("vlrl", "adapters", key, assets_dir=os.environ.get("VLRL_CACHE_DIR") or None)
        with FileLock(joined.with_suffix(".lock")):
            _link(joined, _files_by_name(adapter, base))
            if not (joined / BASE_FILE).exists():
                (joined / BASE_FILE).write_text(json.dumps({"name": base_name, "revision": revision}))
    except OSError as error:
        raise UserError(f"adapter {adapter}: {error}; set VLRL_CACHE_DIR to a folder that can be written") from error
    return joined.absolute()


def _files_by_name(adapter: Path, base: Path) -> dict[str, Path]:
    """A tokenizer, a template or a processor that was saved with the adapter is the one that it was trained with."""
    own = _matching_files(adapter, (*_SMALL_FILES, ADAPTER_WEIGHTS))
    inherited = _matching_files(base, (*_SMALL_FILES, "*.safetensors"))
    replaced = {ADAPTER_WEIGHTS, BASE_FILE}
    for names in _ALTERNATIVES:
        if own.keys() & names:
            replaced.update(names)
    kept = {name: path for name, path in inherited.items() if name not in replaced}
    return kept | own


def _matching_files(folder: Path, patterns: tuple[str, ...]) -> dict[str, Path]:
    return {path.name: path for pattern in patterns for path in folder.glob(pattern)}


def _link(folder: Path, targets: dict[str, Path]) -> None:
    """Links that are already right are left alone, since another process may be reading them."""
    for link in folder.iterdir():
        if link.is_symlink() and link.readlink() != targets.get(link.name):
            link.unlink()
    for name, target in targets.items():
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(target)


def base_for_adapters(model: ModelConfig, folder: Path) -> tuple[str, str | None]:
    """The name and revision under which PEFT finds the weights in `folder`, which is that of `model.path`."""
    base = read_json(folder / BASE_FILE)
    if base:
        return base["name"], base["revision"]
    if Path(model.path).expanduser().exists():
        return str(folder), None  # PEFT cannot find a model inside a run's folder.
    return model.path, model.revision
