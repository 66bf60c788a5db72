"""LoRA through PEFT: adapters injected into the model's own modules."""

import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import MethodType
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from vlrl.config.schema import Config
from vlrl.models.adapters import ADAPTER_WEIGHTS, Update, by_expert, has_adapter, merged, read_updates
from vlrl.models.expert_layouts import is_fused
from vlrl.models.files import write_tensors
from vlrl.models.folders import base_for_adapters
from vlrl.models.lora_targets import target_layers
from vlrl.processing.spec import ModelSpec
from vlrl.training.lora_experts import adapt_experts
from vlrl.training.lora_stack import flat_matrices, peft_tensors, stacked

_ADAPTER = "default"


class Lora:
    """A model's adapters: it adds them, switches them off for the reference, merges them and saves them."""

    def __init__(self, model: nn.Module, spec: ModelSpec, config: Config, resume_from: Path | None) -> None:
        lora = config.model.lora
        assert lora
        family = spec.family
        targets = target_layers(model, family, lora, config.model.freeze_vision)
        self._lora = lora
        self._base_name, self._base_revision = base_for_adapters(config.model, spec.folder)
        self._expert_counts = {name: len(model.get_parameter(name)) for name in targets if is_fused(name)}
        peft.inject_adapter_in_model(self._peft_config(targets, lora.rank), model, _ADAPTER)
        adapters = {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}
        # These give the weight that each adapter adapts, and each such weight's adapter.
        self._weight_names = {name: _adapted_weight(name, module) for name, module in adapters.items()}
        self._layers: dict[str, Any] = {self._weight_names[name]: module for name, module in adapters.items()}
        linear_names = [name for name in targets if not is_fused(name)]
        for name in linear_names:
            layer: Any = model.get_submodule(name)
            if layer.weight.dtype != torch.float32:
                layer.forward = MethodType(_forward_rounding_once, layer)
        experts_modules = {name.rpartition(".")[0] for name in self._expert_counts}
        for name in experts_modules:
            adapt_experts(model.get_submodule(name), _ADAPTER)
        weights = spec.stored_weights()
        # An adapter in `model.path` is merged into the frozen weights. It is kept here only to be saved again.
        self._earlier = read_updates(spec.folder, weights, family.module_name) if has_adapter(spec.folder) else {}
        self._resumed = read_updates(resume_from, weights, family.module_name) if resume_from else {}
        self._seed = config.seed

    def _peft_config(self, targets: Collection[str], rank: int) -> Any:
        """At any rank, the adapter's output is scaled as `model.lora` says."""
        return peft.LoraConfig(
            r=rank,
            lora_alpha=self._lora.alpha * (rank / self._lora.rank),
            target_modules=[name for name in targets if not is_fused(name)],
            target_parameters=[name for name in targets if is_fused(name)] or None,
            base_model_name_or_path=self._base_name,
            revision=self._base_revision,
        )

    @staticmethod
    def base_name(name: str) -> str | None:
        """A weight's name in the model without adapters; None for an adapter's own."""
        return None if ".lora_" in name else name.replace(".base_layer", "")

    def initial(self, name: str, shape: torch.Size) -> Tensor:
        """The first values of a whole adapter matrix, which are the same on every rank."""
        if self._resumed:
            module, side, *_ = name.rsplit(".", 3)
            saved = self._resumed[self._weight_names[module]]
            rank = self._lora.rank  # An earlier adapter's ranks follow these.
            return flat_matrices(Update(saved.down[..., :rank, :], saved.up[..., :rank], saved.scale))[side]
        if ".lora_B." in name:
            return torch.zeros(shape)
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self._seed}{name}".encode()))
        return (2 * torch.rand(shape, generator=generator) - 1) / shape[1] ** 0.5

    def merged(self, name: str, weight: Tensor, whole: Callable[[Tensor], Tensor]) -> Tensor:
        if name not in self._layers:
            return weight
        return merged(name, weight, self._update(name, whole))

    def _update(self, name: str, whole: Callable[[Tensor], Tensor]) -> Update:
        layer = self._layers[name]
        down = whole(layer.lora_A[_ADAPTER].weight)
        up = whole(layer.lora_B[_ADAPTER].weight)
        if is_fused(name):
            down, up = by_expert(down, up, self._expert_counts[name])
        return Update(down, up, layer.scaling[_ADAPTER])

    def updates(self, whole: Callable[[Tensor], Tensor]) -> dict[str, Update]:
        """What has been trained. Every rank must call this, since `whole` gathers their shards."""
        return {name: self._update(name, whole) for name in self._layers}

    @contextmanager
    def off(self) -> Iterator[None]:
        """Scale the adapters by 0. PEFT's own switch also clears `requires_grad`, which FSDP reads only once."""
        for layer in self._layers.values():
            layer.set_scale(_ADAPTER, 0.0)
        try:
            yield
        finally:
            for layer in self._layers.values():
                layer.set_scale(_ADAPTER, 1.0)

    def save(self, trained: dict[str, Update], folder: Path) -> None:
        updates = stacked(trained, self._earlier, self._lora.rank, self._lora.alpha / self._lora.rank)
        rank = next(iter(updates.values())).down.shape[-2]
        targets = [name.removesuffix(".weight") for name in updates]
        self._peft_config(targets, rank).save_pretrained(str(folder))
        write_tensors(peft_tensors(updates), folder / ADAPTER_WEIGHTS)


def _adapted_weight(module_name: str, layer: Any) -> str:
    return f"{module_name.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}"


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
