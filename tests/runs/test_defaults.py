"""A config that asks for nothing special gives no wrong result, loses no work and leaks no secret."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file, save_file

import vlrl
from tests.support.commands import read_lines, read_metrics, read_summary, read_weights
from vlrl.cli import main
from vlrl.config import load_config
from vlrl.engines.embedded import engine as embedded
from vlrl.runs.checkpoint import Saver

SECRET = "sk-test-5f1c9a77"
REWARDS = """
import os, shutil, zlib
from vlrl import RunError

def varied(sample):
    return zlib.crc32(sample.response.encode()) / 2**32

def cost(sample):
    if zlib.crc32(sample.response.encode()) % 4 == 0:
        raise ConnectionError("the judge is away")
    return -1 - varied(sample)

def removes_source(sample):
    shutil.rmtree("source", ignore_errors=True)
    return varied(sample)

def fails_late(sample):
    return float("nan") if os.path.exists("fail") else varied(sample)

def leaky(sample):
    raise RuntimeError("429 for /grade?key=" + os.environ["JUDGE_KEY"])

def loss(tokens, key=""):
    return -tokens.advantages * tokens.logprobs
"""
STOPS_AT_ONCE = ["guards.patience=1"]


@pytest.fixture
def project(tiny_vl, tmp_path, monkeypatch):
    """The working directory holds a model, four rows with images, and a config that trains for one step."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_vl, "source")
    Path("mine.py").write_text(REWARDS)
    Image.new("RGB", (112, 112), "teal").save("a.png")
    rows = [{"question": f"{number} plus two?", "answer": str(number + 2), "image": "a.png"} for number in range(4)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {
        "output_dir": "run",
        "model": {"path": "source"},
        "data": {"train": "rows.jsonl", "workers": 1},
        "domains": {"all": {"rewards": ["mine.py:varied"], "workers": 0}},
        "rollout": {"prompts_per_step": 2, "completions_per_prompt": 8, "max_completion_tokens": 4},
        "train": {"steps": 1},
        "placement": {"device": "cpu"},
        "tracking": {"tensorboard": False},
    }
    Path("config.yaml").write_text(yaml.safe_dump(config))


pytestmark = pytest.mark.usefixtures("project")


def train(*overrides):
    return vlrl.train("config.yaml", overrides)


def rewarded_by(name):
    return f"domains.all.rewards=[mine.py:{name}]"


def files_with(text):
    return [path for path in Path("run").rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_merging_in_bfloat16_keeps_what_the_adapter_learned():
    run = train("model.dtype=bfloat16", "model.lora={}", "train.steps=5")
    base = read_weights("source")
    merged = read_weights(run / "model")
    adapter = load_file(run / "adapter/adapter_model.safetensors")
    kept = whole = 0.0
    for key in (key for key in adapter if "lora_A" in key):
        name = key.removeprefix("base_model.model.").replace(".lora_A", "")
        learned = 2 * adapter[key.replace("lora_A", "lora_B")].double() @ adapter[key].double()
        start = base[name].bfloat16().double()
        assert merged[name].dtype == torch.bfloat16
        torch.testing.assert_close(merged[name].double(), start + learned, rtol=2**-7, atol=1e-9)
        kept += ((merged[name].double() - start) * learned).sum()
        whole += learned.square().sum()
    assert kept / whole == pytest.approx(1, abs=0.1)


def test_an_adapter_names_a_base_that_loads():
    first = train()
    second = train(f"model.path={first}", "model.lora={}", "output_dir=second")
    settings = json.loads((second / "adapter/adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(first / "model")


def test_a_failed_reward_gives_no_gradient():
    samples = read_lines(train(rewarded_by("cost")) / "rollouts/step-000001.jsonl")
    assert {sample["advantage"] for sample in samples if sample["error"]} == {None}
    assert any(sample["advantage"] for sample in samples)


def test_the_engine_and_the_trainer_agree_on_the_distribution_that_was_sampled():
    sampling = ["rollout.temperature=2.5", "rollout.top_k=20", "rollout.top_p=0.9"]
    (plain,) = read_metrics(train(*sampling))
    (weighted,) = read_metrics(train(*sampling, "grpo.importance_cap=2", "output_dir=weighted"))
    assert plain["logprob_gap"] < 1e-4
    assert weighted["grad_norm"] == pytest.approx(plain["grad_norm"], rel=1e-4)


def test_an_engine_with_its_own_weights_gets_the_vision_cache(monkeypatch):
    sizes = []
    cache_class = embedded.FeatureCache
    monkeypatch.setattr(embedded, "FeatureCache", lambda size: sizes.append(size) or cache_class(size))
    vlrl.evaluate("config.yaml", ["data.eval=rows.jsonl", "model.vision_cache_gib=0.5"])
    assert sizes == [2**29]


def test_several_samples_of_a_held_out_row_differ():
    vlrl.evaluate("config.yaml", ["data.eval=rows.jsonl", "eval.completions_per_prompt=4"])
    first_row = read_lines("run/eval/step-000000/samples.jsonl")[:4]
    assert len({sample["response"] for sample in first_row}) > 1


def test_scoring_counts_rows_with_no_response_and_keeps_tags_apart():
    responses = [{"file": "rows.jsonl", "row": 0, "tag": "b", "response": "<answer>2</answer>"}]
    Path("responses.jsonl").write_text("".join(json.dumps(line) + "\n" for line in responses))
    listed_twice = "data.eval=[{path: rows.jsonl, tag: a}, {path: rows.jsonl, tag: b}]"
    assert (
        main(["score", "config.yaml", "--responses", "responses.jsonl", listed_twice, "domains.all.rewards=[text]"])
        == 0
    )
    tags = read_summary("run")["tags"]
    assert {name: (entry["reward"], entry["unanswered"]) for name, entry in tags.items()} == {
        "a": (0, 4),
        "b": (0.25, 3),
    }


def test_the_export_has_the_pixel_limit_that_its_domains_trained_at():
    settings = json.loads((train("domains.all.max_pixels=6272") / "model/preprocessor_config.json").read_text())
    assert settings["max_pixels"] == 6272


def test_starting_over_keeps_the_earlier_records():
    options = ["checkpoint.dir=scratch", "train.steps=2", "data.eval=rows.jsonl"]
    run = train(*options)
    records = [path for name in ("rollouts", "eval", "images") for path in (run / name).rglob("*.*")]
    before = {path.relative_to(run): path.read_bytes() for path in [run / "metrics.jsonl", *records]}
    shutil.rmtree("scratch")  # as on a machine where that disk is not mounted
    shutil.rmtree(run / "model")  # as after a kill
    train(*options)
    assert {name: (run / "earlier/1" / name).read_bytes() for name in before} == before
    assert main(["report", "run/earlier/1"]) == 0


def test_steps_that_are_taken_again_keep_their_earlier_records():
    run = train("train.steps=2", "checkpoint.every_steps=1")
    _, second = read_metrics(run)
    shutil.rmtree(run / "checkpoints/step-000002")
    train("train.steps=2", "checkpoint.every_steps=1")
    assert read_metrics(run / "earlier/1") == [second]
    assert (run / "earlier/1/rollouts/step-000002.jsonl").exists()
    assert [line["step"] for line in read_metrics(run)] == [1, 2]


def test_the_work_is_saved_though_the_starting_model_goes_away():
    tensors = load_file("source/model.safetensors") | {"mtp.fc.weight": torch.arange(4.0)}
    save_file(tensors, "source/model.safetensors", {"format": "pt"})
    run = train(rewarded_by("removes_source"))
    assert not Path("source").exists()
    for folder in (run / "model", run / "checkpoints/step-000001/model"):
        assert load_file(folder / "model.safetensors").keys() == tensors.keys()
        assert (folder / "tokenizer.json").exists()


def test_a_rescue_that_fails_says_so(monkeypatch):
    def refuse(*_):
        raise OSError("the disk is read-only")

    monkeypatch.setattr(Saver, "model", refuse)
    Path("fail").touch()
    with pytest.raises(vlrl.RunError, match=r"Step 1 could not be saved.*read-only"):
        train(rewarded_by("fails_late"), *STOPS_AT_ONCE)


def test_the_old_model_of_a_run_that_was_made_longer_is_refused(capsys):
    train(rewarded_by("fails_late"))
    Path("fail").touch()
    with pytest.raises(vlrl.RunError):
        train(rewarded_by("fails_late"), "train.steps=3", *STOPS_AT_ONCE)
    assert main(["export", "run", "exported"]) == 2
    assert "checkpoints/step-000002" in capsys.readouterr().err
    for path in ("run", "run/model"):
        with pytest.raises(vlrl.UserError, match="still that of step 1"):
            vlrl.evaluate("config.yaml", [f"model.path={path}", "data.eval=rows.jsonl", "output_dir=scores"])
    assert main(["export", "run/checkpoints/step-000002", "exported"]) == 0


def test_export_fills_an_empty_folder_in_place():
    run = train()
    Path("volume").mkdir()
    inode = Path("volume").stat().st_ino
    assert main(["export", "run", "volume"]) == 0
    assert Path("volume").stat().st_ino == inode
    assert {path.name for path in Path("volume").iterdir()} == {path.name for path in (run / "model").iterdir()}


def test_a_users_hidden_files_outlast_a_run():
    Path("run").mkdir()
    Path("run/.thesis.partial").write_text("mine")
    assert (train() / ".thesis.partial").exists()


def test_a_resume_with_another_chat_template_is_refused():
    train()
    template = Path("source/chat_template.jinja")
    template.write_text("Be brief. " + template.read_text())
    with pytest.raises(vlrl.UserError, match="chat template: was"):
        train("train.steps=2")


def test_a_resume_from_a_checkpoint_with_code_is_refused():
    index = train() / "checkpoints/step-000001/optimizer/.metadata"
    index.write_bytes(b"cbuiltins\nopen\n(Vmarker\nVw\ntR.")
    with pytest.raises(vlrl.UserError, match=r"builtins\.open"):
        train("train.steps=2")
    assert not Path("marker").exists()


def test_a_key_from_the_environment_is_in_no_file_of_the_run(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", SECRET)
    loss = "grpo.loss={type: 'mine.py:loss', key: '${oc.env:JUDGE_KEY}'}"
    assert load_config("config.yaml", [loss]).grpo.loss.options == {"key": SECRET}
    with pytest.raises(vlrl.RunError, match=r"429 for /grade\?key=\$\{JUDGE_KEY\}"):
        train(rewarded_by("leaky"), loss, "data.eval=rows.jsonl", *STOPS_AT_ONCE)
    assert Path("run/report.html") in files_with("429 for")
    assert files_with(SECRET) == []
