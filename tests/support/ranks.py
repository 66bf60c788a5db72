"""The ranks of test_parallel.py: `python -m tests.support.ranks FOLDER` runs the cases in FOLDER/cases.json.

A case names one of the jobs in this file. Every rank calls it with a fresh backend, the model's folder and a folder for
its files. What it returns on rank 0 goes to FOLDER/<case>.json.
"""

import functools
import gc
import importlib
import json
import re
import sys
from collections import ChainMap
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing

from tests.support.backends import (
    GRADIENT_PROBE,
    make_backend,
    make_work,
    on_policy_loss,
    plain_pass,
    probed_gradients,
    prompt_format_of,
    save_model_files,
    weights_of,
    worst_gradient_error,
)
from tests.support.clips import as_work, clip_prompts
from tests.support.commands import read_weights
from tests.support.compiler import graphs_without_code_generation
from tests.support.memory import run_out_of_memory
from tests.support.tiny import random_groups
from vlrl.training.work import share


def rank_share(backend, work, text_apart=False):
    """This rank's groups. With `text_apart`, one rank gets only the text prompt, and the other all the images."""
    if text_apart:
        shares = [work[:1], work[1:]]
    else:
        shares = share(work, backend.spec.ranks // backend.spec.parallel.ranks_per_model)
    return shares[backend.data_rank()]


@functools.cache
def expected_pass(model):
    return plain_pass(model, make_work(model, tools=True))


def longest_sequence(work):
    lengths = []
    for group in work:
        for trajectory in group.trajectories:
            lengths.append(len(group.prompt.token_ids) + len(trajectory.completion.token_ids))
    return max(lengths)


def parity(backend, model, folder, text_apart=False, out_of_memory=None, only_once=False):
    """How far the ranks' log-probs and gradients are from those of plain transformers."""
    work = make_work(model, tools=True)
    failures = None
    if out_of_memory and backend.rank == 1:
        limits = {"above_tokens": 0, "times": 1} if only_once else {"above_tokens": longest_sequence(work)}
        failures = run_out_of_memory(backend, out_of_memory, **limits)
    assigned = rank_share(backend, work, text_apart)
    backend.offload_optimizer()
    backend.offload_weights()
    by_rank = [None] * backend.spec.ranks
    dist.all_gather_object(by_rank, backend.logprobs(assigned))
    logprobs = ChainMap(*by_rank)
    gradients, norm = probed_gradients(backend, assigned)
    assert failures != [], "the rank should have run out of memory"
    if backend.rank != 0:
        return {}

    expected_logprobs, expected = expected_pass(model)
    frozen = [name for name in expected if backend.spec.config.model.freeze_vision and backend.family.is_vision(name)]
    expected = expected | {name: torch.zeros_like(expected[name]) for name in frozen}
    expected_norm = torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
    return {
        "logprobs": max(float(np.abs(logprobs[key][0] - values).max()) for key, values in expected_logprobs.items()),
        "gradients": worst_gradient_error(gradients, expected),
        "norm": abs(norm / float(expected_norm) - 1),
        "frozen_tensors_that_moved": sum(bool(gradients[name].any()) for name in frozen),
    }


def prompt_passes(backend, model, folder):
    """For each of Megatron's micro-batches of one group, whether it has the prompt's image."""
    work = make_work(model)[1:2]
    has_image = []
    backend._stage.register_forward_pre_hook(lambda _, inputs: has_image.append(bool(inputs[0].pack.media)))
    backend.logprobs(work)
    scoring = list(has_image)
    has_image.clear()
    backend.forward_backward(work, on_policy_loss(backend))
    return {"scoring": scoring, "update": has_image}


def take_steps(backend, model, seeds, rate=1e-3):
    for seed in seeds:
        backend.forward_backward(rank_share(backend, make_work(model, seed)), on_policy_loss(backend))
        backend.step(rate)


def save(backend, model, folder):
    """Take three steps and save a checkpoint. Then take the fourth step, and save that as the unbroken run."""
    take_steps(backend, model, range(3))
    backend.save_weights(folder / "model")
    if backend.rank == 0:
        save_model_files(backend.spec.model.prompt_format, folder / "model", backend.spec.model.dtype_name)
    backend.save_optimizer(folder / "optimizer")
    take_steps(backend, model, [3])
    backend.save_weights(folder / "unbroken")
    return {}


def resume(backend, model, folder):
    """Take the fourth step from the checkpoint, and compare its change with that of the unbroken run."""
    backend.load_optimizer(model.parent / "optimizer")
    before = weights_of(backend)
    take_steps(backend, model, [3])

    def change_to(after):
        return torch.cat([(after[name] - before[name]).flatten().float() for name in before])

    resumed = change_to(weights_of(backend))
    unbroken = change_to(read_weights(model.parent / "unbroken"))
    return {"error": float((resumed - unbroken).norm() / unbroken.norm())}


def train(backend, model, folder, rate, seeds):
    take_steps(backend, model, seeds, rate)
    backend.save_weights(folder)
    return {}


def text_and_clips(model):
    return [make_work(model)[0], *as_work(random_groups(clip_prompts(prompt_format_of(model))))]


def train_on_clips(backend, model, folder):
    """Take a step in which one rank has all the clips, and the other has only text."""
    backend.forward_backward(rank_share(backend, text_and_clips(model), text_apart=True), on_policy_loss(backend))
    backend.step(1e-3)
    backend.save_weights(folder)
    return {}


def non_finite(backend, model, folder):
    """Give one rank an infinite loss, and then take an ordinary step."""
    before = weights_of(backend)
    scale = float("inf") if backend.data_rank() == 1 else 1.0

    def scaled_loss(scores, trajectories):
        loss, _ = on_policy_loss(backend)(scores, trajectories)
        return scale * loss, {}

    backend.forward_backward(rank_share(backend, make_work(model)), scaled_loss)
    skipped = not np.isfinite(backend.step(1e-3))
    unchanged = all(torch.equal(before[name], after) for name, after in weights_of(backend).items())
    take_steps(backend, model, [0])
    return {
        "skipped": skipped,
        "unchanged": unchanged,
        "finite": all(weight.isfinite().all() for weight in weights_of(backend).values()),
    }


def weight_bytes(backend, model, folder):
    """What this rank's shards take after two steps, and what the model of memory predicts."""
    before = weights_of(backend)
    take_steps(backend, model, [0, 1], rate=1e-2)
    moved = any(not torch.equal(before[name], after) for name, after in weights_of(backend).items())
    held_bytes = sum(shard.nbytes for shard in backend._weight_tensors())
    return {"held": held_bytes, "predicted": backend.footprint.weight_bytes(compensated=False), "moved": moved}


def polling_threads(backend, model, folder):
    """Gloo has one such thread for each process group that is alive."""
    names = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
    return {"count": names.count("gloo_tcp_loop")}


def save_memory(backend, model, folder):
    """How many copies of the training state all ranks together allocate in order to save it."""

    def kibibytes(name):
        return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    model_bytes = sum(weight.nbytes for _, weight in backend.weights())
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = kibibytes("VmRSS")
    backend.save_weights(folder / "model")
    backend.save_optimizer(folder / "optimizer")
    extra = torch.tensor(kibibytes("VmHWM") - before)
    dist.all_reduce(extra)
    state_bytes = 4 * model_bytes  # The state is the weights, their master copies and two moments.
    return {"copies": 1024 * int(extra) / state_bytes}


def run_rank(rank, ranks, folder, cases):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / f"store-{ranks}"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=120))
    for name, (job, model, overrides, options) in cases.items():
        gc.freeze()  # Otherwise each collection would walk through all that has been imported, for a second or so.
        probe = GRADIENT_PROBE if job == "parity" else []
        backend = make_backend(Path(model), f"train.ranks={ranks}", *probe, *overrides)
        with graphs_without_code_generation() if backend.spec.runner.compile else nullcontext():
            result = globals()[job](backend, Path(model), folder / name, **options)
        if rank == 0:
            (folder / f"{name}.json").write_text(json.dumps(result))
        dist.barrier()
        if hasattr(backend, "close"):
            backend.close()
        del backend
        gc.collect()
    dist.destroy_process_group()


def main(folder):
    """Importing takes far longer than a case, so the ranks are forks of this process."""
    gc.set_threshold(50_000)
    for module in ("vlrl.training.torch_backend", "transformers.modeling_utils"):
        importlib.import_module(module)
    for ranks, cases in json.loads((folder / "cases.json").read_text()).items():
        torch.multiprocessing.start_processes(run_rank, (int(ranks), folder, cases), int(ranks), start_method="fork")
        # This waits until the first ranks have run, since it patches torch, and FSDP2 must work without that.
        importlib.import_module("vlrl.training.megatron")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
