"""What megatron-core 0.16.1 needs in order to run without CUDA. These patches hold for the whole process."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch


def _without_cuda(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def make(*arguments: Any, **options: Any) -> torch.Tensor:
        options.pop("pin_memory", None)
        return factory(*arguments, **options | ({"device": "cpu"} if options.get("device") == "cuda" else {}))

    return make


def patch_torch() -> None:
    # `with torch.device(...)` lists torch's factories on first use. It must list the real ones, or it would pass them
    # by, and transformers would then load later models with their rotary frequencies unset.
    with torch.device("meta"):
        torch.empty(0)
    plain_type = torch.Tensor.type

    def cuda_type(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        found = plain_type(tensor, *arguments, **options)
        return found.replace("torch.", "torch.cuda.") if isinstance(found, str) else found

    _apply(torch, zeros=_without_cuda(torch.zeros), tensor=_without_cuda(torch.tensor))  # schedules and optimizer
    _apply(
        torch.Tensor,
        cuda=lambda tensor, *_, **__: tensor,  # embeddings tied across pipeline stages
        type=cuda_type,  # the optimizer sorts weights by this name
    )
    _apply(
        torch.cuda,
        current_device=lambda: torch.device("cpu"),  # every buffer
        synchronize=lambda *_, **__: None,  # pipeline sends
        manual_seed=torch.default_generator.manual_seed,  # recomputation forks the generator
        get_rng_state=lambda *_, **__: torch.get_rng_state(),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from megatron.core.tensor_parallel import random
    _apply(
        random,
        _get_cuda_rng_state=lambda *_, **__: torch.get_rng_state(),
        _set_cuda_rng_state=lambda state, *_, **__: torch.set_rng_state(state),
    )


def _apply(owner: object, **replacements: object) -> None:
    for name, replacement in replacements.items():
        setattr(owner, name, replacement)
