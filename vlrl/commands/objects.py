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

    def converted(value: Any, keys: tuple[str, ...]) -> Any:
        if _is_from_datasets(value):
            value = _stored_dataset(value, folder, ".".join(keys))
        elif type(value).__module__.startswith("omegaconf"):  # its interpolations are resolved later
            return value
        elif type(value).__module__ == "numpy" and hasattr(value, "tolist"):  # as from a sweep over np.logspace
            return converted(value.tolist(), keys)
        elif isinstance(value, Mapping):
            return {key: converted(inner, (*keys, str(key))) for key, inner in value.items()}
        elif isinstance(value, list | tuple):
            return [converted(inner, keys) for inner in value]
        elif callable(value) and keys[-1] in _FUNCTION_KEYS:
            value = store_function(value, folder, ".".join(keys))
        elif not isinstance(value, os.PathLike):
            return value
        return os.fspath(value).replace("${", "\\${")

    return converted(config, ())


def _is_from_datasets(value: Any) -> bool:
    datasets = sys.modules.get("datasets")  # slow to import, and loaded already if the caller has one
    kinds = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")
    return datasets is not None and isinstance(value, tuple(getattr(datasets, kind) for kind in kinds))


def _stored_dataset(dataset: Any, folder: Path, key: str) -> Path:
    """Named by its content, so that the same rows are checked once, and a run on them resumes."""
    if not isinstance(dataset, sys.modules["datasets"].Dataset):
        raise UserError(
            f'{key}: give one split that is loaded whole, as in dataset["train"], not a {type(dataset).__name__}'
        )
    if dataset.format["type"] == "custom":
        raise UserError(f"{key}: a transform would not be applied; use dataset.map in place of with_transform")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        dataset.to_parquet(written := Path(scratch) / "rows.parquet")
        with written.open("rb") as file:
            path = folder / f"dataset-{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}.parquet"
        if not path.exists():
            with new_file(path) as partial:
                written.rename(partial)
    return path
