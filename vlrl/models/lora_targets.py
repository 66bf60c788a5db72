"""Which layers get LoRA adapters. Needs no PEFT, so `vlrl check` and `vlrl plan` work without it."""

import math

from torch import nn

from vlrl.config.sections.model import LoraConfig
from vlrl.errors import UserError, suggest
from vlrl.models.expert_layouts import is_fused
from vlrl.models.family import Family


def target_layers(model: nn.Module, family: Family, lora: LoraConfig, frozen_tower: bool) -> list[str]:
    """Linear layers, and the tensors that hold all of a layer's experts."""
    linears = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and name != "lm_head" and not (frozen_tower and family.is_vision(name))
    ]
    # A target is the end of a name. Experts answer to the names of the dense layers that they stand for too.
    aliases = {name: [name] for name in linears}
    for name, _ in model.named_parameters():
        if is_fused(name):
            aliases[name] = [name, name.replace("gate_up_proj", "gate_proj"), name.replace("gate_up_proj", "up_proj")]
    if lora.targets == "all-linear":
        return list(aliases)
    chosen: set[str] = set()
    for target in lora.targets:
        matching = {name for name in aliases if any(f".{alias}".endswith(f".{target}") for alias in aliases[name])}
        if not matching:
            fix = suggest(target, {name.rpartition(".")[2] for name in aliases})
            raise UserError(f"model.lora.targets: no trainable linear layer is called {target}; {fix}")
        chosen |= matching
    return [name for name in aliases if name in chosen]


def adapter_weight_count(model: nn.Module, target: str, rank: int) -> int:
    *experts, rows, columns = model.get_parameter(target if is_fused(target) else f"{target}.weight").shape
    return math.prod(experts) * rank * (rows + columns)
