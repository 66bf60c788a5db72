"""Times the forward and backward passes of a GRPO update, per group, with the optimizer's state in memory.

Three ways take turns, each at its best batch size. "shared" is vlrl, "unshared" is vlrl given groups of one, and
"stock" is a padded forward pass of transformers.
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
from typing import Any, NamedTuple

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
BATCHES = (1, 2, 4, 8, 16)  # The batch sizes to try, in completions.
_MEDIA_INPUTS = ("pixel_values", "image_grid_thw", "pixel_values_videos", "video_grid_thw")
_MAX_CPU_BATCH_TOKENS = 8192  # A CPU gains nothing from a larger batch, and trying one can take minutes.
_ATTEMPTS_PER_SIZE = 2  # The first one compiles on a GPU, and builds oneDNN's kernels on a CPU.
_PAST_THE_BEST = 1.1  # Once a batch size takes this much longer than the best, larger ones are not tried.


def make_episode(workload: Workload, prompt_format: PromptFormat, tokens: int, chance: Any) -> Completion:
    """`tokens` sampled tokens in equal turns, with a tool's reply that holds a crop between each two."""
    sampled = chance.integers(0, 1000, tokens)
    ids, *later_turns = np.array_split(sampled, 1 + len(workload.crop_sizes))
    crops = []
    replies = []
    for size, turn in zip(workload.crop_sizes, later_turns, strict=True):
        image = noise_image(chance.integers(1 << 30), on_grid(size, prompt_format))
        crops.append(Media.of_image(image))
        reply = prompt_format.tool_turn([crops[-1:]], -1, {})
        replies.append(range(len(ids), len(ids) + len(reply)))
        ids = np.concatenate([ids, reply, turn])
    return Completion(
        token_ids=ids, logprobs=np.zeros(tokens), finish_reason="length", replies=tuple(replies), media=tuple(crops)
    )


def make_work(workload: Workload, prompt_format: PromptFormat, uneven: bool) -> list[Work]:
    chance = np.random.default_rng(0)
    work = []
    for row in range(GROUPS):
        prompt = make_prompt(workload, prompt_format, row)
        size = workload.group_size
        spread = np.ones(size)
        if uneven:
            spread = chance.permutation(np.linspace(0.25, 1.75, size))
        lengths = (spread * workload.completion_tokens).round().astype(int)
        trajectories = []
        for member, tokens in enumerate(lengths):
            completion = make_episode(workload, prompt_format, tokens, chance)
            advantage = chance.normal()
            trajectories.append(Trajectory((row, member), completion, advantage, 1e-3))
        work.append(Work(prompt, tuple(trajectories)))
    return work


Run = Callable[[Any], object]  # It makes one pass over the work, at the batch size that it is given.


class Way(NamedTuple):
    """One way to make an update, and the batch sizes at which to try it."""

    run: Run
    sizes: list[int]


class StockRow(NamedTuple):
    """One completion behind its own copy of the prompt, as transformers takes it."""

    prompt_ids: Any
    completion_ids: Any
    media_inputs: dict[str, torch.Tensor]


def best_size(label: str, sizes: Sequence[int], run: Run) -> int | None:
    """Try the batch sizes in rising order, and return the fastest. It is None if none fits."""
    if len(sizes) == 1 and not ON_GPU:
        return sizes[0]
    timings = []
    for size in sizes:
        try:
            seconds = min(seconds_of(partial(run, size)) for _ in range(_ATTEMPTS_PER_SIZE))
        except torch.OutOfMemoryError:
            break
        timings.append((seconds, size))
        print(f"  {label} at {size}: {1000 * seconds / GROUPS:.0f} ms per group", file=sys.stderr, flush=True)
        best_seconds, _ = min(timings)
        if seconds > _PAST_THE_BEST * best_seconds:
            break
    gc.collect()
    torch.cuda.empty_cache()
    if not timings:
        return None
    _, fastest_size = min(timings)
    return fastest_size


def product_pass(backend: Any, work: list[Work], pack_tokens: int | str) -> None:
    """Run the forward and backward passes of vlrl, with `train.max_tokens_per_pack` set to `pack_tokens`."""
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
    is_clip = ids == config.video_token_id
    return {"mm_token_type_ids": is_image.long() + 2 * is_clip.long()}


