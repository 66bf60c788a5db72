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

State = dict[str, Tensor]  # These tensors have one shape: a weight, and what the optimizer keeps for it.

# torch says this even when it is told that there is only one process.
warnings.filterwarnings("ignore", "torch.distributed is disabled")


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
        # Gradients in bfloat16 are added up in float32, which keeps their small terms.
        self._gradient_sums: dict[str, Tensor] = {}
        self._state = {name: _initial_state(local(weight), compensated) for name, weight in weights.items()}
        for name, weight in weights.items():
            if weight.dtype != torch.float32:
                # The hook is no method, because the garbage collector cannot see a cycle through a tensor's hooks.
                weight.register_post_accumulate_grad_hook(partial(_accumulate, self._gradient_sums, name))

    def tensors(self) -> list[Tensor]:
        return [tensor for state in self._state.values() for tensor in state.values()]

    def gradients(self) -> dict[str, Tensor]:
        """This rank's gradients, in float32."""
        gradients = {name: local(weight.grad) for name, weight in self._weights.items() if weight.grad is not None}
        return gradients | self._gradient_sums

    def zero_grad(self) -> None:
        self._gradient_sums.clear()
        for weight in self._weights.values():
            weight.grad = None

    def step(self, learning_rate: float) -> float:
        """Clip and apply the gradient, unless it is not finite. Returns its norm before clipping."""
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
            self._update_bucket(bucket, learning_rate, decay)
        self._steps += 1
        return norm

    def _update_bucket(self, bucket: list[State], learning_rate: float, decay: float) -> None:
        config = self._config
        exact_weights = [_exact(state) for state in bucket]
        first_moments = [state["exp_avg"].float() for state in bucket]
        step_counts = torch.full((len(bucket),), float(self._steps), device=exact_weights[0].device)
        adamw(
            params=exact_weights,
            grads=[_gradient(state) for state in bucket],
            exp_avgs=first_moments,
            exp_avg_sqs=[state["exp_avg_sq"] for state in bucket],
            max_exp_avg_sqs=[],
            state_steps=list(step_counts),
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=config.betas[0],
            beta2=config.betas[1],
            lr=learning_rate,
            eps=config.adam_eps,
            weight_decay=decay,
        )
        for state in bucket:  # Popping frees each float32 copy as soon as it is stored.
            state["exp_avg"].copy_(first_moments.pop(0))
            _store_exact(state, exact_weights.pop(0))

    def save(self, folder: Path) -> None:
        dcp.save(self._portable(), checkpoint_id=folder, no_dist=not self._sharded)

    def load(self, folder: Path) -> None:
        stored = self._portable()
        dcp.load(stored, checkpoint_id=folder, no_dist=not self._sharded)
        self._steps = int(stored["steps"])
        if self._rounded:
            for name in self._weights:
                _store_exact(self._with_weight(name), local(stored[f"{name}.master"]))

    @property
    def _sharded(self) -> bool:
        return isinstance(next(iter(self._weights.values())), DTensor)

    def _with_weight(self, name: str) -> State:
        return self._state[name] | {"weight": local(self._weights[name])}

    def _buckets(self, gradients: dict[str, Tensor]) -> Iterator[tuple[float, list[State]]]:
        """Cut the weights into flat pieces, and group those that have the same decay, up to `BUCKET_WEIGHTS` each."""
        config = self._config
        open_buckets: dict[float, list[State]] = {}
        for name, weight in self._weights.items():
            decay = config.weight_decay if weight.ndim > 1 or config.decay_norms_and_biases else 0.0
            state = self._with_weight(name)
            if name in gradients:
                state["gradient"] = gradients[name].contiguous()
            for start in range(0, state["weight"].numel(), BUCKET_WEIGHTS):
                piece = {key: tensor.view(-1)[start : start + BUCKET_WEIGHTS] for key, tensor in state.items()}
                held_count = sum(len(held["weight"]) for held in open_buckets.get(decay, ()))
                if held_count + len(piece["weight"]) > BUCKET_WEIGHTS:
                    yield decay, open_buckets.pop(decay)
                open_buckets.setdefault(decay, []).append(piece)
        yield from open_buckets.items()

    def _portable(self) -> dict[str, Any]:
        """The state as a checkpoint holds it: alike for any number of ranks and either kind of master weights."""
        portable: dict[str, Any] = {"steps": torch.tensor(self._steps)}
        for name, weight in self._weights.items():
            tensors = {key: self._state[name][key] for key in ("exp_avg", "exp_avg_sq")}
            if self._rounded:
                tensors["master"] = _exact(self._with_weight(name))
            for key, tensor in tensors.items():
                portable[f"{name}.{key}"] = _sharded_like(weight, tensor)
        return portable


def _initial_state(shard: Tensor, compensated: bool) -> State:
    # The second moment is always float32, since its decay of 0.1% is below bfloat16's resolution.
    state = {key: torch.zeros_like(shard, dtype=torch.float32) for key in ("exp_avg", "exp_avg_sq")}
    if shard.dtype == torch.float32:
        return state
    if compensated:
        state["exp_avg"] = torch.zeros_like(shard)
        state["residue"] = torch.zeros_like(shard, dtype=torch.int16)
    else:
        state["master"] = shard.float()
    return state


def _sharded_like(weight: Tensor, shard: Tensor) -> Tensor:
    if not isinstance(weight, DTensor):
        return shard
    return DTensor.from_local(shard, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride())


def _accumulate(sums: dict[str, Tensor], name: str, weight: Tensor) -> None:
    assert weight.grad is not None
    gradient = local(weight.grad)
    weight.grad = None
    if name in sums:
        sums[name].add_(gradient)
    else:
        sums[name] = gradient.float()


def _gradient(state: dict[str, Tensor]) -> Tensor:
    """No gradient counts as zero, as on several ranks, where a text-only step still runs the tower."""
    return state["gradient"] if "gradient" in state else torch.zeros_like(state["exp_avg_sq"])


def _exact(state: State) -> Tensor:
    """The weight in float32, with the bits that bfloat16 lacks."""
    if "residue" in state:
        return state["weight"].float().view(torch.int32).add_(state["residue"]).view(torch.float32)
    return state.get("master", state["weight"])


def _store_exact(state: State, exact: Tensor) -> None:
    if "residue" in state:
        bits = exact.view(torch.int32)
        # This rounds to the nearest, so that the residue fits into 16 bits with its sign.
        state["weight"].view(torch.int16).copy_((bits + 0x8000).bitwise_right_shift_(16))
        state["residue"].copy_(bits)  # The cast keeps the low 16 bits.
    else:
        state["weight"].copy_(exact)
