"""Mixtures of experts: the MLP that routes each token to a few of them, and how evenly it does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn


def routed_mlp(mlp: Any, hidden: Tensor) -> Tensor:
    _, weights, chosen = mlp.gate(hidden)
    if torch.is_grad_enabled():
        mlp.tokens_by_expert.index_add_(0, chosen.flatten(), torch.ones_like(chosen).flatten())
    return mlp.experts(hidden, chosen, weights)


class ExpertLoad:
    """Counts the tokens that each expert gets in passes that learn."""

    def __init__(self, layers: Sequence[Any], device: torch.device) -> None:
        self._mlps: list[Any] = [layer.mlp for layer in layers if has_experts(layer)]
        for mlp in self._mlps:
            mlp.tokens_by_expert = torch.zeros(mlp.gate.num_experts, dtype=torch.long, device=device)

    def take(self) -> NDArray[Any] | None:
        """The counts since the last call, as layers x experts. A dense model gives None."""
        if not self._mlps:
            return None
        counts = torch.stack([mlp.tokens_by_expert for mlp in self._mlps]).cpu().numpy()
        for mlp in self._mlps:
            mlp.tokens_by_expert.zero_()
        return counts


def has_experts(layer: nn.Module) -> bool:
    return hasattr(getattr(layer, "mlp", None), "experts")


def load_metrics(by_rank: Sequence[NDArray[Any] | None]) -> dict[str, float]:
    counts = np.sum([rank_counts for rank_counts in by_rank if rank_counts is not None], axis=0)
    if not counts.any():
        return {}
    busiest = counts.max(1) / counts.mean(1)
    return {
        "experts/max_load": float(busiest.max()),
        "experts/mean_max_load": float(busiest.mean()),
        "experts/idle_share": float((counts == 0).mean()),
    }