def stock_pass(model: Any, folder: Path, work: list[Work]) -> Run:
    """Prepare the padded pass of transformers. Its inputs are made beforehand, which favours it."""
    processor = transformers.AutoProcessor.from_pretrained(folder)

    def patches(media: Sequence[Media]) -> Any:
        if media[0].is_clip:
            videos = [item.frames for item in media]
            inputs = processor.video_processor(videos, do_resize=False, do_sample_frames=False, return_tensors="pt")
        else:
            inputs = processor.image_processor([item.frames[0].copy() for item in media], return_tensors="pt")
        return {key: inputs[key].to(DEVICE) for key in _MEDIA_INPUTS if key in inputs}

    rows = []
    for group in work:
        for trajectory in group.trajectories:
            completion = trajectory.completion
            media_inputs = patches(group.prompt.media + completion.media)
            rows.append(StockRow(group.prompt.token_ids, completion.token_ids, media_inputs))

    def run(size: int) -> None:
        model.zero_grad()
        for start in range(0, len(rows), size):
            stock_backward(model, rows[start : start + size])
        model.zero_grad()

    return run


def stock_backward(model: Any, batch: list[StockRow]) -> None:
    """Run one padded batch forward and backward, with logits for the completions only."""
    sequences = [torch.tensor(np.concatenate([row.prompt_ids, row.completion_ids])) for row in batch]
    padded = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=-1).to(DEVICE)
    ids = padded.clamp(min=0)
    mask = padded >= 0
    completion_tokens = max(len(row.completion_ids) for row in batch)
    media_inputs = {key: torch.cat([row.media_inputs[key] for row in batch]) for key in batch[0].media_inputs}
    logits = model(
        input_ids=ids,
        attention_mask=mask.long(),
        **token_types(model.config, ids),
        logits_to_keep=completion_tokens + 1,
        use_cache=False,
        **media_inputs,
    ).logits[:, :-1]
    logprobs = logits.log_softmax(-1).gather(2, ids[:, -completion_tokens:, None])[..., 0]
    loss = (logprobs * mask[:, -completion_tokens:]).mean()
    loss.backward()


def make_ways(backend: Any, stock_model: Any, work: list[Work]) -> dict[str, Way]:
    """vlrl's batch sizes are in tokens per pack, and those of transformers are in completions."""
    alone = [Work(group.prompt, (trajectory,)) for group in work for trajectory in group.trajectories]
    group_tokens = max(piece.token_count for piece in work)
    sequence_tokens = max(piece.token_count for piece in alone)
    # The prompt with half of its completions may be all that fits.
    half_group_tokens = (group_tokens + len(work[0].prompt.token_ids)) // 2 + 1
    shared_sizes = [half_group_tokens]
    shared_sizes += [groups * group_tokens for groups in (1, 2, 4) if groups <= GROUPS]
    batches = [size for size in BATCHES if size <= len(alone)]
    if not ON_GPU:
        batches = [size for size in batches if size == 1 or size * sequence_tokens <= _MAX_CPU_BATCH_TOKENS]
    ways = {
        "shared": Way(partial(product_pass, backend, work), shared_sizes),
        "unshared": Way(partial(product_pass, backend, alone), [size * sequence_tokens for size in batches]),
    }
    if stock_model:
        ways["stock"] = Way(stock_pass(stock_model, backend.spec.model.folder, work), batches)
    return ways


def measure(
    name: str, backend: Any, stock_model: Any, work: list[Work], rounds: int, pack_tokens: int | None
) -> dict[str, Any]:
    ways = make_ways(backend, stock_model, work)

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

    passes = {}
    for way, (run, sizes) in ways.items():
        size = with_room(way, partial(best_size, f"{name} {way}", sizes, run))
        if size:
            passes[way] = partial(run, size)
    passes["auto_pack"] = partial(ways["shared"].run, "auto")  # This is what a run gets by default.
    if pack_tokens:
        passes["given_pack"] = partial(ways["shared"].run, pack_tokens)
    timers = {}
    for way, run in passes.items():
        timed_run = partial(seconds_of, run)
        timers[way] = partial(with_room, way, timed_run)
    return figures(alternate(timers, rounds))


def figures(seconds: dict[str, list[float]]) -> dict[str, Any]:
    """Turn each way's seconds, one number for each round, into the figures that are printed."""
    result = {f"{way}_ms_per_group": 1000 * statistics.median(times) / GROUPS for way, times in seconds.items()}
    result["ms_per_group"] = result.pop("shared_ms_per_group")
    for way in ("unshared", "stock"):
        result |= paired_ratio(f"vs_{way}", seconds.get(way, [math.nan]), seconds["shared"])
    for way in ("auto_pack", "given_pack"):
        if way in seconds:
            result |= paired_ratio(f"{way}_vs_unshared", seconds.get("unshared", [math.nan]), seconds[way])
    return result


