"""Whole runs on one process, through the Python API and the command line."""

import json
import sys
from statistics import fmean

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers

import vlrl
from tests.support.commands import BRIEF, read_lines, read_metrics, read_summary, read_weights, run_cli
from tests.support.layouts import LAYOUTS
from tests.support.tiny import Plain, noise_image
from vlrl.cli import main
from vlrl.config import load_config
from vlrl.training.torch_backend import TorchBackend

REWARDS = """
import math, random
def letters(sample): return sum(map(ord, sample.response)) % 5
def broken(sample): return 1 / 0
def not_a_number(sample): return math.nan
def enormous(sample): return 1e29 * letters(sample)
def odd_rows_only(sample): return letters(sample) * (sample.row["n"] % 2)
def constant(sample): return 1.0
"""


@pytest.fixture
def train(tmp_path, demo_config):
    """The quick start, briefly."""
    return lambda *overrides, name="run": vlrl.train(demo_config, [*BRIEF, f"output_dir={tmp_path / name}", *overrides])


@pytest.fixture
def toy(tmp_path, tiny_text):
    """A config of 24 text rows and one of the rewards above."""
    (tmp_path / "rewards.py").write_text(REWARDS)
    (tmp_path / "rows.jsonl").write_text(
        "".join(json.dumps({"prompt": f"Q{n}", "answer": "1", "n": n}) + "\n" for n in range(24))
    )
    return lambda reward: {
        "output_dir": str(tmp_path / "run"),
        "model": {"path": str(tiny_text)},
        "data": {"train": str(tmp_path / "rows.jsonl"), "workers": 1},
        "domains": {"toy": {"rewards": [f"{tmp_path}/rewards.py:{reward}"], "workers": 1}},
        "rollout": {"prompts_per_step": 4, "completions_per_prompt": 4, "max_completion_tokens": 6},
        "tracking": {"tensorboard": False},
    }


def test_the_quick_start_learns_and_leaves_a_whole_run_folder(tmp_path, demo_config):
    run = tmp_path / "run"
    result = run_cli("train", demo_config, f"output_dir={run}", "train.steps=40", "train.schedule=constant")
    assert result.returncode == 0, result.stderr
    before = read_summary(run)["domains"]
    after = read_summary(run, 40)["domains"]
    assert after["counting"]["reward"] > before["counting"]["reward"] + 0.2
    assert f"{after['counting']['reward']:.3f}" in result.stdout
    assert result.stdout.endswith(f"{run}/report.html\n")
    assert "step 40 of 40: counting " in result.stderr
    metrics = read_metrics(run)
    assert [line["step"] for line in metrics] == list(range(1, 41))
    assert max(line["logprob_gap"] for line in metrics) < 1e-4
    assert metrics[0]["kl"] == 0 < metrics[-1]["kl"]
    assert {"reward/mean", "reward/math", "reward/counting/format", "reward/errors", "loss", "grad_norm"} <= set(
        metrics[0]
    )
    assert all(
        metrics[0][key] > 0
        for key in ("time/update", "tokens_per_second/step", "tokens/saved_share", "memory/peak_gib")
    )
    rollouts = read_lines(run / "rollouts" / "step-000001.jsonl")
    assert {line["tag"] for line in rollouts} == {"counting", "detection", "math"}
    assert {"file", "row", "response", "parts", "advantage"} <= set(rollouts[0])
    assert load_config(run / "config.yaml").train.steps == 40
    assert (run / "report.html").stat().st_size

    _, loading = transformers.AutoModelForImageTextToText.from_pretrained(run / "model", output_loading_info=True)
    assert not loading["missing_keys"]
    assert not loading["unexpected_keys"]
    assert_plain_transformers_gives_the_same_answers(run, 40)


