"""Which model a part loads, where, and in what precision."""

from dataclasses import dataclass
from pathlib import Path

import torch

from vlrl.models.family import Family
from vlrl.models.files import StoredWeights
from vlrl.processing.prompts import PromptFormat


@dataclass(frozen=True)
class ModelSpec:
    """All that a worker needs to load a model. It holds no weights, so it is cheap to send."""

    folder: Path
    prompt_format: PromptFormat
    device_type: str  # cpu or cuda
    dtype_name: str  # float32 or bfloat16
    bars_ids: bool = True  # whether probabilities leave out the ids that are never sampled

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
        return StoredWeights(self.folder, self.family.module_name)

    def barred_flags(self) -> torch.Tensor:
        flags = torch.zeros(self.family.text.vocab_size, dtype=torch.bool)
        flags[list(self.prompt_format.barred_ids)] = self.bars_ids
        return flags.to(self.device)
