"""A PEFT adapter as `model.path`, against the same adapter in plain PEFT."""

import json
import shutil

import httpx
import peft
import pytest
import torch
from huggingface_hub.errors import GatedRepoError

from tests.support.adapters import write_adapter
from tests.support.backends import make_backend, make_config, make_work, on_policy_loss, weights_of
from tests.support.tiny import Plain
from vlrl.build import Plan
from vlrl.errors import UserError
from vlrl.models import folders
from vlrl.models.folders import model_folder
from vlrl.runs.settings import weights_digest

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def merged_by_peft(base, adapter):
    return dict(peft.PeftModel.from_pretrained(Plain(base).model, adapter).merge_and_unload().named_parameters())


def load(path, *overrides):
    return Plan.make(make_config(path, "placement.device=cpu", *overrides), trains=False).model()


def read(model, names):
    stored = model.stored_weights()
    return {name: stored.read(name, stored.shape(name)) for name in names}


def edit_settings(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2_5_vl", {"target_modules": "all-linear"}),
        ("qwen3", {"use_rslora": True, "rank_pattern": {"o_proj": 4}, "alpha_pattern": {r"0\.self_attn\.q_proj": 1}}),
        ("qwen3_moe", {"target_parameters": EXPERTS}),
        ("qwen3_vl_moe", {"target_parameters": EXPERTS[1:]}),
    ],
)
def test_an_adapter_gives_the_weights_that_peft_merges(tiny_model, tmp_path, family, settings):
    adapter = write_adapter(tiny_model(family), tmp_path / "adapter", **settings)
    expected = merged_by_peft(tiny_model(family), adapter)
    model = load(adapter)
    torch.testing.assert_close(read(model, expected), expected)
    with model.without_adapter(tmp_path / "merged") as merged:
        torch.testing.assert_close(dict(Plain(merged.folder).model.named_parameters()), expected)
    assert not (tmp_path / "merged").exists()


def test_an_adapter_beside_the_weights_is_applied_to_them_and_not_to_the_base_that_it_names(tiny_text, tmp_path):
    folder = write_adapter(tiny_text, shutil.copytree(tiny_text, tmp_path / "both"))
    expected = merged_by_peft(tiny_text, folder)
    edit_settings(folder, base_model_name_or_path="/gone")
    torch.testing.assert_close(read(load(folder), expected), expected)


def test_a_faint_adapter_survives_in_bfloat16(tiny_text, tmp_path):
    adapter = write_adapter(tiny_text, tmp_path / "adapter", size=4e-5, target_modules="all-linear")
    base = dict(Plain(tiny_text).model.named_parameters())
    exact = merged_by_peft(tiny_text, adapter)
    rounded = read(load(adapter, "model.dtype=bfloat16"), exact)
    kept = sum(((rounded[name].float() - base[name].bfloat16()) * (exact[name] - base[name])).sum() for name in exact)
    whole = sum((exact[name] - base[name]).square().sum() for name in exact)
    assert (kept / whole).item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("family", "settings"), [("qwen2_5_vl", {}), ("qwen3_moe", {"target_parameters": EXPERTS[1:]})]
)
def test_lora_on_top_of_an_adapter_saves_one_for_the_first_base_and_resumes(tiny_model, tmp_path, family, settings):
    base = tiny_model(family)
    start = model_folder(str(write_adapter(base, tmp_path / "first", **settings)))
    lora = ("model.lora.rank=3", "model.lora.targets=[q_proj,up_proj]")
    backend = make_backend(start, *lora)
    before = weights_of(backend)
    torch.testing.assert_close(before, merged_by_peft(base, tmp_path / "first"))
    backend.forward_backward(make_work(base), on_policy_loss(backend))
    backend.step(0.01)
    backend.save_adapter(tmp_path / "second")
    trained = weights_of(backend)

    assert any(not trained[name].equal(before[name]) for name in trained)
    assert peft.LoraConfig.from_pretrained(tmp_path / "second").base_model_name_or_path == str(base)
    torch.testing.assert_close(trained, merged_by_peft(base, tmp_path / "second"))
    resumed = make_backend(start, *lora, adapter=tmp_path / "second")
    torch.testing.assert_close(weights_of(resumed), trained, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"bias": "all"}, "bias: all"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
    ],
)
def test_what_is_more_than_plain_lora_is_refused_by_name(tiny_text, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        load(write_adapter(tiny_text, tmp_path / "adapter", **settings))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model_name_or_path": "/gone"}, "set base_model_name_or_path"),
        ({"r": 4}, "fits no linear layer"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"a_later_feature": True}, "a_later_feature"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(tiny_text, tmp_path, changes, message):
    edit_settings(write_adapter(tiny_text, tmp_path), **changes)
    with pytest.raises(UserError, match=message):
        load(tmp_path)


def test_the_template_that_was_saved_with_an_adapter_is_used(tiny_text, tmp_path):
    template = "Be brief. " + load(tiny_text).prompt_format.tokenizer.chat_template
    (write_adapter(tiny_text, tmp_path) / "chat_template.jinja").write_text(template)
    assert load(tmp_path).prompt_format.tokenizer.chat_template == template


def test_an_adapters_scale_is_part_of_the_models_identity(tiny_text, tmp_path):
    before = weights_digest(load(write_adapter(tiny_text, tmp_path)).folder)
    edit_settings(tmp_path, lora_alpha=7)
    assert weights_digest(load(tmp_path).folder) != before


def test_every_download_asks_for_the_pinned_revision(tiny_text, monkeypatch):
    revisions = []
    monkeypatch.setattr(folders, "snapshot_download", lambda _, revision, **__: revisions.append(revision) or tiny_text)
    load("owner/model", "model.revision=v2")
    assert set(revisions) == {"v2"}


def test_a_revision_of_a_local_folder_is_refused(tiny_text):
    with pytest.raises(UserError, match="is a local folder"):
        load(tiny_text, "model.revision=v2")


def test_a_gated_model_says_how_to_get_access(monkeypatch):
    def refuse(*_, **__):
        raise GatedRepoError("401", response=httpx.Response(401, request=httpx.Request("GET", "http://127.0.0.1")))

    monkeypatch.setattr(folders, "snapshot_download", refuse)
    with pytest.raises(UserError, match=r"Accept its terms .*owner/model.*HF_TOKEN"):
        model_folder("owner/model")
