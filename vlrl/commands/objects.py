"""Python objects in a config mapping. Each becomes a file in the cache, so that every process of a run can read it."""

import hashlib
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlrl.data.read.cache import cache_folder
from vlrl.errors import UserError
from vlrl.system.atomic import new_file
from vlrl.workers.user_code import store_function

_FUNCTION_KEYS = ("rewards", "tools", "type", "function", "loss", "estimator")


def with_objects_as_paths(config: Mapping[str, Any]) -> dict[str, Any]:
    data = config.get("data")
    cache_dir = data.get("cache_dir") if isinstance(data, Mapping) else None
    folder = cache_folder(cache_dir and os.fspath(cache_dir)) / "objects"
    return _converted(config, (), folder)


def _converted(value: Any, keys: tuple[str, ...], folder: Path) -> Any:
    """`keys` is the value's place in the config."""
    module = type(value).__module__
    if _is_from_datasets(value):
        return _as_config_text(_stored_dataset(value, folder, ".".join(keys)))
    if module.startswith("omegaconf"):  # Its interpolations are resolved later.
        return value
    if module == "numpy" and hasattr(value, "tolist"):  # A sweep over np.logspace gives such numbers.
        return _converted(value.tolist(), keys, folder)
    if isinstance(value, Mapping):
        return {key: _converted(inner, (*keys, str(key)), folder) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_converted(inner, keys, folder) for inner in value]
    if callable(value) and keys[-1] in _FUNCTION_KEYS:
        return _as_config_text(store_function(value, folder, ".".join(keys)))
    if isinstance(value, os.PathLike):
        return _as_config_text(value)
    return value


def _as_config_text(path: str | os.PathLike[str]) -> str:
    """Escape what OmegaConf would take for an interpolation."""
    return os.fspath(path).replace("${", "\\${")


def _is_from_datasets(value: Any) -> bool:
    datasets = sys.modules.get("datasets")  # It is slow to import, and is loaded already if the caller has one.
    kinds = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")
    return datasets is not None and isinstance(value, tuple(getattr(datasets, kind) for kind in kinds))


def _stored_dataset(dataset: Any, folder: Path, key: str) -> Path:
    """Write it to a file named by its content, so that the same rows are checked once, and a run on them resumes."""
    if not isinstance(dataset, sys.modules["datasets"].Dataset):
        raise UserError(
            f'{key}: give one split that is loaded whole, as in dataset["train"], not a {type(dataset).__name__}'
        )
    if dataset.format["type"] == "custom":
        raise UserError(f"{key}: a transform would not be applied; use dataset.map in place of with_transform")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        written = Path(scratch) / "rows.parquet"
        dataset.to_parquet(written)
        with written.open("rb") as file:
            path = folder / f"dataset-{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}.parquet"
        if not path.exists():
            with new_file(path) as partial:
                written.rename(partial)
    return path