def flops_per_group(model: ModelSpec, work: list[Work]) -> float:
    """Count the shared pass's operations for Qwen2.5-VL, without recomputation.

    A weight costs 6 for each token, and attention costs 12 for each query, key and channel.
    """
    text = model.family.text
    groups = [(group.prompt, [trajectory.completion for trajectory in group.trajectories]) for group in work]
    pack = build_pack(model.family, groups, torch.device("cpu"))
    pairs = 0.0  # These are the pairs of a query and a key that it attends to.
    for segment in pack.segments:
        mean_keys = len(segment.prefix) + (len(segment.tokens) + 1) / 2
        pairs += len(segment.tokens) * mean_keys
    width = text.hidden_size
    key_width = text.num_key_value_heads * model.family.head_size
    layer_weights = width * (2 * width + 2 * key_width + 3 * text.intermediate_size)
    decoder = text.num_hidden_layers * (6 * layer_weights * len(pack.token_ids) + 12 * pairs * width)
    head = 6 * width * text.vocab_size * len(pack.targets)
    tower = tower_flops(model.family.config.vision_config, work[0].prompt.resized_sizes[0], width)
    return (decoder + head) / len(work) + tower


def tower_flops(vision: Any, image_size: tuple[int, int], decoder_width: int) -> float:
    """Count the operations of Qwen2.5-VL's tower for one image. A patch has 1176 values, and a window 64 patches."""
    patches = np.prod(image_size) / 14**2
    width = vision.hidden_size
    block_weights = vision.depth * width * (4 * width + 3 * vision.intermediate_size)
    embedding_and_merger_weights = width * (1176 + 4 * width + decoder_width)
    full_attention_blocks = len(vision.fullatt_block_indexes)
    keys_per_patch = full_attention_blocks * patches + (vision.depth - full_attention_blocks) * 64
    return float(6 * (block_weights + embedding_and_merger_weights) * patches + 12 * width * patches * keys_per_patch)


def matrix_ceiling_tflops() -> float:
    """Measure the speed of one large matrix product, which no update can beat."""
    side = 8192 if ON_GPU else 2048
    matrix = torch.randn(side, side, device=DEVICE, dtype=getattr(torch, DTYPE))
    seconds = [seconds_of(partial(linear, matrix, matrix)) for _ in range(9)]
    return 2 * side**3 / statistics.median(seconds) / 1e12


def main() -> None:
    parser = benchmark_parser(__doc__, ONE_TURN, choices=list(WORKLOADS))
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as in train.backend=megatron")
    parser.add_argument("--uneven", action="store_true", help="completions of 0.25 to 1.75 times the length")
    parser.add_argument("--no-stock", action="store_true", help="leave out the slowest of the three")
    parser.add_argument("--pack-tokens", type=int, help="also time vlrl with packs of this size")
    parser.add_argument("--family", choices=FAMILIES, default="qwen2_5_vl")
    arguments = parser.parse_args()
    ceiling = matrix_ceiling_tflops()
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_model(arguments.model or Path(scratch), arguments.family)
        outline = {"model": {"path": str(folder)}, "domains": {"none": {"rewards": ["format"]}}}
        model = ModelSpec(folder, PromptFormat.load(folder), DEVICE, DTYPE)
        backend = make_backend({}, BackendSpec(load_config(outline, arguments.overrides), model, trains=True))
        stock_model = None
        if not arguments.no_stock:
            stock_model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=model.dtype)
        for name, workload in chosen_workloads(arguments).items():
            work = make_work(workload, model.prompt_format, arguments.uneven)
            result = measure(name, backend, stock_model, work, arguments.rounds, arguments.pack_tokens)
            has_one_image = not workload.crop_sizes and not workload.frame_count
            if has_one_image and model.family.config.model_type == "qwen2_5_vl":
                tflops = flops_per_group(model, work) / result["ms_per_group"] / 1e9
                result |= {"tflops": tflops, "share_of_matrix_ceiling": tflops / ceiling}
            results[name] = result
    print_results(results, arguments.json)


if __name__ == "__main__":
    main()
