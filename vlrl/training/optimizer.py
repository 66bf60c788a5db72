"""AdamW for the torch backend, over whole or FSDP-sharded weights, that loses no small update to bfloat16."""

import math
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

from vlrl.config.sections.training import TrainConfig
from vlrl.memory.footprint import BUCKET_WEIGHTS

State = dict[str, Tensor]  # tensors of one shape: a weight, and what the optimizer keeps for it

warnings.filterwarnings("ignore", "torch.distributed is disabled")  # said also when told that there is one process


def local(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class AdamW:
    """A bfloat16 weight has either a float32 `master`, or a `residue`: the 16 bits that its rounding dropped."""

    def __init__(self, weights: dict[str, nn.Parameter], config: TrainConfig, compensated: bool, rounded: bool) -> None:
        """`rounded` says that exported weights are bfloat16, so that a checkpoint needs the exact ones too."""
        self._weights = weights
        self._config = config
        self._rounded = rounded
        self._steps = 0
        self._sums: dict[str, Tensor] = {}  # of bfloat16 gradients, in float32, which keeps their small terms
        self._state: dict[str, State] = {}
        for name, weight in weights.items():
            shard = local(weight)
            state = {key: torch.zeros_like(shard, dtype=torch.float32) for key in ("exp_avg", "exp_avg_sq")}
            if shard.dtype != torch.float32 and compensated:
                # The second moment stays float32: its 0.1% decay is below bfloat16's resolution.
                state |= {"exp_avg": torch.zeros_like(shard), "residue": torch.zeros_like(shard, dtype=torch.int16)}
            elif shard.dtype != torch.float32:
                state["master"] = shard.float()
            self._state[name] = state
            if shard.dtype != torch.float32:
                # Not a method: the garbage collector cannot see a cycle through a tensor's hooks.
                weight.register_post_accumulate_grad_hook(partial(_accumulate, self._sums, name))

    def tensors(self) -> list[Tensor]:
        return [tensor for state in self._state.values() for tensor in state.values()]

    def gradients(self) -> dict[str, Tensor]:
        """This rank's, in float32."""
        return {name: local(w.grad) for name, w in self._weights.items() if w.grad is not None} | self._sums

    def zero_grad(self) -> None:
        self._sums.clear()
        for weight in self._weights.values():
            weight.grad = None

    def step(self, learning_rate: float) -> float:
        config = self._config
        gradients = self.gradients()
        squares = torch.stack(torch._foreach_norm(list(gradients.values()))).square().sum()
        if self._sharded:
            dist.all_reduce(squares)
        norm = math.sqrt(squares)
        if not math.isfinite(norm):
            return norm
        scale = min(1.0, config.max_grad_norm / (norm + 1e-6)) if config.max_grad_norm else 1.0
        torch._foreach_mul_(list(gradients.values()), scale)
        for decay, bucket in self._buckets(gradients):
            exact = [_exact(state) for state in bucket]
            averages = [state["exp_avg"].float() for state in bucket]
            adamw(
                exact,
                [_gradient(state) for state in bucket],
                averages,
                [state["exp_avg_sq"] for state in bucket],
                [],
                list(torch.full((len(bucket),), float(self._steps), device=exact[0].device)),
                fused=True,
                amsgrad=False,
                maximize=False,
                beta1=config.betas[0],
                beta2=config.betas[1],
                lr=learning_rate,
                eps=config.adam_eps,
                weight_decay=decay,
            )
            for state in bucket:
                state["exp_avg"].copy_(averages.pop(0))
                _keep(state, exact.pop(0))
        self._steps += 1
        return norm

    def save(self, folder: Path) -> None:
        dcp.save(self._portable(), checkpoint_id=folder, no_dist=not self._sharded)

    def load(self, folder: Path) -> None:
        stored = self._portable()
        dcp.load(stored, checkpoint_id=folder, no_dist=not self._sharded)
        self._steps = int(stored["steps"])
        for name in self._weights if self._rounded else ():
            _keep(self._with_weight(name), local(stored[f"{name}.master"]))

    @property
    def _sharded(self) -> bool:
        return isinstance(next(iter(self._weights.values())), DTensor)

    def _with_weight(self, name: str) -> State:
        return self._state[name] | {"weight": local(self._weights[name])}

    def _buckets(self, gradients: dict[str, Tensor]) -> Iterator[tuple[float, list[State]]]:
        """Flat pieces of the weights that have one rate of decay, up to `BUCKET_WEIGHTS` in all."""
        config = self._config
        filling: dict[float, list[State]] = {}
        for name, weight in self._weights.items():
            decay = config.weight_decay if weight.ndim > 1 or config.decay_norms_and_biases else 0.0
            state = self._with_weight(name) | ({"gradient": gradients[name].contiguous()} if name in gradients else {})
            for start in range(0, state["weight"].numel(), BUCKET_WEIGHTS):
                piece = {key: tensor.view(-1)[start : start + BUCKET_WEIGHTS] for key, tensor in state.items()}
                if sum(len(held["weight"]) for held in (*filling.get(decay, ()), piece)) > BUCKET_WEIGHTS:
                    yield decay, filling.pop(decay)
                filling.setdefault(decay, []).append(piece)
        yield from filling.items()

    def _portable(self) -> dict[str, Any]:
        """The same keys and shapes for any rank count and either kind of master weights."""
        portable: dict[str, Any] = {"steps": torch.tensor(self._steps)}
        for name, weight in self._weights.items():
            tensors = {key: self._state[name][key] for key in ("exp_avg", "exp_avg_sq")}
            for key, tensor in (
                tensors | ({"master": _exact(self._with_weight(name))} if self._rounded else {})
            ).items():
                if isinstance(weight, DTensor):
                    layout = {"shape": weight.shape, "stride": weight.stride()}
                    tensor = DTensor.from_local(tensor, weight.device_mesh, weight.placements, **layout)  # type: ignore[arg-type]
                portable[f"{name}.{key}"] = tensor
        return portable


def _accumulate(sums: dict[str, Tensor], name: str, weight: Tensor) -> None:
    assert weight.grad is not None
    gradient = local(weight.grad)
    weight.grad = None
    sums[name] = sums[name].add_(gradient) if name in sums else gradient.float()


def _gradient(state: dict[str, Tensor]) -> Tensor:
    """No gradient counts as zero, as on several ranks, where a text-only step still runs the tower."""
    return state["gradient"] if "gradient" in state else torch.zeros_like(state["exp_avg_sq"])


def _exact(state: State) -> Tensor:
    if "residue" in state:
        return state["weight"].float().view(torch.int32).add_(state["residue"]).view(torch.float32)
    return state.get("master", state["weight"])


def _keep(state: State, exact: Tensor) -> None:
    if "residue" in state:
        bits = exact.view(torch.int32)
        # To the nearest, so that the rest fits with its sign.
        state["weight"].view(torch.int16).copy_((bits + 0x8000).bitwise_right_shift_(16))
        state["residue"].copy_(bits)  # the cast keeps the low 16
    else:
        state["weight"].copy_(exact)
