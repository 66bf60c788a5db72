"""Models that run through transformers' own forward pass and their own processor, against plain transformers."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from tests.support.backends import (
    make_backend,
    make_config,
    make_work,
    on_policy_loss,
    prompt_format_of,
    save_model_files,
    weights_of,
)
from tests.support.engines import generate, requests_for
from tests.support.parity import assert_parity
from tests.support.tiny import Plain, make_prompt, noise_image, write_model
from vlrl.build import Plan
from vlrl.engines.embedded.engine import EmbeddedEngine
from vlrl.engines.vllm.settings import engine_arguments
from vlrl.errors import UserError
from vlrl.models.families import general
from vlrl.models.folders import model_folder
from vlrl.models.layers import LayerRunner
from vlrl.processing.prompts import PromptFormat
from vlrl.processing.spec import ModelSpec
from vlrl.types import MediaShape

VISION_FAMILIES = ["internvl", "gemma3", "gemma4", "glm4v", "qwen2_vl", "llava_onevision", "idefics3", "smolvlm"]
SIZES = [(30, 40), (640, 480), (101, 333), (1500, 1500)]


def format_under(folder, *overrides):
    return PromptFormat.for_config(folder, make_config(folder, *overrides))


def pixels_shown(prompt_format, rule, size):
    """What the tower is given of an image of this size, counted in the processor's real output."""
    media = rule.media(noise_image(0, size))
    inputs = prompt_format.family.processor.model_inputs([media], torch.float32, torch.device("cpu"))
    if "image_grid_thw" in inputs:
        return int(inputs["image_grid_thw"].prod()) * 14**2
    return inputs["pixel_values"].numel() // 3


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_token_ids_are_the_processors_own_at_any_size(tiny_model, family):
    folder = tiny_model(family)
    plain = Plain(folder)
    for size in [(30, 40), *SIZES[1:3]]:
        prompt = make_prompt(prompt_format_of(folder), "<image>\n<image>What?", [noise_image(0, size)] * 2)
        assert prompt.token_ids.tolist() == plain.inputs(prompt)["input_ids"][0].tolist()


def random_sizes(count):
    """From thumbnails to large photos, and up to 40 times as long as they are wide."""
    sides = 2 ** np.random.default_rng(0).uniform(5.5, 10.8, (count, 2))
    return [(int(width), int(height)) for width, height in sides]


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        *[(family, []) for family in VISION_FAMILIES],
        ("qwen2_vl", ["data.max_pixels=20000"]),
        ("smolvlm", ["model.processor_args.size={longest_edge: 96}"]),
    ],
)
def test_a_stand_in_size_gets_the_tokens_of_the_size_that_it_stands_for(tiny_model, family, overrides):
    prompt_format = format_under(tiny_model(family), *overrides)
    image_tokens = prompt_format.family.image_tokens
    for size in random_sizes(40):
        assert image_tokens(prompt_format.stand_in_shape(size)) == image_tokens(MediaShape(size))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("smolvlm", {"do_resize": False}),
        ("smolvlm", {"size": {"longest_edge": 96}}),
    ],
)
def test_a_size_stands_for_itself_under_settings_that_the_arithmetic_ignores(tiny_model, tmp_path, family, settings):
    shutil.copytree(tiny_model(family), tmp_path, dirs_exist_ok=True)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    vars(processor.image_processor).update(settings)
    processor.save_pretrained(tmp_path)
    prompt_format = format_under(tmp_path)
    sizes = random_sizes(40)
    assert [prompt_format.stand_in_shape(size).size for size in sizes] == sizes


def test_images_of_many_sizes_need_few_runs_of_the_processor(tiny_model):
    prompt_format = format_under(tiny_model("llava_onevision"))
    stand_ins = {prompt_format.stand_in_shape(size) for size in random_sizes(200)}
    assert len(stand_ins) < 20


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3", "gemma3", "llava_onevision"])
def test_collapsing_leaves_one_bare_placeholder_per_image(tiny_model, family):
    prompt_format = prompt_format_of(tiny_model(family))
    prompt = make_prompt(prompt_format, "<image><image>\na", [noise_image(0, (60, 90)), noise_image(1, (120, 60))])
    parts = [{"type": "image"}, {"type": "image"}, {"type": "text", "text": "\na"}]
    tokenizer = prompt_format.tokenizer
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True, tokenize=False
    )
    assert prompt_format.collapsed(prompt.token_ids, prompt.media) == tokenizer.encode(text)


