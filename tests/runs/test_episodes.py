"""Whole runs with tools, by a model that is scripted to call them."""

import gc
import json
import weakref

import pytest

import vlrl
from tests.support import tools
from tests.support.commands import read_lines, read_metrics, read_summary, read_weights
from tests.support.engines import SHARED_DEVICE
from tests.support.reports import page_data
from tests.support.tiny import noise_image
from vlrl.training.learner import Learner


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    for row in range(8):
        noise_image(row, (300, 200)).save(folder / f"{row}.png")
    lines = [
        {"prompt": "How many?", "image": f"{row}.png", "answer": "1", "data_source": ("look", "plain")[row % 2]}
        for row in range(8)
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return str(folder / "rows.jsonl")


@pytest.fixture(scope="module")
def config(tiny_model, rows):
    return {
        "model": {"path": str(tiny_model("qwen2_5_vl", replies=tools.ZOOMING))},
        "data": {"train": rows, "eval": rows, "max_pixels": 112 * 84, "workers": 1},
        "domains": {
            "look": {"tags": "look", "tools": ["zoom"], "max_turns": 3, "rewards": ["text", "tool_use"], "workers": 1},
            "plain": {"tags": "plain", "rewards": ["text"], "workers": 0},
        },
        "rollout": {"prompts_per_step": 4, "completions_per_prompt": 8, "max_completion_tokens": 400},
        "train": {"steps": 2, "learning_rate": 1e-3},
        "eval": {"temperature": 1, "completions_per_prompt": 8},
        "checkpoint": {"every_steps": 1},
        "tracking": {"tensorboard": False},
    }


@pytest.fixture(scope="module")
def trained(config, tmp_path_factory):
    return vlrl.train(config, [f"output_dir={tmp_path_factory.mktemp('trained')}"])


def evaluated(config, folder, *overrides):
    vlrl.evaluate(config, [f"output_dir={folder}", "domains.look.workers=0", *overrides])
    return [line for line in read_lines(folder / "eval/step-000000/samples.jsonl") if line["domain"] == "look"]


def test_domains_with_and_without_tools_train_together(trained):
    for metrics in read_metrics(trained):
        lines = read_lines(trained / f"rollouts/step-{metrics['step']:06d}.jsonl")
        calls = [call for line in lines for turn in line["turns"] for call in turn["calls"]]
        assert metrics["logprob_gap"] < 1e-4
        assert metrics["grad_norm"] > 0
        assert metrics["turns/mean"] == pytest.approx(sum(len(line["turns"]) for line in lines) / 32)
        assert metrics["tools/calls"] == len(calls) > metrics["tools/errors"] > metrics["tools/failures"] == 0
        assert metrics["length/mean"] == pytest.approx(2 * metrics["turns/mean"])  # a word and the stop token
        assert {len(line["turns"]) for line in lines if line["domain"] == "plain"} == {1}
        for line in lines:
            zoomed = any(turn["text"] == tools.ZOOM for turn in line["turns"][:-1])
            assert line["response"] == line["turns"][-1]["text"]
            assert len(line["turns"]) <= 3
            assert line["reward"] == (line["response"] == "<answer>1</answer>") * (1 + zoomed)
    assert read_summary(trained, 2)["domains"]["look"]["mean_turns"] > 1


@pytest.mark.parametrize(
    ("family", "lora"), [("qwen3_5", "null"), ("qwen3_5_moe", "{rank: 4}"), ("qwen3_vl_moe", "null")]
)
def test_recurrent_layers_and_experts_train_with_tools(config, tiny_model, tmp_path, family, lora):
    model = [f"model.path={tiny_model(family, replies=tools.ZOOMING)}", f"model.lora={lora}"]
    quick = ["eval.every_steps=0", "checkpoint.every_steps=0", "domains.look.workers=0", "rollout.prompts_per_step=2"]
    for step in read_metrics(vlrl.train(config, [*model, *quick, f"output_dir={tmp_path}"])):
        assert step["logprob_gap"] < 1e-4 < step["grad_norm"]
        assert step["tools/calls"] > 0
        assert ("experts/max_load" in step) == ("moe" in family)


@pytest.mark.vllm
@pytest.mark.usefixtures("forked_vllm")
def test_qwen3_5_trains_adapters_with_tools_in_vllm(config, tiny_model, tmp_path):
    """Each sync's checksums show that vLLM holds the merged weights. It runs this family only in bfloat16."""
    model = tiny_model("qwen3_5_moe", replies=tools.ZOOMING, linear_key_head_dim=128, linear_value_head_dim=128)
    overrides = [f"model.path={model}", "model.lora.rank=4", "model.dtype=bfloat16", "rollout.engine=vllm"]
    quick = ["eval.every_steps=0", "checkpoint.every_steps=0", "domains.look.workers=0", "rollout.prompts_per_step=2"]
    short = ["data.max_prompt_tokens=2000", f"output_dir={tmp_path}"]
    for step in read_metrics(vlrl.train(config, [*overrides, *SHARED_DEVICE, *quick, *short])):
        assert step["logprob_gap"] < 0.05
        assert step["grad_norm"] > 1e-4
        assert step["tools/calls"] > 0


def test_a_steps_images_are_freed_without_the_garbage_collector(config, tmp_path, monkeypatch):
    def watching(learner, groups, step):
        alive.append(sum(prompt() is not None for first, prompt in prompts if first <= step - 3))
        prompts.extend((step, weakref.ref(group.prompt)) for group in groups)
        return plain(learner, groups, step)

    plain = Learner.train
    prompts = []
    alive = []
    monkeypatch.setattr(Learner, "train", watching)
    gc.disable()
    try:
        vlrl.train(config, [f"output_dir={tmp_path}", "train.steps=5", "eval.every_steps=0"])
    finally:
        gc.enable()
    assert alive == [0] * 5


def test_the_report_holds_each_crop(trained):
    data = page_data(trained / "report.html")
    turns = [turn for group in data["groups"] for shown in group["completions"] for turn in shown["turns"]]
    crops = [name for turn in turns for reply in turn["replies"] for name in reply["images"]]
    assert crops
    assert set(crops) <= set(data["images"])


def test_a_resumed_run_repeats_its_episodes(config, trained, tmp_path):
    resumed = vlrl.train(config, [f"output_dir={tmp_path}", f"checkpoint.resume={trained}/checkpoints/step-000001"])
    assert read_lines(resumed / "rollouts/step-000002.jsonl") == read_lines(trained / "rollouts/step-000002.jsonl")
    expected = read_weights(trained / "model")
    assert all(weight.equal(expected[name]) for name, weight in read_weights(resumed / "model").items())


def test_turns_tokens_and_images_are_bounded(config, tmp_path):
    one_turn = evaluated(config, tmp_path / "turns", "domains.look.max_turns=1")
    assert tools.ZOOM in {line["response"] for line in one_turn}
    assert all(line["turns"] == [{"text": line["response"], "calls": []}] for line in one_turn)

    short = evaluated(config, tmp_path / "tokens", "rollout.max_completion_tokens=60")
    for line in short:
        assert len(line["turns"]) == 1
        assert (line["finish_reason"] == "length") == ("tool_call" in line["response"])
    assert any("does not fit" in call["error"] for line in short for call in line["turns"][0]["calls"])

    few = evaluated(config, tmp_path / "images", "domains.look.max_tool_images=1", "domains.look.max_turns=5")
    calls = [[call for turn in line["turns"] for call in turn["calls"] if call["name"]] for line in few]
    assert max(map(len, calls)) > 1
    assert all(sum(call["image_count"] for call in some) <= 1 for some in calls)


def test_a_tool_that_keeps_failing_stops_the_run(config, tmp_path):
    (tmp_path / "mine.py").write_text("def zoom(bbox_2d: list[int]):\n    'Fails.'\n    raise OSError('no lens')\n")
    overrides = [f"domains.look.tools=[{tmp_path}/mine.py:zoom]", "guards.patience=1", "eval.every_steps=0"]
    with pytest.raises(vlrl.RunError, match=r"(?s)tools of domain look failed on.*no lens"):
        vlrl.train(config, [f"output_dir={tmp_path}/run", "domains.look.workers=0", *overrides])
    assert read_metrics(tmp_path / "run")[0]["tools/failures"] > 0
