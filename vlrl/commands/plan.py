"""`vlrl plan`: the memory that a run will take, from its config and the model's config.json alone."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from vlrl.build import check_model_fits
from vlrl.config import Config
from vlrl.errors import UserError
from vlrl.memory.footprint import left_out, usable_bytes
from vlrl.models.families import load_family
from vlrl.models.folders import configured_folder, model_folder
from vlrl.planning.advice import advise
from vlrl.planning.estimate import GPUS_PER_MACHINE, Estimate, Phase, trains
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
    frozen_families = []
    for path in config.frozen_models.values():
        if path == config.model.path:
            frozen_families.append(family)
        else:
            frozen_families.append(load_family(model_folder(path, weights=False), family.options))

    def estimate(candidate: Config) -> Estimate:
        check_model_fits(candidate, family, trains(candidate))
        return Estimate(candidate, family, gpu_gib * 2**30, frozen_families)

    estimated = estimate(config)
    return {
        "fits": estimated.fits,
        "gpu_gib": _gib(estimated.fullest.total_bytes),
        "host_gib": _gib(sum(estimated.host_parts.values())),
        "parts": _in_gib(estimated.fullest.parts),
        "advice": advise(estimated, estimate),
        "left_out": left_out(family),
        "card_gib": _gib(estimated.card_bytes),
        "usable_gib": _gib(max(0, usable_bytes(estimated.card_bytes))),
        "vllm_share_gib": _gib(estimated.reserved_bytes),
        "master_weights": "compensated" if estimated.compensated else "float32",
        "phases": [_phase_record(phase) for phase in estimated.phases],
        "host_parts": _in_gib(estimated.host_parts),
    }


def _phase_record(phase: Phase) -> dict[str, Any]:
    return {
        "gpu": phase.role,
        "phase": phase.name,
        "fits": phase.spare_bytes >= 0,
        "gib": _gib(phase.total_bytes),
        "parts": _in_gib(phase.parts),
    }


def print_plan(planned: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(planned, indent=1))
        return
    phases = planned["phases"]
    names = dict.fromkeys(name for phase in phases for name in phase["parts"])
    rows = [
        ["GiB per GPU", *(phase["phase"] for phase in phases)],
        ["on the GPUs of", *(phase["gpu"] for phase in phases)],
    ]
    for name in names:
        sizes_gib = [phase["parts"].get(name) for phase in phases]
        cells = ["-" if size is None else f"{size:.1f}" for size in sizes_gib]
        rows.append([name, *cells])
    rows.append(["peak", *(f"{phase['gib']:.1f}" for phase in phases)])
    rows.append(["fits", *("yes" if phase["fits"] else "NO" for phase in phases)])
    print(*table_lines(rows), sep="\n")
    host = ", ".join(f"{name} {size:.1f}" for name, size in planned["host_parts"].items())
    print(f"\nHost memory: {planned['host_gib']:.0f} GiB per machine of up to {GPUS_PER_MACHINE} GPUs ({host}).")
    print(f"Master weights: {planned['master_weights']}. Prompts and completions are taken at their length limits.")
    for part in planned["left_out"]:
        print(f"Not counted: {part}.")
    share = planned["vllm_share_gib"]
    if share:
        print(f"vLLM is counted at the least that it needs. It fills its share, {share:.1f} GiB, with KV cache.")
    verdict = "Fits" if planned["fits"] else "Does not fit"
    card = f"a card of {planned['card_gib']:.4g} GiB has {planned['usable_gib']:.1f} for tensors"
    print(f"\n{verdict}: the peak is {planned['gpu_gib']:.1f} GiB, and {card}.")
    for line in planned["advice"]:
        print(f"  {line}")


def _gib(size_bytes: float) -> float:
    return round(size_bytes / 2**30, 4)


def _in_gib(parts: Mapping[str, float]) -> dict[str, float]:
    return {name: _gib(size) for name, size in parts.items()}
