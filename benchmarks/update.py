"""Forward and backward of a GRPO update, per group, with the optimizer's state in memory.

Three ways, each at its best batch size: vlrl; "unshared", which is vlrl given groups of one; and "stock", a padded
transformers forward pass. They take turns.
"""

import gc
import math
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from workloads import (
    DEVICE,
    DTYPE,
    FAMILIES,
    ON_GPU,
    ONE_TURN,
    WORKLOADS,
    Workload,
    alternate,
    benchmark_parser,
    chosen_workloads,
    make_prompt,
    noise_image,
    on_grid,
    paired_ratio,
    print_results,
    seconds_of,
    write_model,
)

from vlrl.build import make_backend
from vlrl.config import load_config
from vlrl.models.cpu_linear import linear
from vlrl.models.pack import build_pack
from vlrl.processing.prompts import PromptFormat
from vlrl.processing.spec import ModelSpec
from vlrl.training.backend import BackendSpec
from vlrl.training.loss import GrpoLoss
from vlrl.training.work import Trajectory, Work
from vlrl.types import Completion, Media

GROUPS = 4 if ON_GPU else 1
BATCHES = (1, 2, 4, 8, 16)  # completions in a pass
_MEDIA_INPUTS = ("pixel_values", "image_grid_thw", "pixel_values_videos", "video_grid_thw")
_MAX_CPU_BATCH_TOKENS = 8192  # A CPU gains nothing from a larger batch, and trying one can take minutes.
_PAST_THE_BEST = 1.1  # once a batch size takes this much longer than the best, larger ones are not tried


def make_episode(workload: Workload, prompt_format: PromptFormat, tokens: int, chance: Any) -> Completion:
    """`tokens` sampled tokens in equal turns, with a tool's reply that holds a crop between each two."""
    sampled = chance.integers(0, 1000, tokens)
    ids, *later_turns = np.array_split(sampled, 1 + len(workload.crop_sizes))
    crops, replies = [], []
    for size, turn in zip(workload.crop_sizes, later_turns, strict=True):
        crops.append(Media.of_image(noise_image(chance.integers(1 << 30), on_grid(size, prompt_format))))
        reply = prompt_format.tool_turn([crops[-1:]], -1, {})
        replies.append(range(len(ids), len(ids) + len(reply)))
        ids = np.concatenate([ids, reply, turn])
    return Completion(
        token_ids=ids, logprobs=np.zeros(tokens), finish_reason="length", replies=tuple(replies), media=tuple(crops)
    )


def make_work(workload: Workload, prompt_format: PromptFormat, uneven: bool) -> list[Work]:
    chance, work = np.random.default_rng(0), []
    for row in range(GROUPS):
        prompt = make_prompt(workload, prompt_format, row)
        size = workload.group_size
        spread = chance.permutation(np.linspace(0.25, 1.75, size)) if uneven else np.ones(size)
        lengths = (spread * workload.completion_tokens).round().astype(int)
        completions = (make_episode(workload, prompt_format, tokens, chance) for tokens in lengths)
        work.append(
            Work(prompt, tuple(Trajectory((row, i), c, chance.normal(), 1e-3) for i, c in enumerate(completions)))
        )
    return work


Run = Callable[[Any], object]  # one pass over the work, at a batch size


def best_size(label: str, sizes: Sequence[int], run: Run) -> int | None:
    """The fastest of rising batch sizes; None if none fits."""
    if len(sizes) == 1 and not ON_GPU:
        return sizes[0]
    found = []
    for size in sizes:
        try:
            found.append((min(seconds_of(partial(run, size)) for _ in range(1 + ON_GPU)), size))  # the first compiles
        except torch.OutOfMemoryError:
            break
        print(f"  {label} at {size}: {1000 * found[-1][0] / GROUPS:.0f} ms per group", file=sys.stderr, flush=True)
        if found[-1][0] > _PAST_THE_BEST * min(found)[0]:
            break
    gc.collect()
    torch.cuda.empty_cache()
    return min(found)[1] if found else None


