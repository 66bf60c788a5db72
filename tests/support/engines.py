"""What the engines' tests share: a real trainer wired to an engine, and a real `vlrl serve`."""

import itertools
import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import replace

import httpx
import numpy as np
import psutil
import torch

from tests.support.backends import prompt_format_of
from tests.support.commands import QUICK_REWARDS, VLRL, free_port, read_lines, read_weights
from tests.support.embedded import finished
from tests.support.tiny import Plain, with_reply, with_turn
from vlrl import build
from vlrl.config import load_config
from vlrl.engines.replicas import Replicas
from vlrl.errors import RunError
from vlrl.placement.local import LocalPlacement
from vlrl.processing.prompts import PromptFormat
from vlrl.processing.spec import ModelSpec
from vlrl.training.backend import BackendSpec
from vlrl.types import Request, Sampling
from vlrl.weights.routes import choose_route
from vlrl.weights.sender import WeightSender
from vlrl.weights.sync import WeightSync

_cache_keys = itertools.count()
GPUS = torch.cuda.device_count()
DEVICE = "cuda" if GPUS else "cpu"
TOLERANCE = 1e-2 if GPUS else 1e-4  # GPU kernels may use TF32
# Several engines may live at once, on the trainer's device.
SHARED_DEVICE = ["rollout.weight_transfer=files", "rollout.vllm.gpu_memory_utilization=0.15", "train.compile=false"]
# The quick start for four steps, with updates that are large enough to show any stale weight.
FEW_STEPS = ["train.steps=4", "rollout.prompts_per_step=8", "train.learning_rate=3e-3", "train.warmup_steps=0"]
FEW_STEPS += ["train.schedule=constant", "eval.every_steps=0", "tracking.tensorboard=false", *QUICK_REWARDS]


def few_eval_rows(demo_config):
    sources = [{"path": source.path, "limit": 12} for source in load_config(demo_config).data.eval]
    return [f"data.eval={json.dumps(sources)}"]


def responses(run, step=0):
    samples = read_lines(run / "eval" / f"step-{step:06d}" / "samples.jsonl")
    assert len(samples) == 36
    return [sample["response"] for sample in samples]


def assert_both_towers_moved(demo_config, run):
    before = read_weights(demo_config.parent / "tiny-model")
    after = read_weights(run / "model")
    for suffix in ("visual.blocks.0.attn.qkv.weight", "layers.0.self_attn.v_proj.weight"):
        name = next(name for name in before if name.endswith(suffix))
        assert (after[name] - before[name]).abs().mean() > 1e-3


def config_tree(folder):
    return {
        "model": {"path": str(folder), "dtype": "float32"},
        "data": {"max_prompt_tokens": 400, "max_pixels": 200_000},
        "domains": {"all": {"rewards": ["format"]}},
        "rollout": {"max_completion_tokens": 100},
    }


def model_spec(folder, dtype="float32"):
    return ModelSpec(folder, PromptFormat.load(folder, None, 200_000), DEVICE, dtype)


def requests_for(prompts, seed=0):
    return [Request(slot=slot, prompt=prompt, seed=(seed * 1000 + slot) << 40) for slot, prompt in enumerate(prompts)]


def generate(engine, requests, completions=2, tokens=8, **options):
    sampling = Sampling(completions_per_prompt=completions, max_completion_tokens=tokens, **options)
    engine.submit(requests, sampling)
    try:
        return finished(engine, len(requests))
    except RunError:
        with suppress(RunError):
            engine.abort()
        raise


def converse(engine, prompt_format, prompts, between_turns=lambda: None, **options):
    """Generate groups of three episodes, each of three turns. A reply holds up to two images."""
    requests = [replace(request, cache_key=next(_cache_keys)) for request in requests_for(prompts)]
    groups = generate(engine, requests, completions=3, **options)
    episodes = []  # Each is the request for an episode's next turn, and holds the episode so far as its history.
    for request, group in zip(requests, groups, strict=True):
        for member, completion in enumerate(group.completions):
            episodes.append(replace(request, slot=len(episodes), member=member, history=completion))

    for turn in range(2):
        between_turns()
        answered = []
        for episode in episodes:
            image_count = (episode.member + turn) % 3 if prompt_format.pixels else 0
            image_sizes = [(90, 60), (56, 112)][:image_count]
            history = with_reply(prompt_format, episode.history, image_sizes, episode.slot)
            answered.append(replace(episode, seed=episode.slot + turn, history=history))
        next_turns = generate(engine, answered, completions=1, **options)
        episodes = []
        for episode, next_turn in zip(answered, next_turns, strict=True):
            episodes.append(replace(episode, history=with_turn(episode.history, next_turn.completions[0])))

    whole_groups = []
    for group in groups:
        completions = tuple(episode.history for episode in episodes if episode.prompt is group.prompt)
        whole_groups.append(replace(group, completions=completions))
    return whole_groups


