"""The check of a model type that vlrl has no test of: one small pack, against a plain pass for each completion.

A model whose tokens also mix outside attention, or whose images enter anywhere but at the embeddings, would otherwise
train on wrong log-probs with no error.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlrl.errors import UserError
from vlrl.models.families.general import GeneralVision
from vlrl.models.family import Family
from vlrl.models.pack import Pack, build_pack
from vlrl.models.probe import SharingRefused
from vlrl.models.stock_pass import StockPass
from vlrl.types import Completion, Media, Prompt

_TEXT_TOKENS = 4  # The prompt has this many on either side of its image.
_COMPLETION_TOKENS = (5, 3, 4)
_ORDINARY_IDS = range(32, 96)  # Vocabularies keep their special tokens at the very start or the very end.
_IMAGE_SIDES = (112, 168)
_FLOAT32_TOLERANCE = 1e-3
_ROUNDING_FACTOR = 4


def check_sharing(
    family: Family, model: Any, stock: StockPass, pack_logits: Callable[[Pack], Tensor], device: torch.device
) -> None:
    """Raise SharingRefused unless the pack's logits are those of the plain passes."""
    random = np.random.default_rng(0)
    prompt, image_inputs = _sample_prompt(family, random, model.dtype, device)
    completions = [
        Completion(token_ids=random.choice(_ORDINARY_IDS, count), logprobs=np.zeros(count), finish_reason="length")
        for count in _COMPLETION_TOKENS
    ]

    def plain_logits(attention: str) -> Tensor:
        with stock.attention_named(attention):
            return torch.cat([_plain_logits(model, prompt, each, image_inputs, device) for each in completions])

    plain = plain_logits("eager")
    tolerance = _FLOAT32_TOLERANCE
    if model.dtype != torch.float32:
        # Two of transformers' own kernels show how much this model's logits move by rounding alone.
        rounding = max(_worst_difference(plain_logits("sdpa"), plain), torch.finfo(model.dtype).eps)
        tolerance = _ROUNDING_FACTOR * rounding
    difference = _worst_difference(pack_logits(build_pack(family, [(prompt, completions)], device)), plain)
    if not difference <= tolerance:
        raise SharingRefused(family, f"their logits then differ from plain transformers' by {difference:.1%}")


def check_processor_arguments(family: Family, pack_logits: Callable[[Pack], Tensor], device: torch.device) -> None:
    """A processor accepts sizes and tilings that the tower cannot take. That shows only when an image goes through."""
    prompt, _ = _sample_prompt(family, np.random.default_rng(0), torch.float32, device)
    completion = Completion(token_ids=np.array(_ORDINARY_IDS[:2]), logprobs=np.zeros(2), finish_reason="length")
    try:
        pack_logits(build_pack(family, [(prompt, [completion])], device))
    except torch.OutOfMemoryError:
        raise
    except (IndexError, RuntimeError, ValueError) as error:
        names = " and ".join(family.options.arguments)
        raise UserError(
            f"model.processor_args: the model cannot take images that are made with this {names} ({error})"
        ) from error


def _sample_prompt(
    family: Family, random: np.random.Generator, dtype: torch.dtype, device: torch.device
) -> tuple[Prompt, dict[str, Any]]:
    """Random text around a random image, and what the model's processor makes of that image alone."""
    image_ids: NDArray[Any] = np.zeros(0, np.int64)
    image_inputs = {}
    media: tuple[Media, ...] = ()
    if isinstance(family, GeneralVision):
        media = (Media.of_image(random.integers(0, 256, (*_IMAGE_SIDES, 3), np.uint8)),)
        image_inputs = family.processor.model_inputs(media, dtype, device)
        image_ids = image_inputs["input_ids"][0].cpu().numpy()
    before, after = random.choice(_ORDINARY_IDS, (2, _TEXT_TOKENS))
    token_ids = np.concatenate([before, image_ids, after])
    return Prompt(file="", row=0, tag="", domain="", token_ids=token_ids, media=media), image_inputs


def _plain_logits(
    model: Any, prompt: Prompt, completion: Completion, image_inputs: dict[str, Any], device: torch.device
) -> Tensor:
    """The logits that predict each of the completion's tokens."""
    token_ids = torch.tensor(np.concatenate([prompt.token_ids, completion.token_ids]), device=device)[None]
    inputs = dict(image_inputs)
    for name, value in image_inputs.items():
        if name.endswith("token_type_ids"):  # Text is of type 0.
            inputs[name] = torch.nn.functional.pad(value, (_TEXT_TOKENS, _TEXT_TOKENS + len(completion.token_ids)))
    inputs |= {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}
    logits = model(**inputs, use_cache=False).logits
    return logits[0, len(prompt.token_ids) - 1 : -1].clone()


def _worst_difference(logits: Tensor, plain: Tensor) -> float:
    """For the token that differs most, as a share of how far its logits are spread."""
    differences = (logits.float() - plain.float()).norm(dim=1)
    spreads = (plain.float() - plain.float().mean(1, keepdim=True)).norm(dim=1)
    return float((differences / spreads).max())
