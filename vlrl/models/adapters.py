"""A PEFT LoRA adapter's files, read as changes to a model's weights. This needs no PEFT."""

import math
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from vlrl.errors import UserError
from vlrl.models.files import StoredWeights, read_json

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_STEP = 1 << 16  # bfloat16 is float32 without the low 16 bits.
_MATRIX_NAME = re.compile(r"(?:base_model\.model\.)?(?P<layer>.+)\.lora_[AB]\.weight")
_FIX = "merge it into its base with PEFT's merge_and_unload(), and give that folder"
# Any setting that is not named here is refused if it is turned on.
_HONOURED = "r lora_alpha use_rslora rank_pattern alpha_pattern base_model_name_or_path revision"
_SHOWN_BY_THE_TENSORS = "target_modules target_parameters exclude_modules layers_to_transform layers_pattern"
_WITHOUT_EFFECT = (
    "task_type peft_version auto_mapping inference_mode lora_dropout megatron_core qalora_group_size eva_config "
    "runtime_config ensure_weight_tying lora_dtype lorap_lr_ratio lorap_emb_lr"
)
_ALLOWED_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # The others, such as PiSSA, change the base too.
}


class Update(NamedTuple):
    """A weight changes by `scale` x `up` @ `down`. For a layer's experts, both matrices begin with an expert axis."""

    down: Tensor
    up: Tensor
    scale: float


def has_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def read_settings(folder: Path) -> dict[str, Any]:
    """The adapter's config. UserError names each feature in it that is more than plain LoRA."""
    settings = read_json(folder / ADAPTER_CONFIG)
    understood = f"{_HONOURED} {_SHOWN_BY_THE_TENSORS} {_WITHOUT_EFFECT}".split()
    unsupported = [
        f"{key}: {value}"
        for key, value in settings.items()
        if value and key not in understood and value not in _ALLOWED_VALUES.get(key, ())
    ]
    if unsupported:
        raise UserError(f"adapter {folder}: vlrl applies only plain LoRA, and not {', '.join(unsupported)}; {_FIX}")
    return settings


def read_updates(folder: Path, weights: StoredWeights, module_name: Callable[[str], str]) -> dict[str, Update]:
    """The adapter's updates, by the name of the weight that each changes. Every tensor is used, or refused."""
    settings = read_settings(folder)
    where = (folder / ADAPTER_CONFIG).resolve().parent  # Messages name the user's folder, and not one of links.
    try:
        tensors = load_file(folder / ADAPTER_WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise UserError(f"adapter {where}: its {ADAPTER_WEIGHTS} cannot be read: {error}") from error
    shapes = {name: weights.shape(name) for name in weights}
    if not tensors:
        raise UserError(f"adapter {where}: its {ADAPTER_WEIGHTS} holds no tensors")
    updates = {}
    for key in tensors:
        match = _MATRIX_NAME.fullmatch(key)
        down_key = key.replace(".lora_B.", ".lora_A.")
        up_key = key.replace(".lora_A.", ".lora_B.")
        if not match or down_key not in tensors or up_key not in tensors:
            raise UserError(f"adapter {where}: {key} is not one of a linear layer's two LoRA matrices; {_FIX}")
        if key == up_key:  # A pair is placed once, when its down matrix comes up.
            continue
        placed = _place(match["layer"], tensors[down_key], tensors[up_key], settings, shapes, module_name)
        if not placed:
            raise UserError(
                f"adapter {where}: {key} fits no linear layer of its base at the rank in {ADAPTER_CONFIG}. Check "
                f"base_model_name_or_path there, or {_FIX}"
            )
        updates.update(placed)
    return updates


def _place(
    layer: str,
    down: Tensor,
    up: Tensor,
    settings: Mapping[str, Any],
    shapes: Mapping[str, list[int]],
    module_name: Callable[[str], str],
) -> dict[str, Update]:
    """The weight that the two matrices fit, with its update. It is empty if they fit none."""
    layer = layer.replace(".base_layer", "")
    # PEFT's names do not say which of the experts' two tensors is meant, but the shapes do.
    for target in (layer, f"{layer}.gate_up_proj", f"{layer}.down_proj"):
        name = module_name(f"{layer}.weight" if target == layer else target)
        if len(shapes.get(name, ())) not in (2, 3):
            continue
        *experts, outputs, inputs = shapes[name]
        rank = _setting_for(target, settings.get("rank_pattern"), settings.get("r", 8))
        alpha = _setting_for(target, settings.get("alpha_pattern"), settings.get("lora_alpha", 8))
        width = rank * math.prod(experts)
        if down.shape == (width, inputs) and up.shape == (outputs, width):
            if experts:
                down, up = by_expert(down, up, experts[0])
            divisor = math.sqrt(rank) if settings.get("use_rslora") else rank
            return {name: Update(down, up, scale=alpha / divisor)}
    return {}


def _setting_for(target: str, by_pattern: Mapping[str, float] | None, default: float) -> float:
    """As in PEFT, a pattern is a regular expression for the end of a name, and the first that matches wins."""
    for pattern, value in (by_pattern or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", target):
            return value
    return default


def by_expert(down: Tensor, up: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """PEFT's two flat matrices, as experts x rank x inputs and experts x outputs x rank."""
    return down.unflatten(0, (experts, -1)), up.unflatten(1, (-1, experts)).permute(2, 0, 1)


class AdaptedWeights(StoredWeights):
    """The tensors of a folder that has an adapter, which is merged into each as it is read."""

    def __init__(self, folder: Path, module_name: Callable[[str], str], dtype: torch.dtype) -> None:
        super().__init__(folder, module_name)
        self.updates = read_updates(folder, self, module_name)
        self._dtype = dtype

    def read(self, name: str, shape: Sequence[int], index: tuple[slice, ...] = (slice(None),)) -> Tensor:
        if name not in self.updates:
            return super().read(name, shape, index)
        # The whole weight is merged, so that each rank's share is rounded as it is in the whole.
        whole = super().read(name, shape).to(self._dtype)
        return merged(name, whole, self.updates[name])[index]


def merged(name: str, weight: Tensor, update: Update) -> Tensor:
    """Add the update to the weight in float32, and round the sum if the weight is bfloat16."""
    change = update.up.float() @ update.down.float()
    exact = change.mul_(update.scale).add_(weight)
    if weight.dtype == torch.bfloat16:
        return _rounded_without_bias(exact, name)
    return exact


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