def product_pass(backend: Any, work: list[Work], pack_tokens: int | str) -> None:
    config = backend.spec.config
    train = config.train.model_copy(update={"max_tokens_per_pack": pack_tokens})
    backend.spec = replace(backend.spec, config=config.model_copy(update={"train": train}))
    try:
        backend.forward_backward(work, GrpoLoss(config.grpo, None, [], []))
    finally:
        backend.discard_gradient()


def token_types(config: Any, ids: torch.Tensor) -> dict[str, torch.Tensor]:
    """Images are of type 1 and clips of type 2, under the name that the model's forward pass has for them."""
    is_image = ids == config.image_token_id
    if config.model_type == "gemma3":
        return {"token_type_ids": is_image.long()}
    return {"mm_token_type_ids": is_image + 2 * (ids == config.video_token_id)}


def stock_pass(model: Any, folder: Path, work: list[Work]) -> Run:
    """Its inputs are made beforehand, which favours it."""
    processor = transformers.AutoProcessor.from_pretrained(folder)

    def patches(media: Sequence[Media]) -> Any:
        if media[0].is_clip:
            videos = [item.frames for item in media]
            inputs = processor.video_processor(videos, do_resize=False, do_sample_frames=False, return_tensors="pt")
        else:
            inputs = processor.image_processor([item.frames[0].copy() for item in media], return_tensors="pt")
        return {key: inputs[key].to(DEVICE) for key in _MEDIA_INPUTS if key in inputs}

    rows = [(g.prompt, patches(g.prompt.media + r.completion.media), r) for g in work for r in g.trajectories]

    def run(size: int) -> None:
        model.zero_grad()
        for batch in (rows[start : start + size] for start in range(0, len(rows), size)):
            sequences = [torch.tensor(np.concatenate([p.token_ids, r.completion.token_ids])) for p, _, r in batch]
            padded = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=-1).to(DEVICE)
            ids, mask = padded.clamp(min=0), padded >= 0
            answer = max(len(r.completion.token_ids) for _, _, r in batch)
            logits = model(
                input_ids=ids,
                attention_mask=mask.long(),
                **token_types(model.config, ids),
                logits_to_keep=answer + 1,
                use_cache=False,
                **{key: torch.cat([p[key] for _, p, _ in batch]) for key in batch[0][1]},
            ).logits[:, :-1]
            (logits.log_softmax(-1).gather(2, ids[:, -answer:, None])[..., 0] * mask[:, -answer:]).mean().backward()
        model.zero_grad()

    return run


def measure(
    name: str, backend: Any, stock_model: Any, work: list[Work], rounds: int, pack_tokens: int | None
) -> dict[str, Any]:
    alone = [Work(group.prompt, (response,)) for group in work for response in group.trajectories]
    group_tokens, sequence_tokens = (max(piece.token_count for piece in pieces) for pieces in (work, alone))
    # The prompt with half of its completions may be all that fits.
    half = (group_tokens + len(work[0].prompt.token_ids)) // 2 + 1
    batches = [size for size in BATCHES if size <= len(alone)]
    if not ON_GPU:
        batches = [size for size in batches if size == 1 or size * sequence_tokens <= _MAX_CPU_BATCH_TOKENS]
    ways: dict[str, tuple[Run, list[int]]] = {
        "shared": (partial(product_pass, backend, work), [half, *(group_tokens * n for n in (1, 2, 4) if n <= GROUPS)]),
        "unshared": (partial(product_pass, backend, alone), [n * sequence_tokens for n in batches]),
    }
    if stock_model:
        ways["stock"] = stock_pass(stock_model, backend.spec.model.folder, work), batches

    def with_room(way: str, job: Callable[[], Any]) -> Any:
        """On a GPU, the other side's tensors wait in host RAM."""
        if ON_GPU and stock_model and way == "stock":
            backend.offload_optimizer()
            backend.offload_weights()
            stock_model.to(DEVICE)
        elif ON_GPU and stock_model:
            stock_model.zero_grad()
            stock_model.cpu()
            backend._restore()
        return job()

    sizes = {way: with_room(way, partial(best_size, f"{name} {way}", tried, run)) for way, (run, tried) in ways.items()}
    passes = {way: partial(ways[way][0], size) for way, size in sizes.items() if size}
    passes["auto_pack"] = partial(ways["shared"][0], "auto")  # what a run gets by default
    if pack_tokens:
        passes["given_pack"] = partial(ways["shared"][0], pack_tokens)
    seconds = alternate({way: partial(with_room, way, partial(seconds_of, run)) for way, run in passes.items()}, rounds)
    result = {f"{way}_ms_per_group": 1000 * statistics.median(found) / GROUPS for way, found in seconds.items()}
    result["ms_per_group"] = result.pop("shared_ms_per_group")
    for way in ("unshared", "stock"):
        result |= paired_ratio(f"vs_{way}", seconds.get(way, [math.nan]), seconds["shared"])
    for way in ("auto_pack", "given_pack"):
        if way in seconds:
            result |= paired_ratio(f"{way}_vs_unshared", seconds.get("unshared", [math.nan]), seconds[way])
    return result


