"""Forward and backward of a GRPO update, per group, with the optimizer's state in memory.

Three ways, each at its best batch size: vlrl; "unshared", which is vlrl given groups of one; and "stock", a padded
transformers forward pass.
"""

import argparse
import gc
import math
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from workloads import DEVICE, DTYPE, GROUP_SIZE, ON_GPU, WORKLOADS, Workload, median_seconds, print_results, write_model

from vlrl.build import make_backend
from vlrl.config import load_config
from vlrl.models.attention import AttentionPlan
from vlrl.models.memory import peak_bytes
from vlrl.models.pack import build_pack
from vlrl.models.prompts import PromptFormat
from vlrl.models.spec import ModelSpec
from vlrl.training.backend import BackendSpec
from vlrl.training.loss import GrpoLoss
from vlrl.training.work import Response, Work
from vlrl.types import Completion, Prompt

GROUPS = 4 if ON_GPU else 1
BATCHES = [n for n in (1, 2, 4, 8, 16) if n <= GROUPS * GROUP_SIZE]  # completions in a pass


def make_work(workload: Workload, prompt_format: PromptFormat, uneven: bool) -> list[Work]:
    chance, work = np.random.default_rng(0), []
    for row in range(GROUPS):
        messages = ({"role": "user", "content": f"<image>{workload.question(row)}"},)
        ids = prompt_format.encode(messages, [workload.image_size], {})
        assert len(ids) == workload.text_tokens + np.prod(workload.image_size) // 28**2
        prompt = Prompt(file="", row=row, tag="", domain="", token_ids=ids, images=(np.asarray(workload.image(row)),))
        spread = chance.permutation(np.linspace(0.25, 1.75, GROUP_SIZE)) if uneven else np.ones(GROUP_SIZE)
        completions = (
            Completion(token_ids=chance.integers(0, 1000, n), logprobs=np.zeros(n), finish_reason="length")
            for n in (spread * workload.completion_tokens).round().astype(int)
        )
        work.append(
            Work(prompt, tuple(Response((row, i), c, chance.normal(), 1e-3) for i, c in enumerate(completions)))
        )
    return work


def best(label: str, sizes: Iterable[int], run: Callable[[int], object]) -> tuple[float, int]:
    """The fastest of rising batch sizes, timed again: seconds per group, and that size. NaN if none fits."""
    found = []
    for size in sizes:
        try:
            found.append((median_seconds(partial(run, size), 3 if ON_GPU else 1) / GROUPS, size))
        except torch.OutOfMemoryError:
            break
        print(f"  {label} at {size}: {1000 * found[-1][0]:.0f} ms per group", file=sys.stderr, flush=True)
    gc.collect()
    torch.cuda.empty_cache()
    if not found:
        return math.nan, 1
    size = min(found)[1]
    return median_seconds(partial(run, size)) / GROUPS, size


