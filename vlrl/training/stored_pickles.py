"""Proving that a stored optimizer state holds only data, before torch or Megatron unpickles it.

torch.distributed.checkpoint reads its index, and every entry that is not a tensor, with plain pickle, which runs
whatever a file tells it to. So each of those is first read here, by an unpickler that can build nothing but data.
"""

import io
import json
import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

# All that the index is made of, besides torch's dtypes. None of these does anything but hold values.
_INDEX_CLASSES = {
    "torch.distributed.checkpoint.metadata": (
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size",),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),
}


class _IndexUnpickler(pickle._Unpickler):
    """Python's own unpickler, since its C version cannot refuse to set the attributes of a class."""

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _INDEX_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"its index calls for {module}.{name}, which vlrl never stores")
        return super().find_class(module, name)

    def load_build(self) -> None:
        if callable(self.stack[-2]):  # type: ignore[attr-defined]
            raise pickle.UnpicklingError("its index changes a class or a function, which vlrl never stores")
        super().load_build()  # type: ignore[misc]

    dispatch = {**pickle._Unpickler.dispatch, pickle.BUILD[0]: load_build}  # type: ignore[dict-item]  # noqa: RUF012


def require_only_data(folder: Path) -> None:
    """Raise UnpicklingError if loading this folder could run code."""
    with (folder / ".metadata").open("rb") as file:
        index = _IndexUnpickler(file).load()
    for key, place in index.storage_data.items():
        if place.transform_descriptors:
            raise pickle.UnpicklingError("it is compressed or encrypted, which vlrl never does")
        if not isinstance(index.state_dict_metadata[key.fqn], TensorStorageMetadata):
            with (folder / place.relative_path).open("rb") as file:
                file.seek(place.offset)
                _load_data(file.read(place.length))

    # Megatron adds a file of shared values, and one that names the reader of the rest.
    if (folder / "common.pt").exists():
        _load_data((folder / "common.pt").read_bytes())
    if (folder / "metadata.json").exists():
        readers = json.loads((folder / "metadata.json").read_text())
        if (readers["sharded_backend"], readers["common_backend"]) != ("torch_dist", "torch"):
            raise pickle.UnpicklingError("it is in a format of Megatron's that vlrl never writes")


def _load_data(pickled: bytes) -> None:
    try:
        torch.load(io.BytesIO(pickled), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:  # torch's own message advises turning the check off
        raise pickle.UnpicklingError("it holds an object that is not plain data, which vlrl never stores") from error
