"""What vlrl asks of vLLM, as plain data. Its own engine and the server get the same. This file needs no vLLM."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

from vlrl.config import Config
from vlrl.engines.vllm.clips import LOADER_NAME, as_frame, as_video
from vlrl.errors import RunError, UserError, suggest
from vlrl.models.family import Family, VisionFamily
from vlrl.models.features import media_digest
from vlrl.models.files import read_json
from vlrl.processing.prompts import PromptFormat
from vlrl.processing.spec import ModelSpec
from vlrl.types import Completion, Group, Prompt, Request, Sampling

TRANSFER_BACKEND = "vlrl"
SERVER_PID_VARIABLE = "VLRL_SERVER_PID"
_CPU_CACHE_BYTES = 1 << 30
_CPU_CACHED_SEQUENCES = 256
_CHANGED_BY_SAVING = ("dtype", "torch_dtype", "transformers_version", "_name_or_path", "use_cache")
_BARRED_BIAS = -1e9  # JSON has no infinity.


def environment(device_type: str) -> dict[str, str]:
    """Defaults for vLLM's processes; the user's own variables win."""
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    defaults["VLLM_USE_FLASHINFER_SAMPLER"] = "0"  # It is built on first use, which needs the CUDA compiler.
    if device_type == "cpu":  # This is a rehearsal, which shares its cores with the trainer.
        defaults |= {"TORCH_COMPILE_DISABLE": "1", "OMP_NUM_THREADS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    return {name: os.environ.get(name, value) for name, value in defaults.items()}


def max_model_tokens(config: Config, prompt_format: PromptFormat) -> int:
    return config.rollout.vllm.max_model_len or min(config.max_sequence_tokens, prompt_format.context_tokens)


def engine_arguments(config: Config, model: ModelSpec) -> dict[str, Any]:
    settings = config.rollout.vllm
    family = model.family
    if family.recurrent_layers and model.dtype_name == "float32":  # vLLM would start, and then fail an assertion.
        raise UserError(
            f"vLLM runs {family.config.model_type} models only in bfloat16; set model.dtype: bfloat16, or "
            "rollout.engine: embedded"
        )
    if model.device_type == "cpu" and _sees_whole_images(family):
        raise UserError(
            f"vLLM's CPU build lets an image's tokens see only earlier ones, which is wrong for this "
            f"{family.config.model_type} model; use rollout.engine: embedded, or a GPU"
        )
    arguments: dict[str, Any] = {
        "model": str(model.folder),
        "dtype": model.dtype_name,
        "max_model_len": max_model_tokens(config, model.prompt_format),
        "tensor_parallel_size": config.rollout.parallel.tensor,
        "gpu_memory_utilization": settings.gpu_memory_utilization,
        "enable_prefix_caching": settings.prefix_caching,
        "generation_config": "vllm",  # The model's own would change the sampling.
        "logprobs_mode": "processed_logprobs",  # These follow the temperature, the barred ids, top-k and top-p.
        "worker_extension_cls": "vlrl.engines.vllm.worker_extension.WorkerExtension",
        "weight_transfer_config": {"backend": TRANSFER_BACKEND},
        "use_tqdm_on_load": False,
        **family.vllm_arguments,
    }
    if config.rollout.parallel.tensor > 1:
        arguments["distributed_executor_backend"] = "mp"  # This holds inside a Ray actor too, which has the GPUs.
    if isinstance(family, VisionFamily) and model.prompt_format.pixels:
        arguments |= _vision_arguments(config, model.prompt_format, family)
    if model.device_type == "cpu":
        arguments |= _cpu_arguments(model, arguments["max_model_len"])
    if not reads_experts(model):
        arguments["load_format"] = "dummy"  # The trainer's first sync brings every weight.
    for written_name, value in settings.args.items():
        name = written_name.replace("-", "_")
        if isinstance(value, dict) and isinstance(arguments.get(name), dict):
            value = arguments[name] | value
        arguments[name] = value
    return arguments


def _vision_arguments(config: Config, prompt_format: PromptFormat, family: VisionFamily) -> dict[str, Any]:
    rules = list(prompt_format.domain_pixels(config).values())
    arguments: dict[str, Any] = {
        "mm_processor_kwargs": family.vllm_processor_args(rules),
        "limit_mm_per_prompt": {"image": max(1, config.max_sequence_images), "video": 0},
        "mm_processor_cache_gb": 0,  # An image is sent only once for its whole group.
    }
    if family.idle_names:
        arguments["limit_mm_per_prompt"]["audio"] = 0  # vLLM then leaves out the audio tower, as vlrl does.
    if family.clip_rule:
        _allow_clips(arguments, config, family)
    return arguments


def _cpu_arguments(model: ModelSpec, max_tokens: int) -> dict[str, Any]:
    """Left to itself, vLLM would take most of the machine's memory for its cache."""
    family = model.family
    key_width = sum(layer.key_heads * layer.head_size for layer in family.attention_layers)
    token_bytes = 2 * key_width * model.dtype.itemsize
    sequence_bytes = token_bytes * (max_tokens + 256)  # A sequence is rounded up to whole blocks.
    cache_bytes = max(sequence_bytes, min(_CPU_CACHE_BYTES, _CPU_CACHED_SEQUENCES * sequence_bytes))
    arguments = {
        "enforce_eager": True,
        "kv_cache_memory_bytes": cache_bytes,
        "enable_chunked_prefill": False,  # On a CPU, vLLM crashes when it splits a seeded request's prompt.
    }
    if family.recurrent_layers:  # vLLM caches such a model's prefixes only with chunked prefill.
        arguments |= {"enable_prefix_caching": False, "kv_cache_memory_bytes": _CPU_CACHE_BYTES}
    return arguments


