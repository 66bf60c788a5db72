"""The embedded engine on a tiny model."""

import torch

from tests.support.backends import prompt_format_of
from vlrl.engines.embedded.engine import EmbeddedEngine
from vlrl.models.layers import LayerRunner
from vlrl.processing.spec import ModelSpec
from vlrl.types import Request, Sampling

SAMPLING = Sampling(completions_per_prompt=4, max_completion_tokens=20)


class RehearsingGraphs:
    """Stands in for CUDA graphs. It first runs each step without committing it, as their capture does."""

    def bind(self, tensors):
        pass

    def run(self, function, key, arrays):
        inputs = [torch.as_tensor(array) for array in arrays]
        function(*inputs, torch.tensor(False))
        return function(*inputs, torch.tensor(True))


def make_engine(folder, device="cpu", dtype="float32", runner=None):
    """Its stop tokens are common, so that sequences end at all lengths."""
    model = ModelSpec(folder, prompt_format_of(folder), device, dtype)
    engine = EmbeddedEngine(model, runner or LayerRunner(), vision_cache_bytes=1 << 20)
    engine._stop_ids = frozenset(range(25))
    return engine


def generate(engine, prompts, sampling=SAMPLING):
    requests = [Request(slot=prompt.row, prompt=prompt, seed=prompt.row) for prompt in prompts]
    engine.submit(requests, sampling)
    return finished(engine, len(requests))


def finished(engine, count):
    """Wait for so many groups, and return them in the order of their slots."""
    groups = []
    while len(groups) < count:
        groups += engine.poll()
    return sorted(groups, key=lambda group: group.slot)


def tokens_of(groups):
    return [completion.token_ids.tolist() for group in groups for completion in group.completions]
