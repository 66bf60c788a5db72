"""Whether a checkpoint's tensors are those that its config.json calls for, found from the files' headers."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from vlrl.errors import counted
from vlrl.models.adapters import has_adapter, read_settings, read_updates
from vlrl.models.family import Family
from vlrl.models.files import INDEX_NAME, StoredWeights, read_json
from vlrl.models.network import stored_buffers

_NAMES_SHOWN = 5
_ROWS_PER_COMPARISON = 8192
_RECOMPUTED = r"rotary\w*\.inv_freq$|\.position_ids$"  # Older releases of transformers saved these buffers.


class TensorFindings(NamedTuple):
    refusal: str | None
    warning: str | None


def check_tensors(family: Family, folder: Path) -> TensorFindings:
    """Where the weights are not downloaded yet, this goes by their index, if there is one."""
    if has_adapter(folder):
        read_settings(folder)
    index = read_json(folder / INDEX_NAME).get("weight_map", {})
    shards = set(index.values()) or {"model.safetensors"}
    on_disk = all((folder / shard).is_file() for shard in shards)
    weights = StoredWeights(folder, family.module_name) if on_disk else None
    stored = set(weights) if weights else set(map(family.module_name, index))
    if not stored:
        return TensorFindings(None, None)
    model = family.empty_model(torch.float32)
    tensors = dict(model.named_parameters()) | stored_buffers(model)
    needed = {name: list(tensor.shape) for name, tensor in tensors.items()}
    ignored_by_model = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    ignored = re.compile("|".join([_RECOMPUTED, *ignored_by_model]))
    dropped = {
        name for name in stored - model.state_dict().keys() if not (ignored.search(name) or family.is_idle(name))
    }

    faults = list(_faults(needed, stored, dropped, weights))
    if weights and not faults and _unties_the_head(family, weights, needed):
        faults.append("have an lm_head.weight that differs from the embeddings; set tie_word_embeddings to false")
    if weights and not faults and has_adapter(folder):
        adapted = read_updates(folder, weights, family.module_name)
        if "lm_head.weight" in adapted.keys() - needed.keys():
            faults.append("have an adapter on a head that is tied to the embeddings, which cannot be merged")
    refusal = f"model {folder}: against its config.json, the weights {' and '.join(faults)}" if faults else None
    warning = f"model {folder}: its config.json has no place for {_listed(dropped)}, which would be dropped"
    return TensorFindings(refusal, warning if dropped else None)


def _faults(
    needed: dict[str, list[int]], stored: set[str], dropped: set[str], weights: StoredWeights | None
) -> Iterator[str]:
    missing = needed.keys() - stored
    if missing:
        yield f"lack {_listed(missing)}"
    if weights:
        misshapen = [name for name in needed.keys() & stored if weights.shape(name) != needed[name]]
        if misshapen:
            first = min(misshapen)
            yield f"have other shapes for {_listed(misshapen)} ({weights.shape(first)}, not {needed[first]})"
    # A bias, a scale or an adapter within one of the model's own layers changes what that layer computes.
    layers = tuple(name.removesuffix("weight") for name in needed if name.endswith(".weight"))
    within_layers = [name for name in dropped if name.startswith(layers)]
    if within_layers:
        yield f"change its layers with {_listed(within_layers)}, which would be dropped"


def _unties_the_head(family: Family, weights: StoredWeights, needed: dict[str, list[int]]) -> bool:
    head = "lm_head.weight"
    embeddings = f"{family.decoder_name}.{family.embedding_name}.weight"
    if head in needed or head not in set(weights) or weights.shape(head) != needed[embeddings]:
        return False
    shape = needed[embeddings]
    for start in range(0, shape[0], _ROWS_PER_COMPARISON):
        rows = (slice(start, min(start + _ROWS_PER_COMPARISON, shape[0])),)
        if not torch.equal(weights.read(head, shape, rows), weights.read(embeddings, shape, rows)):
            return True
    return False


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    shown = ordered if len(ordered) <= _NAMES_SHOWN else [*ordered[:_NAMES_SHOWN], "…"]
    return f"{counted(len(ordered), 'tensor')}: {', '.join(shown)}"
