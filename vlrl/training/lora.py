"""LoRA through PEFT: adapters injected into the model's own modules."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import MethodType
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file
from torch import Tensor, nn

from vlrl.config.schema import Config
from vlrl.models.expert_layouts import is_fused
from vlrl.models.family import Family
from vlrl.models.files import write_tensors
from vlrl.models.lora_targets import target_layers
from vlrl.training.lora_experts import adapt_experts, by_expert

_ADAPTER = "default"
_STEP = 1 << 16  # bfloat16 is float32 without the low 16 bits
_FILE = "adapter_model.safetensors"


class Lora:
    """A model's adapters: it adds them, switches them off for the reference, merges them and saves them."""

    def __init__(self, model: nn.Module, family: Family, config: Config, resume_from: Path | None) -> None:
        lora = config.model.lora
        assert lora
        targets = target_layers(model, family, lora, config.model.freeze_vision)
        is_local = Path(config.model.path).expanduser().exists()  # PEFT cannot find a model inside a run's folder
        self._settings = peft.LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha,
            target_modules=[name for name in targets if not is_fused(name)],
            target_parameters=[name for name in targets if is_fused(name)] or None,
            base_model_name_or_path=str(family.folder) if is_local else config.model.path,
        )
        peft.inject_adapter_in_model(self._settings, model, _ADAPTER)
        self._layers: dict[str, Any] = {  # by the name of the weight that each adapts
            f"{name.replace('.base_layer', '')}.{getattr(module, 'parameter_name', 'weight')}": module
            for name, module in model.named_modules()
            if isinstance(module, LoraLayer)
        }
        for name in (name for name in targets if not is_fused(name)):
            layer: Any = model.get_submodule(name)
            if layer.weight.dtype != torch.float32:
                layer.forward = MethodType(_forward_rounding_once, layer)
        for name in {name.rpartition(".")[0] for name in targets if is_fused(name)}:
            adapt_experts(model.get_submodule(name), _ADAPTER)
        self._stored = load_file(resume_from / _FILE) if resume_from else None
        self._seed = config.seed

    @staticmethod
    def base_name(name: str) -> str | None:
        """A weight's name in the model without adapters; None for an adapter's own."""
        return None if ".lora_" in name else name.replace(".base_layer", "")

    def initial(self, name: str, shape: torch.Size) -> Tensor:
        """A whole adapter matrix, the same on every rank."""
        if self._stored is not None:
            return self._stored[_stored_name(name)]
        if ".lora_B." in name:
            return torch.zeros(shape)
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self._seed}{name}".encode()))
        return (2 * torch.rand(shape, generator=generator) - 1) / shape[1] ** 0.5

    def merged(self, name: str, weight: Tensor, whole: Callable[[Tensor], Tensor]) -> Tensor:
        layer = self._layers.get(name)
        if layer is None:
            return weight
        down, up = (whole(matrices[_ADAPTER].weight).float() for matrices in (layer.lora_A, layer.lora_B))
        if is_fused(name):
            down, up = by_expert(down, up, len(weight))
        exact = (up @ down).mul_(layer.scaling[_ADAPTER]).add_(weight)
        return _rounded_without_bias(exact, name) if weight.dtype == torch.bfloat16 else exact

    @contextmanager
    def off(self) -> Iterator[None]:
        # By scale: PEFT's own switch also clears requires_grad, which FSDP reads only once.
        for layer in self._layers.values():
            layer.set_scale(_ADAPTER, 0.0)
        try:
            yield
        finally:
            for layer in self._layers.values():
                layer.set_scale(_ADAPTER, 1.0)

    def save(self, weights: dict[str, Tensor], folder: Path) -> None:
        self._settings.save_pretrained(str(folder))
        write_tensors({_stored_name(name): weight for name, weight in weights.items()}, folder / _FILE)


def _forward_rounding_once(layer: Any, inputs: Tensor) -> Tensor:
    """A linear layer with its adapter, whose change joins the base's product before that is rounded.

    PEFT rounds the product to bfloat16 first. A change of less than half a step is then rounded away, so the model
    that trains would not be the one that the merged weights compute.
    """
    rows = inputs.flatten(0, -2)
    narrow = layer.lora_A[_ADAPTER](rows) * layer.scaling[_ADAPTER]
    change = layer.lora_B[_ADAPTER](narrow)
    outputs = torch.addmm(change, rows, layer.base_layer.weight.T)
    if layer.base_layer.bias is not None:
        outputs = outputs + layer.base_layer.bias
    return outputs.unflatten(0, inputs.shape[:-1])


def _rounded_without_bias(exact: Tensor, name: str) -> Tensor:
    """Round float32 weights to bfloat16 stochastically, in place, so that each is right on average.

    A base weight is already a bfloat16 number, and an adapter's change is mostly far smaller than the step to the next
    one. Rounding to the nearest would give back the base. The random offsets depend on the name alone, so every rank,
    sync and export rounds alike.
    """
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    # An offset for each row plus one for each column: any two sums are independent, which is all that the noise needs.
    by_row = torch.randint(_STEP, (*exact.shape[:-1], 1), generator=generator, dtype=torch.int32)
    by_column = torch.randint(_STEP, exact.shape[-1:], generator=generator, dtype=torch.int32)
    offsets = (by_row.to(exact.device) + by_column.to(exact.device)).remainder_(_STEP)
    bits = exact.view(torch.int32).add_(offsets).bitwise_and_(-_STEP)
    return bits.view(torch.float32).to(torch.bfloat16)


def _stored_name(name: str) -> str:
    return "base_model.model." + name.replace(f".{_ADAPTER}.", ".")