@pytest.mark.parametrize("family", ["glm4v", "gemma3", "internvl"])
def test_a_placeholder_in_a_question_stays_text(tiny_model, family):
    prompt_format = prompt_format_of(tiny_model(family))
    question = "".join(prompt_format.family.placeholder_tokens)
    token_ids = make_prompt(prompt_format, question).token_ids
    assert not set(token_ids) & set(prompt_format.barred_ids)
    assert question in prompt_format.decode(token_ids)


def test_processor_args_reach_the_processor(tiny_model):
    folder = tiny_model("idefics3")
    image = noise_image(0, (200, 150))
    tiled = make_prompt(prompt_format_of(folder), "<image>", [image])
    whole = make_prompt(format_under(folder, "model.processor_args.do_image_splitting=false"), "<image>", [image])
    assert len(whole.token_ids) < len(tiled.token_ids)
    assert whole.token_ids.tolist() == Plain(folder, do_image_splitting=False).inputs(whole)["input_ids"][0].tolist()
    assert (whole.resized_sizes, tiled.resized_sizes) == (((64, 64),), ((200, 150),))


@pytest.mark.parametrize(
    ("family", "argument", "message"),
    [
        ("idefics3", "do_image_spliting=false", "no such argument; did you mean do_image_splitting"),
        ("idefics3", "do_image_splitting=often", "model.processor_args: Idefics3Processor fails"),
        ("qwen2_vl", "merge_size=1", "the vision tower is built for its own value"),
        ("qwen2_5_vl", "do_normalize=false", "can change only size, min_pixels, max_pixels"),
        ("qwen2_5_vl", "max_pixels=many", "model.processor_args.max_pixels: .* integer"),
        ("qwen3", "do_resize=false", "reads only text"),
    ],
)
def test_a_processor_argument_that_cannot_be_followed_is_refused(tiny_model, family, argument, message):
    with pytest.raises(UserError, match=message):
        format_under(tiny_model(family), f"model.processor_args.{argument}")


@pytest.mark.parametrize(
    ("family", "argument"),
    [
        ("gemma3", "size={height: 28, width: 28}"),
        ("internvl", "size={height: 112, width: 112}"),
    ],
)
def test_a_processor_argument_that_the_tower_cannot_follow_is_refused_as_the_model_loads(tiny_model, family, argument):
    folder = tiny_model(family)
    prompt_format = format_under(folder, f"model.processor_args.{argument}")
    with pytest.raises(UserError, match=r"model\.processor_args: the model cannot take"):
        EmbeddedEngine(ModelSpec(folder, prompt_format, "cpu", "float32"), LayerRunner())


def test_qwens_own_limit_may_come_from_processor_args(tiny_vl):
    assert format_under(tiny_vl, "model.processor_args.max_pixels=5000").pixels.max_pixels == 5000


@pytest.mark.parametrize(
    ("family", "limit"),
    [("internvl", 4 * 56**2), ("internvl", 56**2), ("smolvlm", 2 * 64**2), ("glm4v", 20_000), ("qwen2_vl", 20_000)],
)
def test_a_pixel_limit_is_kept_to_and_mostly_used(tiny_model, family, limit):
    prompt_format = format_under(tiny_model(family), f"data.max_pixels={limit}")
    counts = [pixels_shown(prompt_format, prompt_format.pixels, size) for size in SIZES]
    assert limit / 2 <= max(counts) <= limit


def test_a_domain_may_narrow_the_limit_of_a_model_with_a_grid(tiny_model):
    folder = tiny_model("glm4v")
    config = make_config(folder, "domains.d.max_pixels=9000")
    prompt_format = PromptFormat.for_config(folder, config)
    assert 4500 < pixels_shown(prompt_format, prompt_format.domain_pixels(config)["d"], (640, 480)) <= 9000