def _allow_clips(arguments: dict[str, Any], config: Config, family: VisionFamily) -> None:
    if family.frame_tokens:  # vLLM takes no video for such a model, so it gets each frame as an image.
        arguments["limit_mm_per_prompt"]["image"] += config.max_sequence_tokens // len(family.frame_tokens.ids)
        return
    arguments["limit_mm_per_prompt"]["video"] = max(1, config.data.max_images_per_prompt)
    arguments["media_io_kwargs"] = {"video": {"video_backend": LOADER_NAME}}
    # vLLM keeps room for the features of its largest image, and one clip may fill a whole prompt.
    size = arguments["mm_processor_kwargs"]["size"]
    size["longest_edge"] = max(size["longest_edge"], config.data.max_prompt_tokens * family.token_side**2)


def _sees_whole_images(family: Family) -> bool:
    """All of Gemma 3 does, and the larger Gemma 4 models."""
    return family.config.model_type == "gemma3" or getattr(family.text, "use_bidirectional_attention", "") == "vision"


def reads_experts(model: ModelSpec) -> bool:
    """Whether vLLM can load the folder's experts. It takes those of some families only transposed, as published."""
    return not model.family.transposes_experts or model.stored_weights().transposes_experts


def check_installed_vllm(arguments: Mapping[str, Any], device_type: str) -> None:
    """Refuse what the installed vLLM cannot take. This imports it."""
    from vllm import EngineArgs
    from vllm.platforms import current_platform

    known = EngineArgs.__dataclass_fields__
    unknown_names = [name for name in arguments if name not in known]
    if unknown_names:
        name = unknown_names[0]
        raise UserError(f"rollout.vllm.args.{name}: vLLM has no such engine argument; {suggest(name, known)}")
    if current_platform.device_type != device_type:
        raise UserError(
            f"this run's device is {device_type}, and the installed vLLM runs on "
            f"{current_platform.device_type or 'no device here'}; without a GPU, use rollout.engine: embedded"
        )


def architecture(folder: Path) -> dict[str, Any]:
    """A model's config.json, flattened, without what saving the model again would change."""
    return _flattened(read_json(folder / "config.json"), prefix="")