def assert_plain_transformers_gives_the_same_answers(run, step):
    import io

    from PIL import Image

    plain = Plain(run / "model")
    for sample in read_lines(run / "eval" / f"step-{step:06d}" / "samples.jsonl")[195:205]:
        row = pq.read_table(sample["file"]).to_pylist()[sample["row"]]
        image = Image.open(io.BytesIO(row["images"][0]["bytes"]))
        content = [{"type": "image", "image": image}, {"type": "text", "text": row["prompt"][0]["content"][7:]}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = plain.processor.apply_chat_template([{"role": "user", "content": content}], **options)
        ids = plain.model.generate(**inputs, max_new_tokens=24, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert plain.processor.decode(ids, skip_special_tokens=True) == sample["response"]


def test_the_runs_own_config_repeats_it_and_the_seed_matters(train, tmp_path):
    first = train()
    again = vlrl.train(first / "config.yaml", [f"output_dir={tmp_path / 'again'}"])
    torch.testing.assert_close(read_weights(again / "model"), read_weights(first / "model"), atol=0, rtol=0)
    assert read_metrics(train("seed=1", name="other"))[0]["grad_norm"] != read_metrics(first)[0]["grad_norm"]


def test_one_sequence_per_pack_gives_the_same_run(train):
    whole = read_metrics(train())
    split = read_metrics(train("train.max_tokens_per_pack=1", name="split"))
    for key in ("grad_norm", "kl", "loss"):
        assert [line[key] for line in split] == pytest.approx([line[key] for line in whole], rel=1e-3, abs=1e-6)
    assert 0 < split[0]["tokens/saved_share"] == whole[0]["tokens/saved_share"]


def test_a_frozen_tower_stays_as_it_was_and_runs_once_per_step(train, demo_config, monkeypatch):
    from vlrl.models.families.qwen2_5_vl import Qwen25VL

    plain = Qwen25VL.image_features
    counts = []
    monkeypatch.setattr(Qwen25VL, "image_features", lambda *given: counts.append(len(given[2])) or plain(*given))
    run = train("model.freeze_vision=true", "train.steps=2", "tracking.rollout_groups_per_step=all")
    before = read_weights(demo_config.parent / "tiny-model")
    after = read_weights(run / "model")
    assert all(torch.equal(before[name], after[name]) == ("visual" in name) for name in before)
    shown = {
        (line["file"], line["row"])
        for path in (run / "rollouts").iterdir()
        for line in read_lines(path)
        if line["images"]
    }
    assert sum(counts) == len(shown)


def test_no_reference_is_loaded_without_kl(toy, monkeypatch):
    plain = TorchBackend.__init__
    built = []
    monkeypatch.setattr(
        TorchBackend, "__init__", lambda self, spec, *rest: built.append(spec.trains) or plain(self, spec, *rest)
    )
    metrics = read_metrics(vlrl.train(toy("letters"), ["train.epochs=1.5"]))
    assert built == [True]
    assert len(metrics) == 9, "floor(1.5 epochs x 24 rows / 4 prompts)"


def test_a_reference_of_another_model_and_offloading(toy, tiny_model):
    options = [
        "grpo.kl_coef=0.1",
        f"reference.path={tiny_model('qwen3', seed=1)}",
        "reference.offload=all",
        "train.offload=all",
    ]
    metrics = read_metrics(vlrl.train(toy("letters"), [*options, "train.steps=2", "rollout.weight_transfer=files"]))
    assert metrics[0]["kl"] > 0.1
    assert metrics[1]["logprob_gap"] < 1e-4


def test_dynamic_sampling_trains_only_on_groups_whose_rewards_differ(toy):
    run = vlrl.train(toy("odd_rows_only"), ["grpo.dynamic_sampling_attempts=8", "train.steps=3"])
    for path in (run / "rollouts").iterdir():
        assert [line["row"] % 2 for line in read_lines(path)] == [1] * 16
    assert 4 < max(line["groups/drawn"] for line in read_metrics(run)) < 32


def test_dynamic_sampling_falls_back_on_the_first_draw(toy, tmp_path):
    run = vlrl.train(toy("constant"), ["grpo.dynamic_sampling_attempts=3", "train.steps=1"])
    once = vlrl.train(toy("constant"), ["train.steps=1", f"output_dir={tmp_path / 'once'}"])
    assert read_metrics(run)[0]["groups/drawn"] == 12
    assert read_lines(run / "rollouts" / "step-000001.jsonl") == read_lines(once / "rollouts" / "step-000001.jsonl")


def test_the_overlong_buffer_lowers_the_reward(toy):
    run = vlrl.train(toy("constant"), ["grpo.overlong_buffer={tokens: 4, factor: 0.5}", "train.steps=1"])
    for line in read_lines(run / "rollouts" / "step-000001.jsonl"):
        assert line["reward"] == 1 - 0.5 * max(0, line["token_count"] - 2) / 4


@pytest.mark.parametrize(
    ("reward", "overrides", "reason"),
    [
        ("broken", [], r"(?s)rewards of domain toy failed on 100%.*ZeroDivisionError"),
        ("not_a_number", ["domains.toy.on_error=mask"], r"(?s)rewards of domain toy failed.*nan"),
        ("enormous", ["grpo.advantage.scale=none"], "gradient was not finite"),
    ],
)
def test_a_lasting_fault_stops_the_run_with_its_reason_and_untouched_weights(
    toy, tiny_text, tmp_path, reward, overrides, reason
):
    with pytest.raises(vlrl.RunError, match=reason):
        vlrl.train(toy(reward), overrides)
    metrics = read_metrics(tmp_path / "run")
    assert [line["reward/errors"] + line["updates/non_finite"] for line in metrics] == [
        1 if reward == "enormous" else 16
    ] * 3
    saved = read_weights(tmp_path / "run" / "checkpoints" / "step-000003" / "model")
    torch.testing.assert_close(saved, read_weights(tiny_text), atol=0, rtol=0)


def test_stale_weights_in_the_engine_stop_the_run(toy, monkeypatch):
    from vlrl.engines.embedded.engine import EmbeddedEngine

    monkeypatch.setattr(EmbeddedEngine, "receive", lambda *_: None)
    options = ["rollout.weight_transfer=files", "train.learning_rate=1e-2", "checkpoint.every_steps=0"]
    with pytest.raises(vlrl.RunError, match="is not the trainer's"):
        vlrl.train(toy("letters"), options)
    monkeypatch.setattr(EmbeddedEngine, "finish_update", lambda *_: None)
    with pytest.raises(vlrl.RunError, match=r"stopped at step 4.*logprob_gap.*stale or wrong weights"):
        vlrl.train(toy("letters"), options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_published_layout_trains_a_step(tmp_path, tiny_vl, layout):
    source, domains = LAYOUTS[layout](tmp_path)
    config = {"model": {"path": str(tiny_vl)}, "data": {"train": [source], "workers": 1}, "domains": domains}
    options = [f"domains.{name}.workers=1" for name in domains]
    options += ["rollout={prompts_per_step: 4, max_completion_tokens: 4}", "grpo.entropy_coef=0.1", "train.steps=1"]
    (line,) = read_metrics(
        vlrl.train(json.loads(json.dumps(config, default=str)), [*options, f"output_dir={tmp_path / 'run'}"])
    )
    assert (line["updates/applied"], line["reward/errors"]) == (1, 0)
    assert line["grad_norm"] > 0
    assert line["logprob_gap"] < 1e-4
    assert all(f"reward/{name}" in line for name in domains)


def image_rows(path, images_per_row, size):
    import io

    def png(seed):
        noise_image(seed, size).save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()

    rows = [
        {"prompt": "<image>" * count + f"Q{n}", "images": [png([n, i]) for i in range(count)], "answer": "1"}
        for n, count in enumerate(images_per_row)
    ]
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "idefics3"])
def test_rows_of_no_one_and_several_images_mix_in_a_step(toy, tmp_path, tiny_model, family, monkeypatch):
    monkeypatch.setenv("MAX_PIXELS", "9000")
    rows = image_rows(tmp_path / "mixed.parquet", [1, 0, 3, 2], (150, 100))
    options = [f"model.path={tiny_model(family)}", f"data.train={rows}", "train.steps=3", "train.learning_rate=1e-2"]
    run = vlrl.train(toy("letters"), [*options, "grpo.kl_coef=0.01"])
    metrics = read_metrics(run)
    assert max(line["logprob_gap"] for line in metrics) < 1e-4
    assert metrics[-1]["kl"] > 0.01
    pixels = Plain(run / "model").processor.image_processor(images=[noise_image(0, (900, 600))])["pixel_values"]
    assert torch.as_tensor(pixels).numel() <= 9000 * 3 * 2, "the exported processor keeps the run's pixel limit"


def test_files_of_different_schemas_are_each_scored(tmp_path, tiny_vl):
    pictures = image_rows(tmp_path / "pictures.parquet", [1, 1], (56, 56))
    pq.write_table(
        pa.Table.from_pylist([{"prompt": "2+2?", "answer": 4, "extra_info": {"i": 1}}] * 2), tmp_path / "text.parquet"
    )
    files = [{"path": str(pictures), "tag": "seen"}, {"path": str(tmp_path / "text.parquet"), "tag": "read"}]
    config = {
        "model": {"path": str(tiny_vl)},
        "data": {"train": files, "eval": files},
        "domains": {"all": {"rewards": ["accuracy"]}},
    }
    run = vlrl.train(
        config, ["rollout={prompts_per_step: 4, max_completion_tokens: 4}", f"output_dir={tmp_path / 'run'}"]
    )
    assert {tag: (found["rows"], found["errors"]) for tag, found in read_summary(run, 1)["tags"].items()} == {
        "seen": (2, 0),
        "read": (2, 0),
    }


def test_a_pretrained_model_takes_steps_on_gsm8k_shaped_rows(tmp_path):
    instruction = "Copy this line exactly: #### {}"
    rows = [
        {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": instruction.format(n)}],
            "reward_model": {"style": "rule", "ground_truth": str(n)},
        }
        for n in (18, 7, 1200, 45)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "train.parquet")
    config = {
        "output_dir": str(tmp_path / "run"),
        "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "data": {"train": str(tmp_path / "train.parquet")},
        "domains": {"gsm8k": {"tags": ["openai/gsm8k"], "rewards": ["gsm8k"], "workers": 1}},
        "rollout": {"prompts_per_step": 2, "max_completion_tokens": 12},
        "grpo": {"kl_coef": 0.01},
        "checkpoint": {"every_steps": 0},
    }
    first, second = read_metrics(vlrl.train(config))
    assert 0 < first["reward/gsm8k"] < 1
    assert first["grad_norm"] > 0
    assert second["kl"] > 0
    assert max(first["logprob_gap"], second["logprob_gap"]) < 1e-4


@pytest.mark.slow
def test_memory_levels_off_and_pixels_do_not_grow_with_the_group(toy, tmp_path, tiny_vl):
    import subprocess
    import time

    from tests.support.commands import VLRL

    rows = image_rows(tmp_path / "images.parquet", [1] * 800, (336, 336))
    (tmp_path / "config.json").write_text(json.dumps(toy("letters")))
    levels = {}
    for size in (2, 16):
        run = tmp_path / f"run-{size}"
        samples = {}
        options = [
            f"model.path={tiny_vl}",
            f"data.train={rows}",
            f"output_dir={run}",
            "train.steps=200",
            "rollout.max_completion_tokens=2",
        ]
        with subprocess.Popen(
            [*VLRL, "train", tmp_path / "config.json", *options, f"rollout.completions_per_prompt={size}"]
        ) as process:
            while process.poll() is None:
                time.sleep(0.1)
                try:
                    driver = psutil.Process(process.pid)
                    step = (run / "metrics.jsonl").read_text().count("\n")
                    samples[step] = (
                        sum(each.memory_info().rss for each in [driver, *driver.children(recursive=True)]) / 2**20
                    )
                except (psutil.Error, FileNotFoundError):
                    continue
        assert process.returncode == 0
        early, late = (fmean(mib for step, mib in samples.items() if first <= step < first + 40) for first in (40, 155))
        # Keeping each step's four images would add 150 MiB between these windows.
        assert late - early < 50
        levels[size] = late
    # A copy of a step's patches and the tower's activations for each completion would add several hundred MiB.
    assert levels[16] - levels[2] < 100


def test_a_32_gpu_config_says_what_it_needs_and_what_was_found(demo_config, tmp_path, capsys):
    assert main(["train", str(demo_config), "train.ranks=32", f"output_dir={tmp_path / 'run'}"]) == 2
    message = capsys.readouterr().err
    assert f"needs 32 GPU(s) (32 for the policy), and this machine has {torch.cuda.device_count()}" in message
    assert "placement.device: cpu" in message
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("override", "module", "extra"),
    [
        ("rollout.engine=vllm", "vllm", "vllm"),
        ("train.backend=megatron", "megatron", "megatron"),
        ("train.ranks=2", "ray", "ray"),
        ("model.lora.rank=4", "peft", "lora"),
        ("tracking.wandb=true", "wandb", "wandb"),
    ],
)
def test_a_missing_extra_gives_the_install_command(demo_config, monkeypatch, override, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(vlrl.UserError, match=rf'pip install "\.\[{extra}\]"'):
        vlrl.train(demo_config, [override, "placement.device=cpu"])


@pytest.mark.parametrize(
    ("model", "overrides", "message"),
    [
        ("qwen2_5_vl", "train.ranks=4 train.parallel.tensor=4", "does not divide the model's 2 key-value heads: 2 / 4"),
        ("qwen2_5_vl", "train.ranks=3 train.parallel.pipeline=3", "does not divide the model's 2 layers"),
        ("qwen3_vl_moe", "", "megatron does not run qwen3_vl_moe"),
    ],
)
def test_a_layout_that_does_not_fit_the_model_is_refused(toy, tiny_model, model, overrides, message):
    with pytest.raises(vlrl.UserError, match=message):
        vlrl.train(toy("letters"), [f"model.path={tiny_model(model)}", "train.backend=megatron", *overrides.split()])
