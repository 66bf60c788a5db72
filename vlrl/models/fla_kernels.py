"""The delta rule through the GPU kernels of flash-linear-attention. recurrence.py has the same in plain torch."""

import importlib.util
import logging
from functools import cache

import torch
from packaging.version import Version
from torch import Tensor

from vlrl.models.recurrence_plan import Runs

log = logging.getLogger("vlrl")
_MIN_FLA = Version("0.6.1")  # Earlier releases cannot update a state in place.
_MIN_TRITON_FROM_HOPPER = Version("3.7.1")
_WITHOUT_FLA = "so the recurrence runs in plain torch, which takes more time and memory"


@cache
def uses_fla(device_type: str, dtype: torch.dtype) -> bool:
    """Whether the kernels are installed, and can run."""
    if device_type != "cuda" or dtype == torch.float32 or importlib.util.find_spec("fla") is None:
        return False
    if _version_of("fla") < _MIN_FLA:
        log.warning("flash-linear-attention is older than %s, %s. Upgrade it", _MIN_FLA, _WITHOUT_FLA)
        return False
    # Under an older triton, its backward pass raises on Hopper, and it may read illegal addresses on Blackwell.
    is_hopper_or_later = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)
    if is_hopper_or_later and _version_of("triton") < _MIN_TRITON_FROM_HOPPER:
        log.warning(
            "flash-linear-attention needs triton %s or later on this GPU, %s. Upgrade torch to get a newer triton",
            _MIN_TRITON_FROM_HOPPER,
            _WITHOUT_FLA,
        )
        return False
    return True


def _version_of(module: str) -> Version:
    return Version(importlib.import_module(module).__version__)


def fla_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor, runs: Runs
) -> tuple[Tensor, Tensor]:
    """Return the output for every token of the runs, and the state that each run ends with."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    as_one_batch = [tensor[None] for tensor in (query, key, value, log_decay, beta)]
    output, states = chunk_gated_delta_rule(
        *as_one_batch,
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=runs.bounds,
    )
    return output[0], states


def fla_delta_step(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor
) -> Tensor:
    """One token for each sequence. The kernel reads `states` once, and writes them once in place."""
    # The wrapper around this function returns new states, and copying those back would double the bytes.
    from fla.ops.gated_delta_rule.fused_recurrent import fused_recurrent_gated_delta_rule_fwd

    def as_sequences(tensor: Tensor) -> Tensor:
        return tensor[:, None].contiguous()  # The kernel takes no strides.

    output, _ = fused_recurrent_gated_delta_rule_fwd(
        q=as_sequences(query),
        k=as_sequences(key),
        v=as_sequences(value),
        g=as_sequences(log_decay),
        beta=as_sequences(beta),
        scale=key.shape[2] ** -0.5,
        initial_state=states,
        inplace_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return output[:, 0]