def _flattened(section: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in section.items():
        if key in _CHANGED_BY_SAVING:
            continue
        if isinstance(value, dict):
            values |= _flattened(value, f"{prefix}{key}.")
        else:
            values[prefix + key] = value
    return values


def worker_fault(text: str) -> str | None:
    """What vlrl's code in a worker complained of, out of the layers that vLLM wraps around it."""
    match = re.search(r"\[\[vlrl: (?:ValueError: )?(.*?)\]\]", text, re.DOTALL)
    return match[1] if match else None


def sampling_arguments(prompt_format: PromptFormat, request: Request, sampling: Sampling) -> dict[str, Any]:
    return {
        "n": sampling.completions_per_prompt if sampling.temperature else 1,  # vLLM refuses several greedy ones.
        # A CPU's generator reads only the low 32 bits. vLLM adds each completion's index to the seed.
        "seed": request.seed ^ (request.seed >> 32),
        "max_tokens": sampling.max_completion_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or 0,
        "logit_bias": dict.fromkeys(prompt_format.barred_ids, _BARRED_BIAS) or None,
        "stop_token_ids": list(prompt_format.stop_ids),
        "ignore_eos": True,  # The stop tokens above are then the only ones.
        "logprobs": 0,  # This asks only for the sampled token's.
        "detokenize": False,
    }


def whole_prompt(request: Request) -> Prompt:
    """The prompt, followed by the episode so far. vLLM's prefix cache finds the tokens that it has computed."""
    prompt = request.prompt
    history = request.history
    if not history:
        return prompt
    return replace(prompt, token_ids=np.append(prompt.token_ids, history.token_ids), media=prompt.media + history.media)


class VllmInput(NamedTuple):
    """An image or a clip in a request."""

    kind: Literal["image", "video"]
    content: Any
    """A PIL image, or a clip's frames with their metadata."""
    key: str


def vllm_inputs(prompt: Prompt, family: Family, cache_salt: str) -> list[VllmInput]:
    """vLLM caches prefixes by a request's salt and image features by these keys, so a new salt makes both start afresh.

    Emptying its caches in a sync would do the same, but crashes it if requests with images are running.
    """
    inputs = []
    for item in prompt.media:
        key = f"{cache_salt}-{media_digest(item).hex()}"
        assert isinstance(family, VisionFamily)
        if not item.is_clip:
            inputs.append(VllmInput("image", Image.fromarray(item.frames[0]), key))
        elif family.frame_tokens:
            for index, tile in enumerate(family.frames_as_tiles(item)):
                inputs.append(VllmInput("image", as_frame(tile), f"{key}-{index}"))
        else:
            inputs.append(VllmInput("video", as_video(item, family), key))
    return inputs


class VllmCompletion(NamedTuple):
    """One completion, as vLLM reports it."""

    token_ids: Sequence[int]
    logprobs: Sequence[float]
    finish_reason: str


def make_group(
    request: Request, sampling: Sampling, seen_ids: Sequence[int], reported: Sequence[VllmCompletion], version: int
) -> Group:
    """`seen_ids` is the prompt as vLLM expanded it."""
    prompt = whole_prompt(request)
    if not np.array_equal(seen_ids, prompt.token_ids):
        raise RunError(
            f"{prompt.file} row {prompt.row}: vLLM expanded the prompt to other tokens than the trainer's "
            f"({len(seen_ids)} against {len(prompt.token_ids)}); check the model's processor files, and any "
            "mm_processor_kwargs in rollout.vllm.args"
        )
    completions = []
    for token_ids, logprobs, reason in reported:
        if reason not in ("stop", "length"):
            raise RunError(f"{prompt.file} row {prompt.row}: vLLM ended a completion early ({reason})")
        completions.append(
            Completion(
                token_ids=np.array(token_ids, np.int32),
                logprobs=np.array(logprobs, np.float32),
                finish_reason="stop" if reason == "stop" else "length",
                weights_version=version,
            )
        )
    if not sampling.temperature:  # Only one greedy completion was asked for, since all would be the same.
        completions *= sampling.completions_per_prompt
    return Group(slot=request.slot, prompt=request.prompt, completions=tuple(completions))
