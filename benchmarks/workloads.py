"""The workloads, and a random model of a published one's shape (scaled down on a CPU)."""

import argparse
import json
import platform
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from vlrl.demo.model import CHAT_TEMPLATE, IMAGE_SETTINGS, SPECIAL_TOKENS, save_model, vision_token_ids
from vlrl.models.pixels import UnresizedRule
from vlrl.processing.prompts import PromptFormat
from vlrl.protocols import Engine
from vlrl.types import Group, Media, Prompt, Request, Sampling, Size, Timing

T = TypeVar("T")
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
DTYPE = "bfloat16" if ON_GPU else "float32"
GROUP_SIZE = 8
CPU_LAYERS = 4
_TEMPLATE_TOKENS = 7  # The chat template adds these around one image and its text.


@dataclass(frozen=True)
class Workload:
    """The sizes of one group. Image sizes are in pixels of Qwen2.5-VL, which has 28 x 28 to a token."""

    image_size: Size
    text_tokens: int
    """How many tokens the prompt has besides the image's."""
    completion_tokens: int
    """How many tokens the model samples for each completion."""
    group_size: int = GROUP_SIZE
    crop_sizes: tuple[Size, ...] = ()
    """A tool returns images of these sizes to each episode, one per call."""
    frame_count: int = 0
    """If it is above 0, the prompt has a clip of so many frames in place of the image."""

    @property
    def prompt_tokens(self) -> int:
        time_steps = max(1, self.frame_count // 2)
        width, height = self.image_size
        return self.text_tokens + time_steps * width * height // 28**2

    def image(self, seed: int) -> Image.Image:
        return noise_image(seed, self.image_size)

    def question(self, seed: int) -> str:
        numbers = np.random.default_rng(seed).integers(1, 1000, self.text_tokens - _TEMPLATE_TOKENS)
        return " ".join(f"w{number}" for number in numbers)


WORKLOADS = {
    "clevr": Workload((476, 308), 112, 128),
    "detection": Workload((896, 672), 128, 192),
    "math": Workload((448, 448), 160, 768),
    "long_prompt": Workload((1736, 1736), 252, 128, group_size=16),
    "video": Workload((448, 252), 128, 64, frame_count=16),
    "zoom": Workload((1120, 896), 220, 192, group_size=16, crop_sizes=((280, 280), (336, 224))),
}
ONE_TURN = ["clevr", "detection", "math"]
"""The workloads that every benchmark of a model runs by default."""


def noise_image(seed: int, size: Size) -> Image.Image:
    pixels = np.random.default_rng(seed).integers(0, 256, (24, 32, 3), np.uint8)
    return Image.fromarray(pixels).resize(size)


def on_grid(size: Size, prompt_format: PromptFormat) -> Size:
    """The size at which this family has as many image tokens as Qwen2.5-VL has at `size`."""
    if isinstance(prompt_format.pixels, UnresizedRule):  # Its processor decides how many tokens an image gets.
        return size
    width, height = size
    token_side = prompt_format.pixels.factor
    return width // 28 * token_side, height // 28 * token_side


class ModelShape(NamedTuple):
    """What tells one family's random model from another's."""

    text: dict[str, Any]
    vision: dict[str, Any]
    image_settings: dict[str, Any]
    token_settings: Callable[[Any], dict[str, int]] = vision_token_ids
    """Takes the tokenizer, and returns the config's entries for the tokens that mark images."""


def _qwen2_5_vl(narrower: int) -> ModelShape:
    """The 3B, made so many times narrower."""
    text = {
        "vocab_size": 151_936,
        "hidden_size": 2048 // narrower,
        "intermediate_size": 11008 // narrower,
        "num_hidden_layers": 36,
        "num_attention_heads": 16 // narrower,
        "num_key_value_heads": max(1, 2 // narrower),
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
    }
    depth = 32 if ON_GPU else CPU_LAYERS
    vision = {
        "depth": depth,
        "hidden_size": 1280 // narrower,
        "intermediate_size": 3420 // narrower,
        "num_heads": 16 // narrower,
        "out_hidden_size": text["hidden_size"],
        "fullatt_block_indexes": [7, 15, 23, 31] if ON_GPU else [depth - 1],
    }
    return ModelShape(text, vision, IMAGE_SETTINGS)


def _qwen3_5(narrower: int) -> ModelShape:
    """The 4B, made so many times narrower."""
    text = {
        "vocab_size": 248_320,
        "hidden_size": 2560 // narrower,
        "intermediate_size": 9216 // narrower,
        "num_hidden_layers": 32,
        "num_attention_heads": 16 // narrower,
        "num_key_value_heads": max(1, 4 // narrower),
        "linear_num_key_heads": 16 // narrower,
        "linear_num_value_heads": 32 // narrower,
    }
    vision = {
        "depth": 24 if ON_GPU else CPU_LAYERS,
        "hidden_size": 1024 // narrower,
        "intermediate_size": 4096 // narrower,
        "num_heads": 16 // narrower,
        "out_hidden_size": text["hidden_size"],
        "deepstack_visual_indexes": [],
    }
    settings = IMAGE_SETTINGS | {"processor_class": "Qwen3VLProcessor", "patch_size": 16, "min_pixels": 64 * 64}
    return ModelShape(text, vision, settings)


def _gemma3(narrower: int) -> ModelShape:
    """The 4B, made so many times narrower. It sees every image at 896 x 896, as 256 tokens."""
    text = {
        "vocab_size": 262_208,
        "hidden_size": 2560 // narrower,
        "intermediate_size": 10240 // narrower,
        "num_hidden_layers": 34,
        "num_attention_heads": 8 // narrower,
        "num_key_value_heads": max(1, 4 // narrower),
        "sliding_window": 1024,
    }
    vision = {
        "num_hidden_layers": 27 if ON_GPU else CPU_LAYERS,
        "hidden_size": 1152 // narrower,
        "intermediate_size": 4304 // narrower,
        "num_attention_heads": 16 // narrower,
        "image_size": 896,
        "patch_size": 14,
        "vision_use_head": False,
    }
    settings = {
        "processor_class": "Gemma3Processor",
        "image_processor_type": "Gemma3ImageProcessor",
        "size": {"height": 896, "width": 896},
    }
    return ModelShape(text, vision, settings, lambda tokenizer: {"image_token_index": tokenizer.image_token_id})


FAMILIES = {"qwen2_5_vl": _qwen2_5_vl, "qwen3_5": _qwen3_5, "gemma3": _gemma3}


def _word_tokenizer(vocabulary_size: int, family: str) -> Any:
    words = [f"w{i}" for i in range(vocabulary_size - len(SPECIAL_TOKENS))] + SPECIAL_TOKENS
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="w0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = CHAT_TEMPLATE.replace("<|im_end|>", " w1 ")  # Otherwise that would be a stop token.
    named_tokens = {}
    if family == "gemma3":  # Its processor finds its three marks by these names, and adds the last two itself.
        named_tokens = {"boi_token": "<|vision_start|>", "image_token": "<|image_pad|>", "eoi_token": "<|vision_end|>"}
        template = template.replace("<|image_pad|><|vision_end|>", "")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<|endoftext|>", extra_special_tokens=named_tokens
    )
    tokenizer.add_tokens(SPECIAL_TOKENS, special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def write_model(folder: Path, family: str = "qwen2_5_vl") -> Path:
    """Write a random model, unless the folder has one. It has no stop token, so completions have the full length."""
    if (folder / "preprocessor_config.json").exists():
        return folder
    shape = FAMILIES[family](1 if ON_GPU else 8)
    text = shape.text | {"bos_token_id": None, "eos_token_id": None}
    if not ON_GPU:  # This vocabulary keeps the head near its share of the work.
        text |= {"vocab_size": 2048, "num_hidden_layers": CPU_LAYERS}
    tokenizer = _word_tokenizer(text["vocab_size"], family)
    config = transformers.AutoConfig.for_model(
        family,
        text_config=text,
        vision_config=shape.vision,
        tie_word_embeddings=True,
        **shape.token_settings(tokenizer),
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=getattr(torch, DTYPE))
    save_model(model, tokenizer, folder, shape.image_settings)
    return folder


def make_prompt(workload: Workload, prompt_format: PromptFormat, row: int) -> Prompt:
    """Its text is random ids, since transformers gives Qwen3.5 a tokenizer class that cannot read these words."""
    item = make_media(workload, prompt_format, row)
    ids = prompt_format.encode(({"role": "user", "content": item.shape.mark},), [item.shape], {})
    text_tokens = max(0, workload.prompt_tokens - len(ids))
    ids = np.append(ids, np.random.default_rng(row).integers(1, 1000, text_tokens, np.int32))
    return Prompt(file="", row=row, tag="", domain="", token_ids=ids, media=(item,))


def make_media(workload: Workload, prompt_format: PromptFormat, row: int) -> Media:
    size = on_grid(workload.image_size, prompt_format)
    count = workload.frame_count
    if not count:
        return Media.of_image(noise_image(row, size))
    frames = np.stack([noise_image(row * count + index, size) for index in range(count)])
    timing = Timing(indices=tuple(range(count)), source_fps=2, source_frame_count=count)
    return Media(frames=frames, original_size=size, timing=timing)


def make_requests(workload: Workload, prompt_format: PromptFormat, count: int, first_row: int = 0) -> list[Request]:
    prompts = (make_prompt(workload, prompt_format, row) for row in range(first_row, first_row + count))
    return [Request(slot=slot, prompt=prompt, seed=slot << 40) for slot, prompt in enumerate(prompts)]


def generate(engine: Engine, requests: Sequence[Request], sampling: Sampling) -> list[Group]:
    engine.submit(requests, sampling)
    groups: list[Group] = []
    while len(groups) < len(requests):
        groups += engine.poll()
    return groups


def completion_tokens_in(groups: Sequence[Group]) -> int:
    return sum(len(completion.token_ids) for group in groups for completion in group.completions)


def benchmark_parser(
    description: str | None, workloads: Sequence[str] = (), choices: Sequence[str] = ONE_TURN
) -> argparse.ArgumentParser:
    """The options that all benchmarks of a model have. `workloads` are those that it runs by default."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--model", type=Path, help="a folder in which to keep the random model between runs")
    parser.add_argument("--rounds", type=int, default=3, help="in each, every side is timed once")
    if workloads:
        parser.add_argument("--workloads", nargs="+", choices=choices, default=list(workloads))
        parser.add_argument("--completion-tokens", type=int, help="in place of the workloads'")
    return parser


def chosen_workloads(arguments: argparse.Namespace) -> dict[str, Workload]:
    workloads = {}
    for name in arguments.workloads:
        workload = WORKLOADS[name]
        if arguments.completion_tokens:
            workload = replace(workload, completion_tokens=arguments.completion_tokens)
        workloads[name] = workload
    return workloads


def seconds_since(started: float) -> float:
    """Wait for the GPU to finish its work, and return the time since this reading of `time.perf_counter`."""
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - started


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return seconds_since(started)


def alternate(sides: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Run each side once per round, in an order that flips, so that a machine's drift falls on all alike."""
    results: dict[str, list[T]] = {name: [] for name in sides}
    order = list(sides)
    for _ in range(rounds):
        for name in order:
            results[name].append(sides[name]())
        order.reverse()
    return results


def paired_ratio(name: str, numerators: Sequence[float], denominators: Sequence[float]) -> dict[str, float]:
    """The median of the rounds' ratios, and their range."""
    ratios = np.array(numerators) / np.array(denominators)
    return {name: float(np.median(ratios)), f"{name}_min": float(ratios.min()), f"{name}_max": float(ratios.max())}


def print_results(results: dict[str, dict[str, float | None]], as_json: bool) -> None:
    if as_json:
        print(json.dumps(results, indent=1).replace("NaN", "null"))
        return
    hardware = torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} {platform.machine()} threads"
    print(f"{hardware}, {DTYPE}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(" " * 28 + "".join(f"{name:>12}" for name in results))
    keys = dict.fromkeys(key for column in results.values() for key in column)
    for key in keys:
        line = f"{key:28}"
        for column in results.values():
            value = column.get(key)
            cell = "-" if value is None else f"{value:.4g}"
            line += f"{cell:>12}"
        print(line)
