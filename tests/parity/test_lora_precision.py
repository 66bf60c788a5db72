"""LoRA in bfloat16: the pass that trains must compute the model that the merged weights are."""

import pytest
import torch

from tests.support.backends import make_backend

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def change_of_output(folder, part, dtype, device):
    """What a faint adapter, of about a twentieth of bfloat16's step, adds to the output of one part of a layer."""
    model = make_backend(folder, "model.lora.rank=4", f"model.dtype={dtype}", device=device).network.decoder
    module = model.layers[-1].get_submodule(part)
    torch.manual_seed(0)
    inputs = [torch.randn(8192, model.config.hidden_size).to(device, getattr(torch, dtype))]
    if part.endswith("experts"):
        inputs += [torch.rand(8192, 6).topk(2).indices.to(device), torch.rand(8192, 2).to(inputs[0])]
    with torch.no_grad():
        before = module(*inputs).float()
        for name, weight in module.named_parameters():
            if "lora_B" in name:
                weight.copy_(2e-5 * torch.randn(weight.shape))
        return module(*inputs).float() - before


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "part"),
    [("qwen2_5_vl", "self_attn.q_proj"), ("qwen2_5_vl", "mlp.up_proj"), ("qwen3_moe", "mlp.experts")],
)
def test_a_faint_adapter_changes_outputs_as_much_as_in_float32(tiny_model, family, part, device):
    exact = change_of_output(tiny_model(family), part, "float32", device)
    rounded = change_of_output(tiny_model(family), part, "bfloat16", device)
    kept_share = (rounded * exact).sum() / exact.square().sum()
    assert kept_share.item() == pytest.approx(1, abs=0.1)
