"""Every shipped config runs, with only its model, data, sizes and rank counts overridden."""

import json
import subprocess
from fnmatch import fnmatchcase

import pytest
import torch

from tests.support import layouts
from tests.support.commands import OFFLINE, free_port, read_lines, read_metrics, read_summary, read_weights
from tests.support.recipes import ROOT, deepeyes_rows, environment, orsta_scenes, prepared_cells, video_r1_rows
from tests.support.tools import call
from vlrl.cli import main
from vlrl.config import load_config

MAY_OVERRIDE = """model.path model.dtype data.train data.eval output_dir placement.device rollout.server.url
    rollout.prompts_per_step rollout.completions_per_prompt rollout.max_completion_tokens train.steps train.epochs
    train.ranks train.parallel.tensor reference.ranks rollout.replicas rollout.parallel.tensor domains.*.workers"""
SMALL = {"rollout.prompts_per_step": 4, "rollout.completions_per_prompt": 4, "rollout.max_completion_tokens": 24}
TWO_STEPS = {**SMALL, "train.steps": 2, "train.epochs": None}
PEARS = tuple((f"#### {300 * (row + 4)}",) for row in range(layouts.ROWS))  # each is right for one row
ORSTA_TEST_TAGS = {"math": "megabench_math", "detection": "coco_val_multi_test"}


def shipped(name):
    """Marks a test as the case of yamls/NAME.yaml."""
    return pytest.mark.parametrize("name", [name])


def as_words(overrides, run_dir):
    overrides = {"output_dir": run_dir, "placement.device": "cpu", "model.dtype": "float32", **overrides}
    for key in overrides:
        assert any(fnmatchcase(key, pattern) for pattern in MAY_OVERRIDE.split()), key
    return [f"{key}={json.dumps(value, default=str)}" for key, value in overrides.items()]


@pytest.fixture(autouse=True)
def skip_official_vllm(request):
    if torch.cuda.is_available() and request.node.get_closest_marker("vllm"):
        pytest.skip("a rehearsal on CPU processes, on which official vLLM does not run")


@pytest.fixture
def run(name, tmp_path):
    """Runs the config as its header says, from the repository's root. Returns the run's folder."""

    def launch(overrides):
        arguments = [OFFLINE, "pipelines/local.sh", f"yamls/{name}.yaml", *as_words(overrides, tmp_path / "run")]
        result = subprocess.run(arguments, cwd=ROOT, env=environment(tmp_path), capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-8000:]
        return tmp_path / "run"

    return launch


@pytest.fixture
def run_here(name, tmp_path, monkeypatch, forked_vllm):
    """Like `run`, but in this process, which is quicker. It serves a config that needs neither Ray nor a server."""
    monkeypatch.chdir(ROOT)

    def launch(overrides, command="train"):
        assert main([command, f"yamls/{name}.yaml", *as_words(overrides, tmp_path / "run")]) == 0
        return tmp_path / "run"

    return launch


def check_training(folder, steps, updates, max_gap=1e-4):
    metrics = read_metrics(folder)
    assert [row["step"] for row in metrics] == list(range(1, steps + 1))
    for row in metrics:
        assert row["updates/applied"] + row["updates/empty"] == updates
        assert row["reward/errors"] == 0
    assert sum(row["updates/applied"] for row in metrics) > 0
    assert all(row["logprob_gap"] < max_gap for row in metrics)
    assert read_weights(folder / "model")
    return metrics


def moved(folder, start):
    """The names of the weights that training changed."""
    before = read_weights(start)
    after = read_weights(folder / "model")
    assert before.keys() == after.keys()
    return {name for name in before if not before[name].equal(after[name])}


def check_only_language_moved(folder, start):
    names = moved(folder, start)
    assert names
    assert not [name for name in names if "visual" in name]


def test_every_shipped_config_has_a_case():
    marks = (mark for test in globals().values() if callable(test) for mark in vars(test).get("pytestmark", []))
    cases = {mark.args[1][0] for mark in marks if mark.name == "parametrize"}
    assert cases == {path.stem for path in (ROOT / "yamls").iterdir()}


@shipped("clevr_3b_one_gpu")
def test_clevr_on_one_device(run, tmp_path, demo_config):
    model = demo_config.parent / "tiny-model"
    folder = run({**SMALL, "model.path": model, "data.train": layouts.clevr(tmp_path / "clevr")[0], "train.epochs": 2})
    metrics = check_training(folder, steps=2, updates=4)
    assert {"reward/counting/accuracy", "reward/counting/format"} <= metrics[0].keys()
    check_only_language_moved(folder, model)


