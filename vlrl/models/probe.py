"""Finds out how a model's layers attend, and what it does to its logits, by watching one short pass through it.

No two configs say these things in the same way, but every model shows them when it runs.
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
_SMALL_LOGIT = 2.0**-14
_HUGE_LOGIT = 2.0**30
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


class ProbedModel(NamedTuple):
    """What the pass showed."""

    layers: dict[nn.Module, ProbedLayer]
    """The decoder's attention modules, in the order in which they run."""
    logit_scale: float
    """Cohere's and Granite's models multiply their logits by a constant."""
    logit_cap: float | None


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


def probe(family: Family, model: Any) -> ProbedModel:
    """The decoder's attention must be set to `PROBE`."""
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
        with model.lm_head.register_forward_hook(_trial_logits):
            logits = model(**inputs, use_cache=False).logits
    finally:
        _watcher.reset(token)
    if not watcher.layers:
        raise SharingRefused(family, "they do not use transformers' attention interface")
    after_small, after_huge = logits[0, 0, :2].tolist()
    scale = round(after_small / _SMALL_LOGIT, 6)
    is_capped = after_huge < scale * _HUGE_LOGIT / 2
    return ProbedModel(watcher.layers, scale, after_huge if is_capped else None)


def _trial_logits(_: nn.Module, __: Any, output: Tensor) -> Tensor:
    """Take the place of the head's output. A small logit shows the scale, and a huge one the cap."""
    logits = torch.zeros_like(output, dtype=torch.float32)
    logits[..., 0] = _SMALL_LOGIT
    logits[..., 1] = _HUGE_LOGIT
    return logits


def _expected_mask(rule: AttentionRule) -> Tensor:
    places = torch.arange(_TOKEN_COUNT)
    distances = places[:, None] - places
    seen = distances >= 0
    if rule.sees_whole_image:
        seen[_IMAGE, _IMAGE] = True
    if rule.window:
        seen &= distances < rule.window
    return seen