@pytest.mark.parametrize("family", ["glm4v", "qwen2_vl"])
def test_a_domain_may_widen_the_limits_of_a_model_with_a_grid(tiny_model, family):
    folder = tiny_model(family)
    limits = ["data.min_pixels=8000", "data.max_pixels=9000", "domains.d.min_pixels=1000", "domains.d.max_pixels=50000"]
    config = make_config(folder, *limits)
    prompt_format = PromptFormat.for_config(folder, config)
    domain_rule = prompt_format.domain_pixels(config)["d"]
    assert 40_000 < pixels_shown(prompt_format, domain_rule, (640, 480)) <= 50_000
    assert pixels_shown(prompt_format, domain_rule, (56, 56)) == 56 * 56
    assert pixels_shown(prompt_format, prompt_format.pixels, (640, 480)) <= 9000
    assert pixels_shown(prompt_format, prompt_format.pixels, (56, 56)) >= 8000


@pytest.mark.parametrize(
    ("family", "run_limit"),
    [("internvl", "data.max_pixels=12544"), ("qwen2_vl", "model.processor_args.max_pixels=9000")],
)
def test_a_domains_wider_limit_is_refused_where_the_whole_run_shares_a_lower_one(tiny_model, family, run_limit):
    folder = tiny_model(family)
    config = make_config(folder, run_limit, "domains.d.max_pixels=50000")
    with pytest.raises(UserError, match=r"domains\.d\.max_pixels .* cannot be kept to"):
        PromptFormat.for_config(folder, config).domain_pixels(config)


@pytest.mark.parametrize(
    ("family", "limit"),
    [
        ("gemma3", "data.max_pixels=3000"),
        ("gemma3", "data.min_pixels=4000"),
        ("internvl", "data.max_pixels=3000"),
        ("internvl", "domains.d.max_pixels=7000"),
        ("llava_onevision", "data.max_pixels=2000"),
    ],
)
def test_a_pixel_limit_that_cannot_be_kept_to_is_refused(tiny_model, family, limit):
    folder = tiny_model(family)
    config = make_config(folder, limit)
    with pytest.raises(UserError, match=f"{limit.partition('=')[0]} .* cannot be kept to"):
        PromptFormat.for_config(folder, config).domain_pixels(config)


def test_an_image_is_shrunk_to_a_token_cap_where_that_lowers_its_tokens(tiny_model):
    prompt_format = prompt_format_of(tiny_model("glm4v"))
    media = prompt_format.pixels.media(noise_image(0, (640, 480)), token_cap=50)
    assert 35 < prompt_format.family.slot_count(MediaShape(media.size)) <= 50


@pytest.mark.parametrize("override", ["train.recompute=full", "train.recompute=selective"])
def test_recomputation_changes_nothing_where_layers_share_their_keys(tiny_model, override):
    assert_parity(tiny_model("gemma4"), override)


@pytest.mark.parametrize("family", ["llava_onevision", "gemma4"])
def test_a_frozen_tower_gives_the_same_logprobs_and_does_not_move(tiny_model, family):
    folder = tiny_model(family)
    work = make_work(folder)
    frozen = make_backend(folder, "model.freeze_vision=true")
    expected = make_backend(folder).logprobs(work)
    for key, logprobs in frozen.logprobs(work).items():
        assert logprobs == pytest.approx(expected[key], abs=1e-4)
    before = weights_of(frozen)
    frozen.forward_backward(work, on_policy_loss(frozen))
    frozen.step(1e-2)
    moved = {name for name, weight in weights_of(frozen).items() if not weight.equal(before[name])}
    assert moved == {name for name in before if "language_model" in name}


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("mistral3", {}),
        ("mistral", {"sliding_window": 5}),
        ("gemma3_text", {"head_dim": 32, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}),
        ("granite", {"logits_scaling": 4.0, "attention_multiplier": 0.3, "residual_multiplier": 0.5}),
        ("stablelm", {}),  # It hands no keyword arguments down to its attention.
        ("mixtral", {"num_local_experts": 4}),
    ],
)
def test_a_type_that_has_no_entry_passes_its_check_and_matches(tmp_path, family, shape):
    folder = write_model(tmp_path, family, **shape)
    assert not prompt_format_of(folder).family.is_tested
    assert_parity(folder, "train.max_tokens_per_pack=45")
    make_backend(folder, "model.dtype=bfloat16")


