"""Backends on tiny models, and the gradient that plain transformers gives for the same work."""

import functools

import torch

from tests.support.tiny import Plain, mixed_prompts, random_groups, with_episodes
from vlrl.config import load_config
from vlrl.models.export import model_files
from vlrl.processing.prompts import PromptFormat
from vlrl.processing.spec import ModelSpec
from vlrl.training.backend import BackendSpec
from vlrl.training.loss import GrpoLoss
from vlrl.training.work import Trajectory, Work

TEMPERATURE = 0.7
prompt_format_of = functools.cache(PromptFormat.load)


def make_config(folder, *overrides):
    outline = {"model": {"path": str(folder)}, "domains": {"d": {"rewards": ["format"]}}}
    return load_config(outline, [f"rollout.temperature={TEMPERATURE}", "train.compile=false", *overrides])


def make_backend(folder, *overrides, trains=True, device="cpu", adapter=None):
    config = make_config(folder, *overrides)
    dtype = "float32" if config.model.dtype == "auto" else config.model.dtype
    model = ModelSpec(folder, prompt_format_of(folder), device, dtype)
    spec = BackendSpec(config, model, trains, config.train.ranks, adapter)
    if config.train.backend == "megatron":
        from vlrl.training.megatron import MegatronBackend

        return MegatronBackend(spec)
    from vlrl.training.torch_backend import TorchBackend

    return TorchBackend(spec)


def make_work(folder, seed=0, tools=False):
    """Text-only, one-image and two-image groups, with uneven lengths, advantages and weights."""
    groups = random_groups(mixed_prompts(prompt_format_of(folder), seed), seed)
    if tools:
        groups[1] = with_episodes(prompt_format_of(folder), groups[1])
    work = []
    for group in groups:
        trajectories = []
        for member, completion in enumerate(group.completions):
            advantage = (-1) ** member * (1 + group.slot + member)
            trajectories.append(Trajectory((group.slot, member), completion, advantage, weight=0.01 / (1 + member)))
        work.append(Work(group.prompt, tuple(trajectories)))
    return work


def on_policy_loss(backend):
    return GrpoLoss(backend.spec.config.grpo, None, [], [])


def plain_pass(folder, work):
    """Plain transformers' log-probs by trajectory, and its gradients by weight.

    In a step's first update, GRPO's gradient is that of -advantage x log-prob.
    """
    plain = Plain(folder)
    barred_ids = prompt_format_of(folder).barred_ids
    logprobs = {}
    for group in work:
        for trajectory in group.trajectories:
            sampled = plain.sampled_logprobs(group.prompt, trajectory.completion, TEMPERATURE, barred_ids)
            loss = -trajectory.advantage * trajectory.weight * sampled.sum()
            loss.backward()
            logprobs[trajectory.key] = sampled.detach().numpy()
    gradients = {}
    for name, weight in plain.model.named_parameters():
        gradients[name] = torch.zeros_like(weight) if weight.grad is None else weight.grad
    return logprobs, gradients


# With these, one AdamW step moves each weight by -1000 x its gradient, so the weights show any backend's gradient.
GRADIENT_PROBE = ["train.betas=[0,0]", "train.adam_eps=1e7", "train.max_grad_norm=null"]


def probed_gradients(backend, work):
    """The gradients by weight, and their norm. The backend must have been made with `GRADIENT_PROBE`."""
    before = weights_of(backend)
    backend.forward_backward(work, on_policy_loss(backend))
    norm = backend.step(1e10)
    return {name: (before[name] - after) / 1e3 for name, after in weights_of(backend).items()}, norm


def weights_of(backend):
    return {name: weight.cpu().clone() for name, weight in backend.weights()}


def worst_gradient_error(actual, expected):
    """The largest relative error of any tensor."""
    assert actual.keys() == expected.keys()
    # Some gradients are zero but for rounding, such as that of a key's bias.
    floor = 1e-3 * max(gradient.norm() for gradient in expected.values())
    errors = []
    for name, gradient in expected.items():
        errors.append(float((actual[name] - gradient).norm() / max(gradient.norm(), floor)))
    return max(errors)


def save_model_files(prompt_format, folder, dtype):
    """Write all of a model folder but its weights, as a run does."""
    for name, content in model_files(prompt_format.family, prompt_format.pixels, prompt_format.stop_ids, dtype).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
