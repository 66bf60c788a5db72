"""Model folders as they are published: special tokens, templates, stop tokens and tensors."""

import json
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import transformers
from safetensors.torch import load_file, save_file

from tests.support.tiny import make_prompt
from vlrl.models.families import load_family
from vlrl.models.tensor_check import check_tensors
from vlrl.processing.prompts import PromptFormat


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("qwen3", tied=False), tmp_path / "model")


@contextmanager
def edited(path):
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


def add_special_tokens(folder, *tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    tokenizer.save_pretrained(folder)
    return tokenizer.convert_tokens_to_ids(list(tokens))


def response(folder, sampled):
    prompt_format = PromptFormat.load(folder)
    ids = np.array(prompt_format.tokenizer.encode(sampled))
    return prompt_format.response(make_prompt(prompt_format, "Hi").token_ids, ids)


def test_an_image_mark_that_a_model_samples_is_not_its_text(folder):
    assert response(folder, "9<|image_pad|><|vision_end|><|im_end|>") == "9"


def test_tags_that_are_special_tokens_stay_in_the_response(folder):
    add_special_tokens(folder, "<think>", "</think>", "<answer>", "</answer>", "<|box_start|>")
    written = "<think>a</think><answer><|box_start|>9</answer>"
    assert response(folder, f"{written}<|im_end|>") == written


@pytest.mark.parametrize(("opened", "kept"), [("<think>\n", "<think>\n"), ("<think>\n\n</think>\n\n", "")])
def test_a_thought_that_the_template_leaves_open_starts_the_response(folder, opened, kept):
    with (folder / "chat_template.jinja").open("a") as template:
        template.write(f"{{% if add_generation_prompt %}}{{{{ {opened!r} }}}}{{% endif %}}")
    assert response(folder, "Easy.") == f"{kept}Easy."


@pytest.mark.parametrize("named_in", ["config.json", "generation_config.json", "chat_template.jinja"])
def test_generation_stops_at_an_end_token_whichever_file_names_it(folder, named_in):
    (end,) = add_special_tokens(folder, "<|end|>")
    assert end not in PromptFormat.load(folder).stop_ids
    if named_in.endswith(".json"):
        with edited(folder / named_in) as settings:
            settings["eos_token_id"] = [end]
    else:
        (folder / named_in).write_text((folder / named_in).read_text().replace("<|im_end|>", "<|end|>"))
    assert end in PromptFormat.load(folder).stop_ids
    assert response(folder, "9<|end|>") == "9"


def findings(folder):
    return check_tensors(load_family(folder), folder)


def test_a_renamed_tensor_is_named_as_missing_and_as_dropped(folder):
    assert findings(folder) == (None, None)
    tensors = load_file(folder / "model.safetensors")
    tensors["head.weight"] = tensors.pop("lm_head.weight")
    save_file(tensors, folder / "model.safetensors")
    refusal, warning = findings(folder)
    assert "lack 1 tensor: lm_head.weight" in refusal
    assert "no place for 1 tensor: head.weight" in warning


@pytest.mark.parametrize(
    ("changes", "refusal", "warning"),
    [
        ({"num_hidden_layers": 1, "layer_types": ["full_attention"]}, "", "model.layers.1.input_layernorm.weight"),
        ({"num_hidden_layers": 3, "layer_types": ["full_attention"] * 3}, "lack 11 tensors: model.layers.2.", ""),
        ({"intermediate_size": 64}, "other shapes for 6 tensors", ""),
        ({"tie_word_embeddings": True}, "lm_head.weight that differs", ""),
    ],
)
def test_a_config_that_does_not_fit_its_tensors(folder, changes, refusal, warning):
    with edited(folder / "config.json") as config:
        config.update(changes)
    for found, expected in zip(findings(folder), (refusal, warning), strict=True):
        assert expected in found if expected else found is None