def flops_per_group(model: ModelSpec, work: list[Work]) -> float:
    """Of the shared pass: 6 per weight and token, and attention at 12 per query, key and channel. No recomputation."""
    text, vision = model.family.text, model.family.config.vision_config
    pack = build_pack(
        model.family, [(g.prompt, [r.completion for r in g.trajectories]) for g in work], torch.device("cpu")
    )
    pairs = sum(len(part.tokens) * (len(part.prefix) + (len(part.tokens) + 1) / 2) for part in pack.segments)
    width, patches = text.hidden_size, np.prod(work[0].prompt.resized_sizes[0]) / 14**2
    layer = width * (2 * width + 2 * text.num_key_value_heads * model.family.head_size + 3 * text.intermediate_size)
    decoder = text.num_hidden_layers * (6 * layer * len(pack.token_ids) + 12 * pairs * width)
    head = 6 * width * text.vocab_size * len(pack.targets)
    side, whole = vision.hidden_size, len(vision.fullatt_block_indexes)
    per_patch = vision.depth * side * (4 * side + 3 * vision.intermediate_size) + side * (1176 + 4 * side + width)
    tower = 6 * per_patch * patches + 12 * side * patches * (whole * patches + (vision.depth - whole) * 64)
    return (decoder + head) / len(work) + float(tower)


def main() -> None:
    parser = benchmark_parser(__doc__, ONE_TURN, choices=list(WORKLOADS))
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as in train.backend=megatron")
    parser.add_argument("--uneven", action="store_true", help="completions of 0.25 to 1.75 times the length")
    parser.add_argument("--no-stock", action="store_true", help="leave out the slowest of the three")
    parser.add_argument("--pack-tokens", type=int, help="also time vlrl with packs of this size")
    parser.add_argument("--family", choices=FAMILIES, default="qwen2_5_vl")
    arguments = parser.parse_args()
    side = 8192 if ON_GPU else 2048
    matrix = torch.randn(side, side, device=DEVICE, dtype=getattr(torch, DTYPE))
    ceiling = 2 * side**3 / statistics.median(seconds_of(lambda: linear(matrix, matrix)) for _ in range(9)) / 1e12
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_model(arguments.model or Path(scratch), arguments.family)
        outline = {"model": {"path": str(folder)}, "domains": {"none": {"rewards": ["format"]}}}
        model = ModelSpec(folder, PromptFormat.load(folder), DEVICE, DTYPE)
        backend = make_backend({}, BackendSpec(load_config(outline, arguments.overrides), model, trains=True))
        load_stock = transformers.AutoModelForImageTextToText.from_pretrained
        stock_model = None if arguments.no_stock else load_stock(folder, dtype=model.dtype)
        for name, workload in chosen_workloads(arguments).items():
            work = make_work(workload, model.prompt_format, arguments.uneven)
            results[name] = result = measure(name, backend, stock_model, work, arguments.rounds, arguments.pack_tokens)
            if model.family.config.model_type == "qwen2_5_vl" and not (workload.crop_sizes or workload.frame_count):
                tflops = flops_per_group(model, work) / result["ms_per_group"] / 1e9
                result |= {"tflops": tflops, "share_of_matrix_ceiling": tflops / ceiling}
    print_results(results, arguments.json)


if __name__ == "__main__":
    main()