@shipped("clevr_3b_lora_24gb")
def test_clevr_with_lora(run_here, tmp_path, demo_config):
    model = demo_config.parent / "tiny-model"
    folder = run_here({**TWO_STEPS, "model.path": model, "data.train": layouts.clevr(tmp_path / "clevr")[0]})
    check_training(folder, steps=2, updates=2)
    assert read_weights(folder / "adapter")
    assert not [name for name in moved(folder, model) if "visual" in name or "embed" in name]


@pytest.mark.vllm
@shipped("orsta_7b_8_gpus")
def test_orsta_on_one_machine(run, tmp_path, demo_config):
    model = demo_config.parent / "tiny-model"
    files = {
        "data.train": orsta_scenes(tmp_path / "train.parquet", {"math": "mm_math", "detection": "v3det_train"}, 8),
        "data.eval": orsta_scenes(tmp_path / "test.parquet", ORSTA_TEST_TAGS, 2),
    }
    devices = {"train.ranks": 2, "rollout.replicas": 1, "domains.math.workers": 1, "domains.detection.workers": 1}
    folder = run({**TWO_STEPS, **files, **devices, "model.path": model})
    check_training(folder, steps=2, updates=1)
    assert moved(folder, model) == read_weights(model).keys()


@pytest.mark.vllm
@shipped("orsta_all_tasks")
def test_all_of_orstas_tasks(run_here, name, tmp_path, demo_config):
    (source,) = load_config(ROOT / "yamls" / f"{name}.yaml").data.train
    tags = {"math": "some_puzzles", "detection": "some_boxes"}
    files = {
        f"data.{split}": [source.model_dump() | {"path": orsta_scenes(tmp_path / f"{split}.parquet", tags, rows)}]
        for split, rows in (("train", 8), ("eval", 2))
    }
    devices = {"train.ranks": 1, "rollout.replicas": 1, "domains.reasoning.workers": 1, "domains.boxes.workers": 1}
    folder = run_here({**TWO_STEPS, **files, **devices, "model.path": demo_config.parent / "tiny-model"})
    metrics = check_training(folder, steps=2, updates=1)
    assert {"reward/reasoning/orsta_math/format", "reward/boxes/detection/format"} <= metrics[0].keys()


@shipped("qwen3_5_4b")
def test_qwen3_5(run_here, tmp_path, tiny_model):
    data = layouts.geometry3k(tmp_path / "geometry")[0]
    folder = run_here({**TWO_STEPS, "model.path": tiny_model("qwen3_5"), "data.train": data, "data.eval": data})
    check_training(folder, steps=2, updates=1)


@shipped("internvl3_5_2b")
def test_internvl(run_here, tmp_path, tiny_model):
    data = layouts.geometry3k(tmp_path / "geometry")[0]
    folder = run_here({**TWO_STEPS, "model.path": tiny_model("internvl"), "data.train": data, "data.eval": data})
    check_training(folder, steps=2, updates=1)


@shipped("gemma3_4b_lora")
def test_gemma(run_here, tmp_path, tiny_model):
    data = layouts.geometry3k(tmp_path / "geometry")[0]
    folder = run_here({**TWO_STEPS, "model.path": tiny_model("gemma3"), "data.train": data, "data.eval": data})
    check_training(folder, steps=2, updates=1)
    assert (folder / "adapter" / "adapter_model.safetensors").exists()


@pytest.mark.vllm
@shipped("qwen3_5_35b_a3b_lora")
def test_qwen3_5_with_experts(run, tmp_path, tiny_model):
    data = layouts.geometry3k(tmp_path / "geometry")[0]
    devices = {"train.ranks": 2, "rollout.replicas": 1, "rollout.parallel.tensor": 1}
    tiny = tiny_model("qwen3_5_moe", linear_key_head_dim=128, linear_value_head_dim=128)  # as vLLM's kernels need
    model = {"model.path": tiny, "model.dtype": "bfloat16"}  # they take no float32
    folder = run({**TWO_STEPS, **devices, **model, "data.train": data, "data.eval": data})
    assert all(row["experts/max_load"] >= 1 for row in check_training(folder, steps=2, updates=1, max_gap=0.05))


@shipped("smolvlm")
def test_smolvlm(run_here, name, tiny_model, demo_config):
    data = load_config(ROOT / "yamls" / f"{name}.yaml").data
    train, held_out = (
        demo_config.parent / sources[0].path.removeprefix("output/demo/") for sources in (data.train, data.eval)
    )
    files = {"data.train": train, "data.eval": [{"path": held_out, "limit": 4}]}
    folder = run_here({**files, "model.path": tiny_model("idefics3"), "train.steps": 2})
    check_training(folder, steps=2, updates=1)
    assert [read_summary(folder, step)["domains"]["counting"]["rows"] for step in (0, 2)] == [4, 4]


