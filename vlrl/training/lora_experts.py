"""LoRA on experts. PEFT holds and names the adapters, but its pass would add them to a copy of every expert."""

from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.integrations.moe import _grouped_linear

from vlrl.models.adapters import by_expert

_RANK_STEP = 8  # Grouped products need rows of a multiple of 16 bytes.


def adapt_experts(wrapper: Any, adapter_name: str) -> None:
    """`wrapper` is PEFT's, around a layer's experts or around its wrapper of their other tensor."""
    wrapper.adapter_name = adapter_name
    wrapper.forward = MethodType(_forward, wrapper)


def _forward(wrapper: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    experts = wrapper.get_base_layer()
    name = wrapper.adapter_name
    adapters = {layer.parameter_name: layer for layer in (wrapper, wrapper.base_layer) if layer is not experts}
    # The tokens are sorted by expert, and `ends` says where each expert's tokens end.
    sorted_ids, order = chosen.flatten().sort()
    ids = torch.arange(experts.num_experts, device=hidden.device)
    ends = torch.searchsorted(sorted_ids, ids, right=True, out_int32=True)

    def project(rows: Tensor, tensor_name: str) -> Tensor:
        projected = _grouped_linear(rows, getattr(experts, tensor_name), ends)
        if tensor_name not in adapters:
            return projected
        adapter = adapters[tensor_name]
        down, up = by_expert(adapter.lora_A[name].weight, adapter.lora_B[name].weight, experts.num_experts)
        padding = -down.shape[1] % _RANK_STEP
        narrow = _grouped_linear(rows, F.pad(down, (0, 0, 0, padding)), ends) * adapter.scaling[name]
        change = _grouped_linear(narrow, F.pad(up, (0, padding)).contiguous(), ends)
        # The sum stays in float32 until the next operation. In bfloat16, a small change would be rounded away.
        return projected.float() + change

    routed = hidden.index_select(0, order // chosen.shape[1])
    gate, up = project(routed, "gate_up_proj").chunk(2, 1)
    activated = (experts.act_fn(gate) * up).to(hidden.dtype)
    outputs = project(activated, "down_proj").index_select(0, order.argsort())
    weighted = outputs.unflatten(0, chosen.shape) * weights[..., None]
    return weighted.sum(1).to(hidden.dtype)