def measure_product(spec: BackendSpec, works: dict[str, list[Work]]) -> dict[str, dict[str, Any]]:
    backend, loss = make_backend({}, spec), GrpoLoss(spec.config.grpo, None, [], [])

    def run(work: list[Work], pack_tokens: int | str) -> None:
        train = spec.config.train.model_copy(update={"max_tokens_per_pack": pack_tokens})
        backend.spec = replace(spec, config=spec.config.model_copy(update={"train": train}))
        backend.discard_gradient()
        backend.forward_backward(work, loss)

    results: dict[str, dict[str, Any]] = {}
    for name, work in works.items():
        group = max(own.token_count for own in work)
        # Half a group repeats the prompt once more, and may be all that fits.
        sizes = [(group + len(work[0].prompt.token_ids)) // 2 + 1, *(group * n for n in (1, 2, 4) if n <= GROUPS)]
        shared, size = best(f"{name} shared", sizes, lambda tokens, work=work: run(work, tokens))
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()
        run(work, size)
        results[name] = {"ms_per_group": 1000 * shared, "peak_memory_gib": peak_bytes(spec.model.device) / 2**30}
        automatic = median_seconds(lambda work=work: run(work, "auto")) / GROUPS
        results[name]["auto_pack_ms_per_group"] = 1000 * automatic  # what a run gets by default
    for name, work in works.items():  # afterwards: on a CPU the peak is the whole process's
        alone = [Work(group.prompt, (response,)) for group in work for response in group.responses]
        sizes = [n * max(own.token_count for own in alone) for n in BATCHES]
        results[name]["unshared_ms_per_group"] = (
            1000 * best(f"{name} unshared", sizes, lambda n, own=alone: run(own, n))[0]
        )
    return results


def measure_stock(folder: Path, works: dict[str, list[Work]]) -> dict[str, float]:
    """Its inputs are made beforehand and it holds no optimizer state, both of which favour it."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=getattr(torch, DTYPE)).to(DEVICE)
    patcher = transformers.AutoProcessor.from_pretrained(folder).image_processor
    results = {}
    for name, work in works.items():
        patches = [patcher(images=[group.prompt.images[0].copy()], return_tensors="pt").to(DEVICE) for group in work]
        rows = [(group.prompt, own, r) for group, own in zip(work, patches, strict=True) for r in group.responses]

        def run(size: int, rows: list[Any] = rows) -> None:
            model.zero_grad()
            for batch in (rows[start : start + size] for start in range(0, len(rows), size)):
                sequences = [torch.tensor(np.concatenate([p.token_ids, r.completion.token_ids])) for p, _, r in batch]
                padded = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=-1).to(DEVICE)
                ids, mask, answer = padded.clamp(min=0), padded >= 0, max(r.token_count for _, _, r in batch)
                logits = model(
                    input_ids=ids,
                    attention_mask=mask.long(),
                    mm_token_type_ids=(ids == model.config.image_token_id).int(),
                    logits_to_keep=answer + 1,
                    use_cache=False,
                    **{key: torch.cat([own[key] for _, own, _ in batch]) for key in ("pixel_values", "image_grid_thw")},
                ).logits[:, :-1]
                (logits.log_softmax(-1).gather(2, ids[:, -answer:, None])[..., 0] * mask[:, -answer:]).mean().backward()

        results[name] = 1000 * best(f"{name} stock", BATCHES, run)[0]
    return results


def flops_per_group(model: ModelSpec, work: list[Work]) -> float:
    """Of the shared pass: 6 per weight and token, and attention at 12 per query, key and channel. No recomputation."""
    text, vision = model.family.text, model.family.config.vision_config
    pack = build_pack(
        model.family, [(g.prompt, [r.completion.token_ids for r in g.responses]) for g in work], torch.device("cpu")
    )
    plan = AttentionPlan.prefixed(pack.segments, torch.device("cpu"))
    pairs = float((plan.query_counts * (plan.key_counts - (plan.query_counts - 1) / 2)).sum())
    width, patches = text.hidden_size, np.prod(work[0].prompt.resized_sizes[0]) / 14**2
    layer = width * (2 * width + 2 * text.num_key_value_heads * model.family.head_size + 3 * text.intermediate_size)
    decoder = text.num_hidden_layers * (6 * layer * len(pack.token_ids) + 12 * pairs * width)
    head = 6 * width * text.vocab_size * len(pack.targets)
    side, whole = vision.hidden_size, len(vision.fullatt_block_indexes)
    per_patch = vision.depth * side * (4 * side + 3 * vision.intermediate_size) + side * (1176 + 4 * side + width)
    tower = 6 * per_patch * patches + 12 * side * patches * (whole * patches + (vision.depth - whole) * 64)
    return (decoder + head) / len(work) + float(tower)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as in train.backend=megatron")
    parser.add_argument("--uneven", action="store_true", help="completions of 0.25 to 1.75 times the length")
    parser.add_argument("--no-stock", action="store_true", help="leave out the slowest of the three")
    parser.add_argument("--model", type=Path, help="a folder in which to keep the random model between runs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_model(arguments.model or Path(scratch))
        outline = {"model": {"path": str(folder)}, "domains": {"none": {"rewards": ["format"]}}}
        model = ModelSpec(folder, PromptFormat.load(folder), DEVICE, DTYPE)
        works = {
            name: make_work(WORKLOADS[name], model.prompt_format, arguments.uneven) for name in arguments.workloads
        }
        spec = BackendSpec(load_config(outline, arguments.overrides), model, trains=True)
        results = measure_product(spec, works)
        gc.collect()
        stock = dict.fromkeys(works, math.nan) if arguments.no_stock else measure_stock(folder, works)
    side = 8192 if ON_GPU else 2048
    matrix = torch.randn(side, side, device=DEVICE, dtype=model.dtype)
    ceiling = 2 * side**3 / median_seconds(lambda: matrix @ matrix, 9) / 1e12
    for name, own in results.items():
        tflops = flops_per_group(model, works[name]) / own["ms_per_group"] / 1e9
        own |= {
            "stock_ms_per_group": stock[name],
            "vs_unshared": own["unshared_ms_per_group"] / own["ms_per_group"],
            "vs_stock": stock[name] / own["ms_per_group"],
            "tflops": tflops,
            "share_of_matrix_ceiling": tflops / ceiling,
        }
    print_results(results, arguments.json)


if __name__ == "__main__":
    main()
