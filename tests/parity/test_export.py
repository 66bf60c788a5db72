"""An exported model keeps its source's tensor names and tokenizer files."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.support.backends import make_backend, prompt_format_of, save_model_files, weights_of
from tests.support.commands import read_tensors
from tests.support.ranks import take_steps
from tests.support.tiny import Plain


def tensor_shapes(folder):
    return {name: tensor.shape for name, tensor in read_tensors(folder).items()}


def trained_and_exported(source, folder, *overrides):
    """Train `source` for one step, export it to `folder`, and return the trainer's weights."""
    backend = make_backend(source, *overrides)
    take_steps(backend, source, [0])
    backend.save_weights(folder)
    save_model_files(backend.spec.model.prompt_format, folder, "float32")
    return weights_of(backend)


@pytest.mark.parametrize("overrides", [[], ["model.lora.rank=4"]])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "idefics3", "gemma4", "qwen3", "qwen3_5", "qwen3_5_text"])
def test_names_and_shapes_are_the_sources_and_values_the_trainers(tiny_model, tmp_path, family, overrides):
    source = tiny_model(family)
    trained = trained_and_exported(source, tmp_path, *overrides)
    assert tensor_shapes(tmp_path) == tensor_shapes(source)
    torch.testing.assert_close(dict(Plain(tmp_path).model.named_parameters()), trained, atol=0, rtol=0)


def test_a_stored_tied_head_follows_the_embedding(tiny_text, tmp_path):
    source = shutil.copytree(tiny_text, tmp_path / "source")
    tensors = read_tensors(tiny_text)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, source / "model.safetensors")
    trained = trained_and_exported(source, tmp_path / "model")
    assert read_tensors(tmp_path / "model")["lm_head.weight"].equal(trained["model.embed_tokens.weight"])


@pytest.fixture
def mixed_precision_source(tiny_model, tmp_path):
    """Qwen3.5 is published in bfloat16, except for a few vectors in float32."""
    source = shutil.copytree(tiny_model("qwen3_5"), tmp_path / "source")
    published = {name: tensor.bfloat16() for name, tensor in read_tensors(source).items()}
    for name in float32_names(published):
        published[name] = published[name].float() + 1e-4
    save_file(published, source / "model.safetensors")
    return source


def float32_names(tensors):
    names = [name for name in tensors if name.endswith(("A_log", "linear_attn.norm.weight"))]
    assert names
    return names


def test_vectors_published_in_float32_stay_so_and_round_to_the_trained_weights(mixed_precision_source, tmp_path):
    published = read_tensors(mixed_precision_source)
    trained = trained_and_exported(mixed_precision_source, tmp_path / "model", "model.dtype=bfloat16")
    exported = read_tensors(tmp_path / "model")
    for name, tensor in exported.items():
        assert tensor.dtype == published[name].dtype
    for name in float32_names(published):
        assert exported[name].bfloat16().equal(trained[name])


def test_lora_leaves_vectors_published_in_float32_untouched(mixed_precision_source, tmp_path):
    published = read_tensors(mixed_precision_source)
    trained_and_exported(mixed_precision_source, tmp_path / "model", "model.dtype=bfloat16", "model.lora.rank=4")
    exported = read_tensors(tmp_path / "model")
    for name in float32_names(published):
        assert exported[name].equal(published[name])


def test_tokenizer_files_are_copied_byte_for_byte(tiny_vl, tmp_path):
    source = shutil.copytree(tiny_vl, tmp_path / "source")
    (source / "merges.txt").write_text("#version: 0.2\n")
    (source / "trainer_state.json").write_text("{}")
    save_model_files(prompt_format_of(source), tmp_path / "model", "float32")
    for name in ("tokenizer.json", "tokenizer_config.json", "merges.txt", "chat_template.jinja"):
        assert (tmp_path / "model" / name).read_bytes() == (source / name).read_bytes()
    assert not (tmp_path / "model" / "trainer_state.json").exists()


@pytest.mark.parametrize("generation", [None, {"eos_token_id": 7, "top_k": 3, "do_sample": True}])
def test_the_generation_config_names_every_stop_token(tiny_text, tmp_path, generation):
    source = shutil.copytree(tiny_text, tmp_path / "source")
    (source / "generation_config.json").unlink()
    if generation:
        (source / "generation_config.json").write_text(json.dumps(generation))
    save_model_files(prompt_format_of(source), tmp_path / "model", "float32")
    exported = transformers.GenerationConfig.from_pretrained(tmp_path / "model")
    exported_ids = torch.tensor(exported.eos_token_id).flatten().tolist()  # It may be one id or a list.
    assert set(exported_ids) == set(prompt_format_of(source).stop_ids)
    if generation:
        assert exported.top_k == 3
        assert len(exported.eos_token_id) == 2


# Saves a source as transformers 4 does, or prints what it makes of an export.
IN_TRANSFORMERS_4 = """
import json, sys, torch, transformers as t
assert t.__version__.startswith("4.")
job, folder, tiny = sys.argv[1:]
if job == "write":
    shape = {"hidden_size": 64, "intermediate_size": 96}
    config = t.Qwen2_5_VLConfig(
        **shape, vocab_size=275, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1, eos_token_id=258,
        bos_token_id=None, rope_scaling={"type": "mrope", "mrope_section": [4, 6, 6]}, image_token_id=261,
        vision_config={**shape, "depth": 1, "num_heads": 2, "out_hidden_size": 64},
    )
    t.Qwen2_5_VLForConditionalGeneration(config).save_pretrained(folder)
    tokenizer = t.Qwen2TokenizerFast(tokenizer_file=f"{tiny}/tokenizer.json", eos_token="<|im_end|>")
    template = open(f"{tiny}/chat_template.jinja").read()
    parts = t.Qwen2VLImageProcessor(), tokenizer, t.Qwen2VLVideoProcessor(), template
    t.Qwen2_5_VLProcessor(*parts).save_pretrained(folder)
else:
    model, loaded = t.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(loaded.values()), loaded
    inputs = t.AutoProcessor.from_pretrained(folder)(text=["Count them."], return_tensors="pt")
    print(json.dumps(model(**inputs).logits[0, -1].tolist()))
"""


@pytest.mark.skipif("VLRL_TRANSFORMERS_4" not in os.environ, reason="make test-oldest installs it")
def test_transformers_4_loads_the_export_of_a_model_that_it_wrote(tiny_vl, tmp_path):
    def in_transformers_4(job, folder):
        environment = os.environ | {"PYTHONPATH": os.environ["VLRL_TRANSFORMERS_4"]}
        command = [sys.executable, "-c", IN_TRANSFORMERS_4, job, folder, tiny_vl]
        return subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout

    in_transformers_4("write", tmp_path / "source")
    trained_and_exported(tmp_path / "source", tmp_path / "model")
    plain = Plain(tmp_path / "model")
    expected = plain.model(**plain.processor(text=["Count them."], return_tensors="pt")).logits[0, -1]
    assert json.loads(in_transformers_4("load", tmp_path / "model")) == pytest.approx(expected.tolist(), abs=1e-5)
