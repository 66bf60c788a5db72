"""Megatron's distributed optimizer, and its reshardable checkpoints, working without Transformer Engine or Apex."""

import math
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.strategies import torch as strategies
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from vlrl.config.sections.training import TrainConfig

_MOMENTS = ("exp_avg", "exp_avg_sq")


class _SaveInProcess(strategies.TorchDistSaveShardedStrategy):
    """Megatron's format through torch's plain writer. Its own starts processes that import the user's script again."""

    def save(self, sharded_state_dict: Any, checkpoint_dir: Path) -> None:
        flat = strategies._replace_state_dict_keys_with_sharded_keys(sharded_state_dict, True)[0]
        planner = strategies.MCoreSavePlanner(flatten_state_dict=False)
        dcp.save(strategies.mcore_to_pyt_state_dict(flat, False), checkpoint_id=checkpoint_dir, planner=planner)


class Optimizer:
    """AdamW whose state is sharded over the data-parallel ranks, as in ZeRO stage 1."""

    def __init__(self, ddp: Any, config: TrainConfig) -> None:
        self._stage = ddp.module
        self._config = config
        settings = OptimizerConfig(
            lr=config.learning_rate,
            use_distributed_optimizer=True,
            bf16=ddp.config.bf16,
            params_dtype=ddp.config.params_dtype,
        )
        (self._sharded,) = get_megatron_optimizer(settings, [ddp]).chained_optimizers
        self._adam = self._sharded.optimizer
        # Megatron's checkpoint joins the buckets without their padding, yet finds each weight at its padded offset,
        # which silently shifts the state of all later weights. Only checkpoints read these sizes.
        for buffer in ddp.buffers:
            buffer.numel_unpadded = buffer.grad_data.numel()
            for bucket in buffer.buckets:
                bucket.numel_unpadded = bucket.grad_data.numel()
        if isinstance(self._adam, torch.optim.AdamW):
            # Megatron's loader asserts that this state exists, and fails on the `step` within it.
            self._sharded._set_main_param_and_optimizer_states = self._set_state
            for group in self._adam.param_groups:
                group["fused"] = True  # The default needs room for another copy of the moments.
            for weight in self._sharded.get_parameters():
                moments = {key: torch.zeros_like(weight) for key in _MOMENTS}
                self._adam.state[weight] = {"step": weight.new_zeros(()), **moments}

    def tensors(self) -> list[Tensor]:
        # In float32 the master weights are views of the model's own.
        masters = self._sharded.get_parameters() if self._stage.config.bf16 else []
        return [*masters, *(state[key] for state in self._adam.state.values() for key in _MOMENTS)]

    @torch.no_grad()
    def step(self, learning_rate: float) -> float:
        """Megatron's own `step` would apply a gradient that is not finite."""
        config = self._config
        self._sharded.prepare_grads()
        norm = float(self._sharded.get_grad_norm())
        if not math.isfinite(norm):
            return norm
        if config.max_grad_norm and norm > config.max_grad_norm:
            for weight in self._sharded.get_parameters():
                weight.grad *= config.max_grad_norm / (norm + 1e-6)
        for group in self._adam.param_groups:
            # Megatron gives norms and biases a `wd_mult` of 0.
            decay = config.weight_decay if config.decay_norms_and_biases else config.weight_decay * group["wd_mult"]
            group.update(lr=learning_rate, betas=config.betas, eps=config.adam_eps, weight_decay=decay)
        self._sharded.step_with_ready_grads()
        return norm

    def zero_grad(self) -> None:
        self._sharded.zero_grad()

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        torch.distributed.barrier()
        state = {key: value for key, value in self._state(loading=False).items() if value is not None}
        dist_checkpointing.save(state, str(folder), _SaveInProcess("torch_dist", 1))

    def load(self, folder: Path) -> None:
        self._sharded.load_state_dict(dist_checkpointing.load(self._state(loading=True), str(folder)))
        for state in self._adam.state.values():
            if "step" in state:  # Megatron gives all weights one counter, which each would then advance.
                state["step"] = state["step"].clone()

    def _state(self, loading: bool) -> Any:
        metadata = {
            "distrib_optim_sharding_type": "fully_reshardable",
            "distrib_optim_fully_reshardable_mem_efficient": True,  # Only one data-parallel rank gathers it.
            "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        }
        return self._sharded.sharded_state_dict(
            self._stage.sharded_state_dict(metadata=metadata), loading, metadata=metadata
        )

    def _set_state(self, model_weight: Tensor, tensors: dict[str, Tensor]) -> None:
        held = self._sharded._get_main_param_and_optimizer_states(model_weight)
        for key in ("param", *_MOMENTS):
            held[key].data.copy_(tensors[key])
