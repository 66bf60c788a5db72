"""Float32 linear layers on a CPU through oneDNN. Torch's default is MKL, which is slower on processors of AMD."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# oneDNN builds a kernel for each new shape. A smaller matrix does not repay that, nor a gradient over fewer rows.
MIN_WEIGHTS = 25_000
MIN_ROWS = 256
_AVAILABLE = torch.backends.mkldnn.is_available()
# This many rows are the hint for a weight's layout in a token step. The layout then serves any number.
_TYPICAL_SEQUENCES = 64


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def _suits(inputs: Tensor, weight: Tensor) -> bool:
    has_float32_rows = inputs.dtype == torch.float32 and inputs.numel() > 0
    return _AVAILABLE and inputs.is_cpu and has_float32_rows and weight.numel() >= MIN_WEIGHTS


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute what `F.linear` does, on any device."""
    if _suits(inputs, weight):
        rows = inputs.reshape(-1, inputs.shape[-1])
        return _Linear.apply(rows, weight, bias).reshape(*inputs.shape[:-1], -1)
    return F.linear(inputs, weight, bias)


def _weight_gradient(gradient: Tensor, inputs: Tensor) -> Tensor:
    if len(inputs) < MIN_ROWS:
        return gradient.T @ inputs
    if gradient.shape[1] <= inputs.shape[1]:  # oneDNN copies its first operand, so that should be the narrower one.
        return _product(gradient.T, inputs.T)
    return _product(inputs.T, gradient.T).T.contiguous()


class _Linear(torch.autograd.Function):
    """oneDNN's product has no backward pass in torch, so this gives it one."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        of_inputs = _product(gradient, weight.T) if for_inputs else None
        of_weight = _weight_gradient(gradient, inputs) if for_weight else None
        of_bias = gradient.sum(0) if for_bias else None
        return of_inputs, of_weight, of_bias


class CpuLinears:
    """Takes over the forward pass of a model's large linear layers."""

    def __init__(self) -> None:
        self._decoding_weights: dict[nn.Linear, Tensor] = {}  # These are copies, in the layout that oneDNN computes in.
        self._is_decoding = False
        self._is_in_use = False

    def take_over(self, model: nn.Module) -> None:
        if not _AVAILABLE:
            return
        for layer in model.modules():
            if type(layer) is nn.Linear and layer.weight.numel() >= MIN_WEIGHTS:
                layer.forward = partial(self._forward, layer)  # type: ignore[method-assign]
                self._is_in_use = True

    def padded_rows(self, rows: int) -> int:
        """Add up to 6%, so that few counts occur: oneDNN builds a kernel for each shape, and keeps only 1,024."""
        if not self._is_in_use:
            return rows
        step = 1 << max(rows.bit_length() - 5, 0)
        return rows + -rows % step

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """A token step has so few rows that rearranging a weight costs as much as its product, so copies are kept."""
        self._is_decoding = True
        try:
            yield
        finally:
            self._is_decoding = False

    def drop_copies(self) -> None:
        """Call this whenever the weights may change."""
        self._decoding_weights.clear()

    def _forward(self, layer: nn.Linear, inputs: Tensor) -> Tensor:
        if not self._is_decoding:
            return linear(inputs, layer.weight, layer.bias)
        if layer not in self._decoding_weights:
            if not _suits(inputs, layer.weight):
                return F.linear(inputs, layer.weight, layer.bias)
            self._decoding_weights[layer] = torch.ops.mkldnn._reorder_linear_weight(layer.weight, _TYPICAL_SEQUENCES)
        return _product(inputs, self._decoding_weights[layer], layer.bias)
