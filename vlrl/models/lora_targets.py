"""Which layers get LoRA adapters. This file needs no PEFT, so `vlrl check` and `vlrl plan` work without it."""

import math

from torch import nn

from vlrl.config.sections.model import LoraConfig
from vlrl.errors import UserError, suggest
from vlrl.models.expert_layouts import is_fused
from vlrl.models.family import Family


def target_layers(model: nn.Module, family: Family, lora: LoraConfig, frozen_tower: bool) -> list[str]:
    """The names of the linear layers that get adapters, and of the tensors that hold all of a layer's experts."""
    aliases = {}  # For each layer that could get one, these are the names by which a target may mean it.
    for name, module in model.named_modules():
        is_frozen = frozen_tower and family.is_vision(name)
        if isinstance(module, nn.Linear) and name != "lm_head" and not is_frozen:
            aliases[name] = [name]
    for name, _ in model.named_parameters():
        if is_fused(name):
            aliases[name] = [name, name.replace("gate_up_proj", "gate_proj"), name.replace("gate_up_proj", "up_proj")]
    if lora.targets == "all-linear":
        return list(aliases)
    chosen: set[str] = set()
    for target in lora.targets:
        matching = {name for name in aliases if _is_meant(target, aliases[name])}
        if not matching:
            fix = suggest(target, {name.rpartition(".")[2] for name in aliases})
            raise UserError(f"model.lora.targets: no trainable linear layer is called {target}; {fix}")
        chosen |= matching
    return [name for name in aliases if name in chosen]


def _is_meant(target: str, aliases: list[str]) -> bool:
    """As in PEFT, a target is the end of a layer's dotted name."""
    return any(f".{alias}".endswith(f".{target}") for alias in aliases)


def adapter_weight_count(model: nn.Module, target: str, rank: int) -> int:
    weight_name = target if is_fused(target) else f"{target}.weight"
    *experts, rows, columns = model.get_parameter(weight_name).shape
    return math.prod(experts) * rank * (rows + columns)
