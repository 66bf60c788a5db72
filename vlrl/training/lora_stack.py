"""One PEFT adapter that holds both the adapter that a run began with and the one that it has trained on top.

The two lie side by side along the rank, the trained one first, so their sum applies to the original base.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from vlrl.models.adapters import Update
from vlrl.models.expert_layouts import is_fused


def stacked(trained: Mapping[str, Update], earlier: Mapping[str, Update], rank: int, scale: float) -> dict[str, Update]:
    """Join both into updates of one rank and scale. Zeros fill the place of an adapter that leaves a weight alone."""
    earlier_rank = max((update.down.shape[-2] for update in earlier.values()), default=0)
    updates = {}
    for name, example in {**earlier, **trained}.items():
        absent = Update(example.down[..., :0, :], example.up[..., :0], scale)
        first = _padded(trained.get(name, absent), rank, scale)
        second = _padded(earlier.get(name, absent), earlier_rank, scale)
        updates[name] = Update(torch.cat([first.down, second.down], -2), torch.cat([first.up, second.up], -1), scale)
    return updates


def _padded(update: Update, rank: int, scale: float) -> Update:
    missing_ranks = rank - update.down.shape[-2]
    up = update.up.cpu()
    if update.scale != scale:
        up = up.float() * (update.scale / scale)
    return Update(F.pad(update.down.cpu(), (0, 0, 0, missing_ranks)), F.pad(up, (0, missing_ranks)), scale)


def flat_matrices(update: Update) -> dict[str, Tensor]:
    """The two matrices as PEFT holds them, which for experts undoes `by_expert`."""
    if update.down.ndim == 2:
        return {"lora_A": update.down, "lora_B": update.up}
    return {"lora_A": update.down.flatten(0, 1), "lora_B": update.up.permute(1, 2, 0).flatten(1)}


def peft_tensors(updates: Mapping[str, Update]) -> dict[str, Tensor]:
    tensors = {}
    for name, update in updates.items():
        layer = name.rpartition(".")[0]
        # PEFT wraps the experts once for each of their tensors, and gate_up_proj's wrapper is the inner one.
        if is_fused(name) and name.endswith("gate_up_proj") and f"{layer}.down_proj" in updates:
            layer += ".base_layer"
        for side, matrix in flat_matrices(update).items():
            tensors[f"base_model.model.{layer}.{side}.weight"] = matrix
    return tensors