@shipped("smolvlm_cells")
def test_smolvlm_on_cells(run_here, name, tiny_model, tmp_path):
    cells = prepared_cells(tmp_path)
    files = {"data.train": cells / "train.parquet", "data.eval": cells / "test.parquet"}
    model = tiny_model("idefics3", replies=(("A",), ("B",), ("C",)))
    folder = run_here({**files, "train.steps": 2, "model.path": model})
    check_training(folder, steps=2, updates=1)
    assert max(step["grad_norm"] for step in read_metrics(folder)) > 0
    assert [domain["rows"] for domain in read_summary(folder, 2)["domains"].values()] == [2, 2, 2]
    prompt = read_lines(folder / "eval/step-000002/samples.jsonl")[0]["prompt"]
    assert prompt.endswith("\nA. a pink cell\nB. a large purple cell\nC. a tiny purple dot\nAnswer with the letter.")


@pytest.mark.vllm
@shipped("clevr_3b_server")
def test_clevr_with_a_server(run, tmp_path, demo_config):
    url = f"http://127.0.0.1:{free_port()}"
    model = demo_config.parent / "tiny-model"
    data = layouts.clevr(tmp_path / "clevr")[0]
    devices = {"train.ranks": 1, "rollout.replicas": 1, "rollout.server.url": url}
    folder = run({**TWO_STEPS, **devices, "model.path": model, "data.train": data})
    check_training(folder, steps=2, updates=4)
    check_only_language_moved(folder, model)


@pytest.mark.vllm
@shipped("orsta_7b")
def test_orsta_in_miniature(run, tmp_path, demo_config):
    model = demo_config.parent / "tiny-model"
    train = orsta_scenes(tmp_path / "train.parquet", {"math": "mm_math", "detection": "v3det_train"}, 12)
    folder = run(
        {
            "model.path": model,
            "data.train": train,
            "data.eval": orsta_scenes(tmp_path / "test.parquet", ORSTA_TEST_TAGS, 2),
            "rollout.prompts_per_step": 8,
            "rollout.max_completion_tokens": 24,
            "train.steps": 3,
            "train.ranks": 4,
            "train.parallel.tensor": 2,
            "reference.ranks": 2,
            "rollout.replicas": 1,
            "domains.math.workers": 1,
            "domains.detection.workers": 1,
        }
    )
    config = load_config(folder / "config.yaml")
    assert config.train.parallel.model_dump() == {"tensor": 2, "pipeline": 1, "context": 2, "sequence": True}
    assert config.reference_role.parallel.model_dump() == {"tensor": 2, "pipeline": 1, "context": 1, "sequence": True}
    assert (config.train.backend, config.reference_role.backend, config.rollout.engine) == (
        "megatron",
        "megatron",
        "vllm",
    )

    metrics = check_training(folder, steps=3, updates=1)
    for row in metrics:
        assert row["logprob_gap"] < 1e-4
        assert row["grad_norm"] > 0
        assert row["groups/equal_share"] < 1
    for domain in ("math", "detection"):
        assert all(row[f"reward/{domain}"] > 0 for row in metrics)
        assert read_summary(folder, 3)["domains"][domain]["rows"] == 2
    assert moved(folder, model) == read_weights(model).keys()
    # At this learning rate, stale weights in vLLM could pass the bound above. They would give a gap near the drift
    # of the log-probs from the reference's, and KL is half its square.
    assert metrics[0]["kl"] < 1e-9
    for row in metrics[1:]:
        assert row["logprob_gap"] < (2 * row["kl"]) ** 0.5 / 20


@pytest.mark.vllm
@shipped("orsta_eval")
def test_evaluation_only(run_here, tmp_path, demo_config):
    files = {"data.eval": orsta_scenes(tmp_path / "test.parquet", ORSTA_TEST_TAGS, 4)}
    model = {"model.path": demo_config.parent / "tiny-model", "rollout.max_completion_tokens": 24}
    folder = run_here({**files, **model, "domains.math.workers": 1, "domains.detection.workers": 1}, command="eval")
    domains = read_summary(folder)["domains"]
    assert {name: (found["rows"], found["errors"]) for name, found in domains.items()} == {
        "math": (4, 0),
        "detection": (4, 0),
    }
    assert domains["detection"]["reward"] > 0
    assert "coco_ap" in domains["detection"]
    assert len(read_lines(folder / "eval" / "step-000000" / "samples.jsonl")) == 8
    assert not (folder / "metrics.jsonl").exists()


