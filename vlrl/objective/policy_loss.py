"""From `grpo.loss` to each token's loss, with the KL penalty."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vlrl.config.sections.grpo import GrpoConfig
from vlrl.errors import UserError
from vlrl.objective import losses
from vlrl.objective.functions import call_checked, find_function
from vlrl.objective.kl import kl_penalty
from vlrl.objective.losses import Tokens

_SCALED_BY_ADVANTAGE: dict[str, Callable[..., Tensor]] = {
    "clip": losses.clip,
    "cispo": losses.cispo,
    "sapo": losses.sapo,
}
_BUILT_INS = {**_SCALED_BY_ADVANTAGE, "sft": losses.sft}


class TokenLosses(NamedTuple):
    """One value per token, before aggregation."""

    loss: Tensor
    kl: Tensor
    clipped: Tensor
    """Whether PPO's loss would clip the token. It is reported under every loss."""


def loss_function(config: GrpoConfig, reload: bool = True) -> Callable[[Tokens], Any]:
    """Find the configured loss. If there is none, or it cannot take its options, raise a UserError."""
    if config.loss.type in _BUILT_INS:
        return _configured(_BUILT_INS[config.loss.type], config, config.loss.options)
    return find_function("grpo.loss", config.loss.type, _BUILT_INS, config.loss.options, reload)


def learns_without_advantage(config: GrpoConfig) -> bool:
    """Whether a completion whose advantage is 0 still has a gradient. If not, it needs no pass."""
    if config.loss.type not in _SCALED_BY_ADVANTAGE:
        return True
    return bool(config.kl_coef or config.entropy_coef or config.distill)


def token_losses(tokens: Tokens, config: GrpoConfig, importance: Tensor | float = 1.0) -> TokenLosses:
    """Each token's policy loss, times its `importance` weight, plus the KL penalty."""
    function = loss_function(config, reload=False)
    name = config.loss.type
    loss = function(tokens) if name in _BUILT_INS else _checked(f"grpo.loss: {name}", function, tokens)
    kl = torch.zeros_like(loss)
    if tokens.reference_logprobs is not None:
        kl = kl_penalty(tokens.logprobs, tokens.reference_logprobs, config.kl_estimator)
    total = importance * loss + config.kl_coef * kl
    return TokenLosses(loss=total, kl=kl, clipped=_is_clipped(tokens, config))


@torch.no_grad()
def _is_clipped(tokens: Tokens, config: GrpoConfig) -> Tensor:
    options = config.loss.options if config.loss.type == "clip" else {}
    clip = _configured(losses.clip, config, options)
    unclipped = -tokens.advantages * losses.importance_ratio(tokens, clip.keywords["ratio_level"])
    return clip(tokens) != unclipped


def _configured(built_in: Callable[..., Tensor], config: GrpoConfig, options: dict[str, Any]) -> partial[Tensor]:
    """An option that is also a key of `grpo` defaults to that key."""
    parameters = inspect.signature(built_in).parameters
    defaults = {key: getattr(config, key) for key in parameters if hasattr(config, key)}
    return partial(built_in, **(defaults | options))


def _checked(label: str, function: Callable[[Tokens], Any], tokens: Tokens) -> Tensor:
    loss = call_checked(label, function, tokens)
    if not isinstance(loss, Tensor) or loss.shape != tokens.logprobs.shape:
        described = f"the shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise UserError(
            f"{label} returned {described}, and should return a tensor with one value per token, of shape "
            f"{tuple(tokens.logprobs.shape)}; vlrl does the averaging"
        )
    # If the model has diverged, the loss function is not to blame.
    if tokens.logprobs.isfinite().all() and not loss.isfinite().all():
        raise UserError(f"{label} returned NaN or infinity for {int((~loss.isfinite()).sum())} of {len(loss)} tokens")
    if tokens.logprobs.requires_grad and not loss.requires_grad:
        raise UserError(
            f"{label} returned a tensor with no gradient; compute it from tokens.logprobs or tokens.entropy"
        )
    return loss
