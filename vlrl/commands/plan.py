"""`vlrl plan`: the memory that a run will take, from its config and the model's config.json alone."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from vlrl.config import Config
from vlrl.errors import UserError
from vlrl.memory.footprint import left_out, usable_bytes
from vlrl.models.families import load_family
from vlrl.models.folders import configured_folder, model_folder
from vlrl.placement.layout import check_model_fits
from vlrl.planning.advice import advise
from vlrl.planning.estimate import GPUS_PER_MACHINE, Estimate, trains
from vlrl.processing.prompts import processor_options
from vlrl.system.device_memory import total_bytes
from vlrl.system.tables import table_lines

_DEFAULT_GPU_GIB = 80
_MAX_GPU_GIB = 10_000


def plan(config: Config, gpu_gib: float | None) -> dict[str, Any]:
    if not config.engine_role.kind.needs_model:
        raise UserError(f"rollout.engine: {config.rollout.engine} loads no model here, so it needs no memory plan")
    if gpu_gib is None:
        gpu_gib = total_bytes(torch.device("cuda", 0)) / 2**30 if torch.cuda.is_available() else _DEFAULT_GPU_GIB
    if not 0 < gpu_gib <= _MAX_GPU_GIB:
        raise UserError(f"--gpu-gib ({gpu_gib:g}) must be one GPU's memory in GiB, as in 24 or 80")
    family = load_family(configured_folder(config.model, weights=False), processor_options(config))
    frozen_families = [
        family if path == config.model.path else load_family(model_folder(path, weights=False))
        for path in config.frozen_models.values()
    ]

    def estimate(candidate: Config) -> Estimate:
        check_model_fits(candidate, family, trains(candidate))
        return Estimate(candidate, family, gpu_gib * 2**30, frozen_families)

    found = estimate(config)
    return {
        "fits": found.fits,
        "gpu_gib": _gib(found.fullest.total_bytes),
        "host_gib": _gib(sum(found.host_parts.values())),
        "parts": _in_gib(found.fullest.parts),
        "advice": advise(found, estimate),
        "left_out": left_out(family),
        "card_gib": _gib(found.card_bytes),
        "usable_gib": _gib(max(0, usable_bytes(found.card_bytes))),
        "vllm_share_gib": _gib(found.vllm_share_bytes),
        "master_weights": "compensated" if found.compensated else "float32",
        "phases": [
            {
                "gpu": p.role,
                "phase": p.name,
                "fits": p.spare_bytes >= 0,
                "gib": _gib(p.total_bytes),
                "parts": _in_gib(p.parts),
            }
            for p in found.phases
        ],
        "host_parts": _in_gib(found.host_parts),
    }


def print_plan(found: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(found, indent=1))
        return
    phases = found["phases"]
    names = dict.fromkeys(name for phase in phases for name in phase["parts"])
    rows = [
        ["GiB per GPU", *(phase["phase"] for phase in phases)],
        ["on the GPUs of", *(phase["gpu"] for phase in phases)],
    ]
    for name in names:
        rows.append([name, *(f"{phase['parts'][name]:.1f}" if name in phase["parts"] else "-" for phase in phases)])
    rows.append(["peak", *(f"{phase['gib']:.1f}" for phase in phases)])
    rows.append(["fits", *("yes" if phase["fits"] else "NO" for phase in phases)])
    print(*table_lines(rows), sep="\n")
    host = ", ".join(f"{name} {size:.1f}" for name, size in found["host_parts"].items())
    print(f"\nHost memory: {found['host_gib']:.0f} GiB per machine of up to {GPUS_PER_MACHINE} GPUs ({host}).")
    print(f"Master weights: {found['master_weights']}. Prompts and completions are taken at their length limits.")
    for part in found["left_out"]:
        print(f"Not counted: {part}.")
    if share := found["vllm_share_gib"]:
        print(f"vLLM is counted at the least that it needs. It fills its share, {share:.1f} GiB, with KV cache.")
    verdict = "Fits" if found["fits"] else "Does not fit"
    card = f"a card of {found['card_gib']:.4g} GiB has {found['usable_gib']:.1f} for tensors"
    print(f"\n{verdict}: the peak is {found['gpu_gib']:.1f} GiB, and {card}.")
    for line in found["advice"]:
        print(f"  {line}")


def _gib(size_bytes: float) -> float:
    return round(size_bytes / 2**30, 4)


def _in_gib(parts: Mapping[str, float]) -> dict[str, float]:
    return {name: _gib(size) for name, size in parts.items()}