def run_text(run, model, data, domain):
    devices = {"train.ranks": 2, "rollout.replicas": 1, f"domains.{domain}.workers": 1}
    folder = run({**TWO_STEPS, **devices, "model.path": model, "data.train": data, "data.eval": data})
    assert read_summary(folder, 0)["domains"][domain]["rows"] == layouts.ROWS
    assert all(0 < row["reward/mean"] < 1 and row["grad_norm"] > 0 for row in read_metrics(folder))
    return folder


@pytest.mark.vllm
@shipped("math_8b")
def test_math(run, tmp_path, tiny_model):
    model = tiny_model("qwen3", replies=tuple((rf"\boxed{{1/{row + 4}}}",) for row in range(layouts.ROWS)))
    folder = run_text(run, model, layouts.math_lighteval(tmp_path / "math")[0], "math")
    check_training(folder, steps=2, updates=1)
    assert read_summary(folder, 1)["domains"]["math"]["errors"] == 0


@pytest.mark.vllm
@shipped("gsm8k_fsdp")
def test_gsm8k_with_fsdp(run, tmp_path, tiny_model):
    folder = run_text(run, model := tiny_model("qwen2", replies=PEARS), layouts.gsm8k(tmp_path / "gsm8k")[0], "gsm8k")
    check_training(folder, steps=2, updates=4)
    assert "model.norm.weight" in moved(folder, model)


@pytest.mark.vllm
@shipped("gsm8k_megatron")
def test_gsm8k_with_megatron(run, tmp_path, tiny_model):
    folder = run_text(run, model := tiny_model("qwen2", replies=PEARS), layouts.gsm8k(tmp_path / "gsm8k")[0], "gsm8k")
    check_training(folder, steps=2, updates=4)
    assert {f"model.layers.{stage}.mlp.up_proj.weight" for stage in (0, 1)} <= moved(folder, model)


@pytest.mark.vllm
@shipped("deepeyes_7b")
def test_deepeyes_in_miniature(run_here, tmp_path, tiny_model):
    zoom = call("image_zoom_in_tool", bbox_2d=[0, 0, 60, 50], label="it")
    model = tiny_model("qwen2_5_vl", replies=((zoom,), ("<answer>red</answer>",), ("<answer>blue</answer>",)))
    sizes = {**TWO_STEPS, "rollout.max_completion_tokens": 400, "train.ranks": 1, "domains.all.workers": 1}
    sizes["rollout.prompts_per_step"] = 8  # all rows, so that each step has those with the tool
    folder = run_here({**sizes, "model.path": model, "data.train": deepeyes_rows(tmp_path)})
    metrics = check_training(folder, steps=2, updates=1)
    assert all(row["tools/calls"] > row["tools/errors"] == 0 for row in metrics)
    lines = [line for path in (folder / "rollouts").iterdir() for line in read_lines(path)]
    assert {len(line["turns"]) for line in lines if line["tag"] == "thinklite_eureka"} == {1}
    assert {line["reward"] for line in lines if line["tag"] == "vstar"} == {0, 0.8, 2.0}


@pytest.mark.vllm
@shipped("video_r1_7b")
def test_video_r1_in_miniature(run_here, tmp_path, tiny_model):
    model = tiny_model("qwen2_5_vl", replies=tuple((f"<answer>{text}</answer>",) for text in ("B", "8", "a red kite")))
    sizes = {**TWO_STEPS, "train.ranks": 1, "rollout.prompts_per_step": 5, "rollout.completions_per_prompt": 12}
    sizes |= {f"domains.{name}.workers": 0 for name in ("choice", "numerical", "ocr", "free_form", "regression")}
    source = {"path": video_r1_rows(tmp_path), "columns": {"tag": "problem_type"}}
    folder = run_here({**sizes, "model.path": model, "data.train": [source]})
    check_training(folder, steps=2, updates=1)
    lines = [line for path in (folder / "rollouts").iterdir() for line in read_lines(path)]
    best = {line["tag"]: line["reward"] for line in sorted(lines, key=lambda line: line["reward"])}
    rouge = (6 / 7 + 4 / 5 + 6 / 7) / 3
    expected = {"multiple choice": 1, "numerical": 1, "OCR": 0.75, "free-form": rouge, "regression": 0.8}
    assert best == pytest.approx(expected)
