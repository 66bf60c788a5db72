"""The CUDA code on fake tensors, at published models' sizes. Those have a device, dtype and shape, and no values.

This shows that the code is well formed, not that it has run on a GPU.
"""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.published import write_config
from vlrl.engines.embedded.cache import CacheShape, KVCache
from vlrl.engines.embedded.decoding import Decoder
from vlrl.engines.embedded.sampling import Stages
from vlrl.engines.embedded.token_step import Sequences
from vlrl.models.attention import kernels
from vlrl.models.families import load_family
from vlrl.models.head import Head
from vlrl.models.layers import LayerRunner
from vlrl.models.network import Network
from vlrl.models.pack import build_pack
from vlrl.types import Completion, Prompt

CUDA = torch.device("cuda", 0)
MODELS = ["Qwen/Qwen2.5-VL-3B-Instruct", "Qwen/Qwen3-8B", "Qwen/Qwen3.5-4B", "Qwen/Qwen3.5-35B-A3B"]
COMPLETION = Completion(token_ids=np.zeros(100, int), logprobs=np.zeros(100), finish_reason="stop")
PROMPT = Prompt(file="", row=0, tag="", domain="", token_ids=np.zeros(300, np.int32))


class Calls(TorchDispatchMode):
    """The names of the operators that ran."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.names.add(operator.name())
        return operator(*arguments, **options or {})


@pytest.fixture(params=MODELS)
def fake_network(request, tmp_path, monkeypatch):
    """Builds the model on a device, with its widths and four of its layers."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    family = load_family(write_config(tmp_path, request.param))
    model = family.empty_model(torch.bfloat16)
    del model.get_submodule(family.decoder_name).layers[4:]

    def build(device):
        for module in model.modules():
            for tensors, wrap in ((module._parameters, torch.nn.Parameter), (module._buffers, torch.clone)):
                tensors |= {
                    k: wrap(torch.empty(t.shape, dtype=t.dtype, device=device))
                    for k, t in tensors.items()
                    if t is not None
                }
        barred = torch.zeros(family.text.vocab_size, dtype=torch.bool, device=device)
        return Network(family, model, LayerRunner(), device), Head(barred, 1.0, lambda function: function)

    with FakeTensorMode():
        yield build


def scores_of(network, head):
    return network(build_pack(network.family, [(PROMPT, [COMPLETION] * 8)], network.device), head)


@torch.no_grad()
def test_a_forward_pass_stays_on_the_gpu_and_takes_the_flash_kernel(fake_network):
    network, head = fake_network(CUDA)
    with Calls() as calls:
        scores = scores_of(network, head)
    assert {(part.device, part.dtype, part.shape) for part in scores} == {(CUDA, torch.float32, (800,))}
    assert "aten::_flash_attention_forward" in calls.names


def test_the_flash_path_gives_every_weight_a_gradient(fake_network, monkeypatch):
    """On fake CPU tensors, since autograd asks a GPU for its stream."""
    monkeypatch.setattr(kernels, "has_cuda_kernels", lambda *_: True)
    network, head = fake_network(torch.device("cpu"))
    with Calls() as calls:
        scores_of(network, head).logprobs.sum().backward()
    assert all(weight.grad.shape == weight.shape for weight in network.decoder.parameters())
    assert "aten::_flash_attention_backward" in calls.names


@torch.no_grad()
def test_a_token_step_reads_no_value_back_and_so_can_be_a_cuda_graph(fake_network):
    """A fake tensor raises if its value is asked for, or decides a shape."""
    network, head = fake_network(CUDA)
    decoder = Decoder(network, head.barred)
    decoder.graphs = None
    cache = KVCache(network, CacheShape(2, 512, 16, 128))
    decoder.prefill(cache, [PROMPT, PROMPT], [0, 1])
    sequences = Sequences(*np.zeros((4, 9), int))
    settings = np.zeros((4, 9), np.float32)
    picked = decoder.advance(cache, sequences, np.array([300, 300]), settings, Stages(True, 50, True))
    assert (picked.shape, picked.device) == ((2, 9), CUDA)