def test_a_model_with_another_token_mixer_is_refused_from_its_config(tmp_path):
    transformers.Lfm2Config(num_hidden_layers=2, layer_types=["conv", "full_attention"]).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="cannot share a prompt in lfm2 models, since they have layers of type conv"):
        PromptFormat.load(tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_mixer_that_the_config_does_not_give_away_is_caught_as_the_model_loads(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(general, "_SHAREABLE_LAYER_TYPES", {"conv", "full_attention"})
    folder = write_model(tmp_path, "lfm2", layer_types=["conv", "full_attention"])
    with pytest.raises(UserError, match="lfm2 models, since their logits then differ from plain transformers'"):
        make_backend(folder, f"model.dtype={dtype}")


def test_a_processor_that_rewrites_the_text_around_an_image_is_refused(tiny_model, monkeypatch):
    """Idefics2's puts a space between an image and a word. Here Pixtral's is made to."""
    plain_call = transformers.PixtralProcessor.__call__

    def with_space(processor, text, **inputs):
        return plain_call(processor, text=[re.sub(r"(?<=\[IMG\])\b", " ", each) for each in text], **inputs)

    folder = tiny_model("mistral3")
    monkeypatch.setattr(transformers.PixtralProcessor, "__call__", with_space)
    with pytest.raises(UserError, match="mistral3 models, since their processor rewrites the text around an image"):
        PromptFormat.load(folder)


def test_attention_that_the_kernels_cannot_compute_is_refused(tmp_path):
    with pytest.raises(UserError, match="gemma2 models, since this one caps its attention scores"):
        make_backend(write_model(tmp_path, "gemma2", head_dim=32))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "internvl_chat", "auto_map": {}}, "needs code from its own repository.*end in -hf"),
        ({"model_type": "whisperer"}, "whisperer, is not a text or image-text model"),
    ],
)
def test_a_type_that_transformers_lacks_is_refused_by_name(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        PromptFormat.load(tmp_path)


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_vllm_on_a_cpu_is_refused_for_images_that_see_themselves_whole(tiny_model, family):
    folder = tiny_model(family)
    model = ModelSpec(folder, prompt_format_of(folder), "cpu", "float32")
    with pytest.raises(UserError, match="vLLM's CPU build lets an image's tokens see only earlier ones"):
        engine_arguments(make_config(folder, "rollout.engine=vllm"), model)


@pytest.mark.parametrize("option", ["domains.d.rewards=[detection]", "domains.d.tools=[zoom]"])
def test_what_reads_boxes_asks_how_a_model_writes_them_where_that_is_unknown(tiny_model, option):
    with pytest.raises(UserError, match=r"Set model\.box_frame"):
        Plan.make(make_config(tiny_model("gemma3"), option), trains=True)
    assert Plan.make(make_config(tiny_model("internvl"), option), trains=True).box_frame == "grid_1000"


@pytest.mark.slow
def test_pretrained_smolvlm_gives_transformers_greedy_answer_on_an_image_of_several_tiles(tmp_path):
    folder = model_folder("HuggingFaceTB/SmolVLM-256M-Instruct")
    image = Image.new("RGB", (1600, 380), "white")
    ImageDraw.Draw(image).text((60, 140), "Tea 2.50     Cake 6.50     TOTAL 9.00", fill="black", font_size=70)
    prompt = make_prompt(prompt_format_of(folder), "<image>What is the total?", [image])
    engine = EmbeddedEngine(ModelSpec(folder, prompt_format_of(folder), "cpu", "float32"), LayerRunner())
    (group,) = generate(engine, requests_for([prompt]), completions=1, temperature=0)
    plain = Plain(folder)
    inputs = plain.inputs(prompt)
    expected = plain.model.generate(**inputs, max_new_tokens=8, do_sample=False)[0].tolist()
    assert inputs["pixel_values"].shape[1] == 5
    assert [*prompt.token_ids, *group.completions[0].token_ids] == expected

    make_backend(folder).save_weights(tmp_path)
    save_model_files(prompt_format_of(folder), tmp_path, "float32")
    exported = Plain(tmp_path)
    assert exported.model.generate(**exported.inputs(prompt), max_new_tokens=8, do_sample=False)[0].tolist() == expected
