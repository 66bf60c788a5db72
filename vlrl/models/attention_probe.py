"""Finds out how each of a model's layers attends, by watching one short pass through it.

No config says this in a common way, but every model tells its attention function and its mask function.
"""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.masking_utils import AttentionMaskInterface

from vlrl.errors import UserError
from vlrl.models.attention import AttentionLayer, AttentionRule
from vlrl.models.family import Family, VisionFamily

PROBE = "vlrl_probe"
_TOKEN_COUNT = 8
_IMAGE = slice(2, 6)  # These tokens of the pass are marked as one image.
_TOKEN_TYPE_ARGUMENTS = ("token_type_ids", "mm_token_type_ids")
# A model that passes one of these to its attention function computes something that the fused kernels do not.
_UNSUPPORTED_ARGUMENTS = {
    "softcap": "caps its attention scores",
    "s_aux": "has attention sinks",
    "position_bias": "adds a bias to its attention scores",
    "indices": "chooses the keys that each token attends to",
}


class ProbedLayer(NamedTuple):
    """One attention module of a decoder."""

    number: int
    shape: AttentionLayer
    rule: AttentionRule


class SharingRefused(UserError):
    """A model cannot be run with its prompts shared."""

    def __init__(self, family: Family, reason: str) -> None:
        super().__init__(
            f"model {family.folder}: vlrl cannot share a prompt in {family.config.model_type} models, since {reason}"
        )


class _Watcher:
    """Stands in for the mask function and the attention function, and notes what they are asked."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._masks: list[tuple[Tensor, int | None]] = []  # Each is kept with its sliding window.
        self.layers: dict[nn.Module, ProbedLayer] = {}

    def mask(self, mask_function: Callable[..., Tensor], device: torch.device, window: int | None) -> Tensor:
        places = torch.arange(_TOKEN_COUNT, device=device)
        zero = places[0]
        seen = mask_function(zero, zero, places[:, None], places[None]).expand(_TOKEN_COUNT, -1)
        self._masks.append((seen[None, None].clone(), window))
        return self._masks[-1][0]

    def attention(self, module: nn.Module, query: Tensor, key: Tensor, mask: Tensor | None, **arguments: Any) -> None:
        if module in self.layers:
            raise SharingRefused(self._family, "they run one attention module several times in a pass")
        for name, what in _UNSUPPORTED_ARGUMENTS.items():
            if arguments.get(name) is not None:
                raise SharingRefused(self._family, f"this one {what}")
        known_windows = [window for own, window in self._masks if mask is not None and own.is_set_to(mask)]
        if mask is None or not known_windows:
            raise SharingRefused(self._family, "they build attention masks of their own")
        seen = mask[0, 0].cpu()
        rule = AttentionRule(
            scale=arguments.get("scaling"),
            window=known_windows[0] or arguments.get("sliding_window"),
            sees_whole_image=bool(seen[_IMAGE.start, _IMAGE.stop - 1]),
        )
        if not seen.equal(_expected_mask(rule)):
            raise SharingRefused(self._family, "their attention is not causal, even allowing for windows and images")
        shape = AttentionLayer(query_heads=query.shape[1], key_heads=key.shape[1], head_size=key.shape[3])
        self.layers[module] = ProbedLayer(len(self.layers), shape, rule)


_watcher: ContextVar[_Watcher] = ContextVar("watcher")


def _probe_mask(mask_function: Any, device: torch.device, local_size: int | None = None, **_: Any) -> Tensor:
    return _watcher.get().mask(mask_function, device, local_size)


def _probe_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **arguments: Any
) -> tuple[Tensor, None]:
    _watcher.get().attention(module, query, key, attention_mask, **arguments)
    return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None


AttentionMaskInterface.register(PROBE, _probe_mask)
transformers.AttentionInterface.register(PROBE, _probe_attention)


def probe_attention(family: Family, model: Any) -> dict[nn.Module, ProbedLayer]:
    """The decoder's attention modules, in the order in which they run. Its attention must be set to `PROBE`."""
    token_ids = torch.zeros(1, _TOKEN_COUNT, dtype=torch.long, device=model.lm_head.weight.device)
    positions = torch.arange(_TOKEN_COUNT, device=token_ids.device)[None]
    inputs = {"input_ids": token_ids, "position_ids": positions, "attention_mask": torch.ones_like(token_ids)}
    if isinstance(family, VisionFamily):
        token_types = torch.zeros_like(token_ids)
        token_types[:, _IMAGE] = 1
        accepted = inspect.signature(model.base_model.forward).parameters
        inputs |= {name: token_types for name in _TOKEN_TYPE_ARGUMENTS if name in accepted}
    watcher = _Watcher(family)
    token = _watcher.set(watcher)
    try:
        model.base_model(**inputs, use_cache=False)
    finally:
        _watcher.reset(token)
    if not watcher.layers:
        raise SharingRefused(family, "they do not use transformers' attention interface")
    return watcher.layers


def _expected_mask(rule: AttentionRule) -> Tensor:
    places = torch.arange(_TOKEN_COUNT)
    distances = places[:, None] - places
    seen = distances >= 0
    if rule.sees_whole_image:
        seen[_IMAGE, _IMAGE] = True
    if rule.window:
        seen &= distances < rule.window
    return seen
