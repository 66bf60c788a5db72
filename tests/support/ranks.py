"""The ranks of test_parallel.py: `python -m tests.support.ranks FOLDER` runs the cases in FOLDER/cases.json."""

import functools
import gc
import importlib
import json
import re
import sys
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
    save_model_files,
    weights_of,
    worst_gradient_error,
)
from tests.support.compiler import graphs_without_code_generation
from tests.support.memory import run_out_of_memory
from vlrl.training.work import share


def rank_share(backend, work, text_apart=False):
    count = backend.spec.ranks // backend.spec.parallel.ranks_per_model
    return ([work[:1], work[1:]] if text_apart else share(work, count))[backend.data_rank()]


@functools.cache
def expected_pass(model):
    return plain_pass(model, make_work(model, tools=True))


def parity(backend, model, folder, text_apart=False, out_of_memory=None, only_once=False):
    work = make_work(model, tools=True)
    longest = max(len(g.prompt.token_ids) + len(r.completion.token_ids) for g in work for r in g.trajectories)
    failures = None
    if out_of_memory and backend.rank == 1:
        limits = {"above_tokens": 0, "times": 1} if only_once else {"above_tokens": longest}
        failures = run_out_of_memory(backend, out_of_memory, **limits)
    assigned = rank_share(backend, work, text_apart)
    backend.offload_optimizer()
    backend.offload_weights()
    by_rank = [None] * backend.spec.ranks
    dist.all_gather_object(by_rank, backend.logprobs(assigned))
    found = {key: values for reported in by_rank for key, values in reported.items()}
    gradients, norm = probed_gradients(backend, assigned)
    assert failures != []
    if backend.rank:
        return {}
    logprobs, expected = expected_pass(model)
    frozen = [name for name in expected if backend.spec.config.model.freeze_vision and backend.family.is_vision(name)]
    expected = expected | {name: 0 * expected[name] for name in frozen}
    return {
        "logprobs": max(float(np.abs(found[key][0] - logprobs[key]).max()) for key in logprobs),
        "gradients": worst_gradient_error(gradients, expected),
        "norm": abs(norm / float(torch.cat([g.flatten() for g in expected.values()]).norm()) - 1),
        "frozen_tensors_that_moved": sum(bool(gradients[name].any()) for name in frozen),
    }


def take_steps(backend, model, seeds, rate=1e-3):
    for seed in seeds:
        backend.forward_backward(rank_share(backend, make_work(model, seed)), on_policy_loss(backend))
        backend.step(rate)


def save(backend, model, folder):
    """Three steps, a checkpoint, and the fourth step of the unbroken run."""
    take_steps(backend, model, range(3))
    backend.save_weights(folder / "model")
    if backend.rank == 0:
        save_model_files(backend.spec.model.prompt_format, folder / "model", backend.spec.model.dtype_name)
    backend.save_optimizer(folder / "optimizer")
    take_steps(backend, model, [3])
    backend.save_weights(folder / "unbroken")
    return {}


def resume(backend, model, folder):
    from tests.support.commands import read_weights

    backend.load_optimizer(model.parent / "optimizer")
    before, unbroken = weights_of(backend), read_weights(model.parent / "unbroken")
    take_steps(backend, model, [3])
    moves = [
        torch.cat([(weights[name] - before[name]).flatten().float() for name in before])
        for weights in (weights_of(backend), unbroken)
    ]
    return {"error": float((moves[0] - moves[1]).norm() / moves[1].norm())}


def train(backend, model, folder, rate, seeds):
    take_steps(backend, model, seeds, rate)
    backend.save_weights(folder)
    return {}


def non_finite(backend, model, folder):
    before, loss = weights_of(backend), on_policy_loss(backend)
    scale = float("inf") if backend.data_rank() == 1 else 1.0
    backend.forward_backward(rank_share(backend, make_work(model)), lambda *given: (scale * loss(*given)[0], {}))
    skipped = not np.isfinite(backend.step(1e-3))
    unchanged = all(torch.equal(before[name], after) for name, after in weights_of(backend).items())
    take_steps(backend, model, [0])
    return {
        "skipped": skipped,
        "unchanged": unchanged,
        "finite": all(w.isfinite().all() for w in weights_of(backend).values()),
    }


def weight_bytes(backend, model, folder):
    """What this rank's shards take after two steps, and what the model of memory predicts."""
    before = weights_of(backend)
    take_steps(backend, model, [0, 1], rate=1e-2)
    moved = any(not torch.equal(before[name], after) for name, after in weights_of(backend).items())
    held_bytes = sum(shard.nbytes for shard in backend._weight_tensors())
    return {"held": held_bytes, "predicted": backend.footprint.weight_bytes(compensated=False), "moved": moved}


def save_memory(backend, model, folder):
    def kibibytes(name):
        return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    model_bytes = sum(weight.nbytes for _, weight in backend.weights())
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = kibibytes("VmRSS")
    backend.save_weights(folder / "model")
    backend.save_optimizer(folder / "optimizer")
    extra = torch.tensor(kibibytes("VmHWM") - before)
    dist.all_reduce(extra)
    return {"copies": 1024 * int(extra) / (4 * model_bytes)}  # the state: weights, masters and two moments


def run_rank(rank, ranks, folder, cases):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / f"store-{ranks}"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=120))
    for name, (job, model, overrides, options) in cases.items():
        probe = GRADIENT_PROBE if job == "parity" else []
        backend = make_backend(Path(model), f"train.ranks={ranks}", *probe, *overrides)
        with graphs_without_code_generation() if backend.spec.runner.compile else nullcontext():
            result = globals()[job](backend, Path(model), folder / name, **options)
        if rank == 0:
            (folder / f"{name}.json").write_text(json.dumps(result))
        dist.barrier()
        getattr(backend, "close", lambda: None)()
        del backend
        gc.collect()
    dist.destroy_process_group()


def main(folder):
    """Importing takes far longer than a case, so the ranks are forks of this process."""
    gc.set_threshold(50_000)
    for module in ("vlrl.training.torch_backend", "transformers.modeling_utils"):
        importlib.import_module(module)
    for ranks, cases in json.loads((folder / "cases.json").read_text()).items():
        gc.freeze()  # or each case's collection would walk all that was imported
        torch.multiprocessing.start_processes(run_rank, (int(ranks), folder, cases), int(ranks), start_method="fork")
        importlib.import_module("vlrl.training.megatron")  # not before: it patches torch, which FSDP2 must not need


if __name__ == "__main__":
    main(Path(sys.argv[1]))
