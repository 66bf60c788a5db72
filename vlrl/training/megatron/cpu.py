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
        if options.get("device") == "cuda":
            options["device"] = "cpu"
        return factory(*arguments, **options)

    return make


def patch_torch() -> None:
    # `with torch.device(...)` lists torch's factories on first use. It must list the real ones, or it would pass them
    # by, and transformers would then load later models with their rotary frequencies unset.
    with torch.device("meta"):
        torch.empty(0)
    plain_type = torch.Tensor.type

    def cuda_type(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        name_or_tensor = plain_type(tensor, *arguments, **options)
        if isinstance(name_or_tensor, str):
            return name_or_tensor.replace("torch.", "torch.cuda.")
        return name_or_tensor

    # The schedules and the optimizer make tensors on "cuda", and every buffer is made on the current device.
    _replace(torch, zeros=_without_cuda(torch.zeros), tensor=_without_cuda(torch.tensor))
    _replace(torch.cuda, current_device=lambda: torch.device("cpu"))
    # Embeddings that are tied across pipeline stages are moved to the GPU, and each send between stages waits for it.
    _replace(torch.Tensor, cuda=lambda tensor, *_, **__: tensor)
    _replace(torch.cuda, synchronize=lambda *_, **__: None)
    # The optimizer sorts weights by the name of their type.
    _replace(torch.Tensor, type=cuda_type)
    # Recomputation forks the GPU's random generator.
    _replace(torch.cuda, manual_seed=torch.default_generator.manual_seed, get_rng_state=_generator_state)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from megatron.core.tensor_parallel import random
    _replace(random, _get_cuda_rng_state=_generator_state, _set_cuda_rng_state=_set_generator_state)


def _generator_state(*_: Any, **__: Any) -> torch.Tensor:
    return torch.get_rng_state()


def _set_generator_state(state: torch.Tensor, *_: Any, **__: Any) -> None:
    torch.set_rng_state(state)


def _replace(owner: object, **replacements: object) -> None:
    for name, replacement in replacements.items():
        setattr(owner, name, replacement)