@torch.no_grad()
def _gaps(plain, groups, **sampling):
    """How far each token's log-prob is from that of plain transformers, under the distribution that was sampled."""
    barred = prompt_format_of(plain.folder).barred_ids
    gaps = [
        plain.sampled_logprobs(group.prompt, completion, barred=barred, **sampling).numpy() - completion.logprobs
        for group in groups
        for completion in group.completions
    ]
    return np.abs(np.concatenate(gaps))


def worst_gap(plain, groups, **sampling):
    return _gaps(plain, groups, **sampling).max()


def mean_gap(plain, groups):
    return _gaps(plain, groups).mean()


class Rig:
    """A trainer and an engine as `vlrl train` wires them, and plain transformers with the trainer's weights."""

    def __init__(self, folder, weights_folder, overrides):
        self.config = config = load_config(config_tree(folder), [*SHARED_DEVICE, *overrides])
        self.model = model_spec(folder, config.model.dtype)
        self.plain = Plain(folder)
        self.weights_folder = weights_folder
        self.prompt_format = self.model.prompt_format
        self._stored = {name: weight.detach().clone() for name, weight in self.plain.model.named_parameters()}
        self._placement = placement = LocalPlacement()
        route = choose_route(config, DEVICE)
        policy = placement.worker_group("policy", "policy", self._backend, BackendSpec(config, self.model, trains=True))
        senders = placement.worker_group("policy", "sender", WeightSender, route, weights_folder)
        self._engines = placement.worker_group("engine", "engine", self._engine, config, self.model, route)
        self.replicas = Replicas(self._engines, WeightSync(config, route, policy, senders))
        self.version = 0
        self.replicas.sync(0)

    def _backend(self, components, spec):
        self.backend = build.make_backend(components, spec)
        return self.backend

    def _engine(self, components, *arguments):
        replica = build._engine(components, *arguments)
        self.engine = replica.engine
        return replica

    @torch.no_grad()
    def update(self, change=lambda name, weight: weight, lagged=False):
        """Act out a step of the loop. Its new weights are what `change` makes of the stored ones."""
        if not lagged:
            self.replicas.release()
        for name, weight in self.backend.weights():
            changed = change(name, self._stored[name].clone())
            self.plain.model.get_parameter(name).copy_(changed)
            weight.copy_(changed)
        self.version += 1
        self.replicas.sync(self.version)

    def close(self):
        self._placement.close()


def noise_in(part, seed):
    """A change for `Rig.update`, which adds much noise to the weights whose names hold `part`."""
    generator = torch.Generator().manual_seed(seed)

    def change(name, weight):
        noise = 0.05 * torch.randn(weight.shape, generator=generator)
        return weight + noise if part in name else weight

    return change


def living(processes, seconds=20):
    """Wait for the processes to end, and return those that have not."""
    deadline = time.monotonic() + seconds
    while True:
        psutil.wait_procs(processes, timeout=0.2)
        left = [process for process in processes if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]
        if not left or time.monotonic() > deadline:
            return left


@contextmanager
def served(config_path, log_folder, overrides=(), host="127.0.0.1", environment=None):
    """Start `vlrl serve`, and yield its URL and its process once it is ready."""
    port = free_port()
    command = [*VLRL, "serve", str(config_path), *SHARED_DEVICE, *overrides, f"rollout.server.url=http://{host}:{port}"]
    with open(log_folder / "stdout", "w") as stdout, open(log_folder / "stderr", "w") as stderr:
        process = subprocess.Popen(
            command, stdout=stdout, stderr=stderr, start_new_session=True, env=os.environ | (environment or {})
        )
    try:
        while True:
            assert process.poll() is None, (log_folder / "stderr").read_text()[-5000:]
            with suppress(httpx.TransportError):
                httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False)
                break
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}", process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
