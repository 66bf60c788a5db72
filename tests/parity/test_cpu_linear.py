"""Linear layers through oneDNN. The tiny models' are too small to take that path unless its threshold is lowered."""

from contextlib import closing

import pytest
import torch

from tests.support.backends import prompt_format_of
from tests.support.embedded import generate, make_engine
from tests.support.engines import TOLERANCE, Rig, converse, noise_in, worst_gap
from tests.support.parity import assert_parity
from tests.support.tiny import Plain, mixed_prompts
from vlrl.models import cpu_linear

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.fixture(autouse=True)
def on_every_layer(monkeypatch):
    monkeypatch.setattr(cpu_linear, "MIN_WEIGHTS", 1)
    monkeypatch.setattr(cpu_linear, "MIN_ROWS", 1)


@pytest.mark.parametrize(("family", "recompute"), [("qwen2_5_vl", "none"), ("qwen3_5_moe", "full")])
def test_logprobs_and_gradients_match_transformers(tiny_model, family, recompute, monkeypatch):
    product = cpu_linear._product
    calls = []
    monkeypatch.setattr(cpu_linear, "_product", lambda *given: calls.append(1) or product(*given))
    assert_parity(tiny_model(family), f"train.recompute={recompute}")
    assert calls


@pytest.mark.skipif(torch.cuda.is_available(), reason="the rig would use the GPU")
@pytest.mark.parametrize("route", ["auto", "files"])
@pytest.mark.parametrize("lagged", [False, True])
def test_decoding_never_uses_copies_of_older_weights(tiny_vl, tmp_path, route, lagged):
    with closing(Rig(tiny_vl, tmp_path, [f"rollout.weight_transfer={route}"])) as rig:
        rig.engine._stop_ids = frozenset(range(100))  # so that episodes are paused, which keeps the engine's state
        for step in range(2):
            groups = converse(rig.engine, rig.prompt_format, mixed_prompts(rig.prompt_format)[:2])
            assert rig.engine._network.cpu_linears._decoding_weights
            assert worst_gap(rig.plain, groups) < TOLERANCE
            rig.update(noise_in("", step), lagged=lagged)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
def test_decoding_pads_its_rows_to_few_counts_and_still_matches_transformers(tiny_model, family):
    folder = tiny_model(family)
    engine = make_engine(folder)
    plain = Plain(folder)
    counts = []
    engine._network.decoder.norm.register_forward_hook(lambda _, __, output: counts.append(len(output)))
    prompts = [prompt for seed in range(8) for prompt in mixed_prompts(prompt_format_of(folder), seed)]
    groups = generate(engine, prompts)
    lengths = [len(completion.token_ids) for group in groups for completion in group.completions]
    live = [sum(length > step for length in lengths) for step in range(1, max(lengths))]
    assert any(count > 32 and count % 2 for count in live)
    assert not any(count > 32 and count % 2 for count in counts[-len(live) :])
    assert worst_gap(plain, groups) < TOLERANCE
