"""Which model a part loads, where, and in what precision."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from vlrl.models.adapters import AdaptedWeights, has_adapter
from vlrl.models.export import model_files
from vlrl.models.family import Family
from vlrl.models.files import StoredWeights, write_weights
from vlrl.models.own_pass import OwnLayers
from vlrl.processing.prompts import PromptFormat


@dataclass(frozen=True)
class ModelSpec:
    """All that a worker needs to load a model. It holds no weights, so it is cheap to send."""

    folder: Path
    prompt_format: PromptFormat
    device_type: str
    """It is "cpu" or "cuda"."""
    dtype_name: str
    """It is "float32" or "bfloat16"."""
    bars_ids: bool = True
    """Whether probabilities leave out the ids that are never sampled."""

    @property
    def family(self) -> Family:
        return self.prompt_format.family

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype_name)

    @property
    def device(self) -> torch.device:
        """A worker sees only its own GPUs."""
        return torch.device("cuda", 0) if self.device_type == "cuda" else torch.device("cpu")

    def stored_weights(self) -> StoredWeights:
        if has_adapter(self.folder):
            return AdaptedWeights(self.folder, self.family.module_name, self.dtype)
        return StoredWeights(self.folder, self.family.module_name)

    def names_for_vllm(self) -> dict[str, str]:
        """The weights that vLLM must be given under another name than that of transformers' modules.

        It knows both names in the families that have code of their own. In others it may know only those of the files.
        """
        if isinstance(self.family, OwnLayers):
            return {}
        return self.stored_weights().stored_names()

    @contextmanager
    def without_adapter(self, scratch: Path) -> Iterator["ModelSpec"]:
        """The same model for a program that reads the folder itself. An adapter is merged into `scratch` meanwhile."""
        if not has_adapter(self.folder):
            yield self
            return
        shutil.rmtree(scratch, ignore_errors=True)  # A killed run may have left it.
        try:
            self._write_merged(scratch)
            yield replace(self, folder=scratch)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _write_merged(self, folder: Path) -> None:
        stored = self.stored_weights()
        tensors = ((name, stored.read(name, stored.shape(name))) for name in stored)
        write_weights(stored.in_this_layout(tensors, self.family.transposes_experts), folder)
        prompt_format = self.prompt_format
        files = model_files(self.family, prompt_format.pixels, prompt_format.stop_ids, self.dtype_name)
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)

    def barred_flags(self) -> torch.Tensor:
        flags = torch.zeros(self.family.text.vocab_size, dtype=torch.bool)
        flags[list(self.prompt_format.barred_ids)] = self.bars_ids
        return flags.to(self.device)
