"""`eval`, `check`, `score`, `export` and `demo`, and LoRA through them."""

import json
import shutil
import time
import tomllib
from pathlib import Path

import peft
import pyarrow.parquet as pq
import pytest
import torch

import vlrl
from tests.support.commands import (
    BRIEF,
    THREE_STEPS,
    read_lines,
    read_metrics,
    read_summary,
    read_weights,
    run_cli,
)
from tests.support.forks import forked_cli
from tests.support.tiny import Plain
from vlrl.cli import main


@pytest.fixture
def thirteen_rows(demo_config):
    files = [
        {"path": f"{demo_config.parent}/scenes/{tag}-test.parquet", "limit": n}
        for tag, n in (("counting", 6), ("detection", 7))
    ]
    return f"data.eval={json.dumps(files)}"


@pytest.mark.parametrize("sampling", [[], ["eval.temperature=1", "eval.completions_per_prompt=4"]])
def test_eval_of_a_checkpoint_repeats_the_runs_own_numbers(demo_config, tmp_path, thirteen_rows, sampling):
    options = [thirteen_rows, *sampling, "domains.detection.rewards.0.iou_threshold=dynamic"]
    run = vlrl.train(
        demo_config,
        [*THREE_STEPS, *options, "eval.every_steps=2", "checkpoint.every_steps=2", f"output_dir={tmp_path}/run"],
    )
    assert sorted(path.name for path in (run / "eval").iterdir()) == ["step-000000", "step-000002", "step-000003"]
    checkpoint = run / "checkpoints" / "step-000002"
    alone = vlrl.evaluate(
        demo_config, [*options, "data.train=[]", f"model.path={checkpoint}", f"output_dir={tmp_path}/eval"]
    )
    assert alone == read_summary(tmp_path / "eval")
    assert alone["domains"] == read_summary(run, 2)["domains"]
    samples = read_lines(tmp_path / "eval" / "eval" / "step-000000" / "samples.jsonl")
    assert samples == read_lines(run / "eval" / "step-000002" / "samples.jsonl")
    assert len({(line["file"], line["row"]) for line in samples}) == 13 == len(samples) / (4 if sampling else 1)
    assert (
        alone["settings"] | {"temperature": float(bool(sampling)), "model": str(checkpoint), "max_pixels": 3584**2}
        == alone["settings"]
    )
    assert (tmp_path / "eval" / "report.html").exists()
    with pytest.raises(vlrl.UserError, match="holds a training run"):
        vlrl.evaluate(demo_config, [thirteen_rows, f"output_dir={run}"])


def test_a_second_evaluation_keeps_the_first(demo_config, tmp_path, thirteen_rows, capsys):
    for tokens in (24, 2):
        assert (
            main(
                [
                    "eval",
                    str(demo_config),
                    thirteen_rows,
                    f"output_dir={tmp_path}",
                    f"eval.max_completion_tokens={tokens}",
                ]
            )
            == 0
        )
    assert "counting" in capsys.readouterr().out
    assert read_summary(tmp_path)["domains"]["counting"]["truncation_rate"] == 1
    assert read_summary(tmp_path / "earlier" / "1")["domains"]["counting"]["truncation_rate"] == 0


def test_check_shows_rows_roles_and_problems(demo_config, capsys):
    layout = (
        "placement.device=cpu train.backend=megatron train.ranks=4 train.parallel.tensor=2 reference.parallel.tensor=1"
    )
    assert main(["check", str(demo_config), *layout.split(), "rollout.colocate=false"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert all(
        part in shown for part in ("counting-train.parquet", "policy cpu 0-3", "reference cpu 0-3", "engine cpu 4")
    )
    assert main(["check", str(demo_config), "--json", "domains.math.tags=[sums]"]) == 2
    found = json.loads(capsys.readouterr().out)
    assert [file["usable"] for file in found["files"]] == [2000, 2000, 0, 200, 200, 0]
    assert any(problem["row"] == 0 and problem["file"].endswith("math-train.parquet") for problem in found["problems"])


def test_score_needs_no_weights_and_names_a_bad_line(demo_config, tmp_path, capsys):
    model = shutil.copytree(
        demo_config.parent / "tiny-model", tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors")
    )
    file = str(demo_config.parent / "scenes" / "counting-test.parquet")
    truth = pq.read_table(file)["reward_model"][3]["ground_truth"].as_py()
    right = f"<think>a\nb</think>\n<answer>{truth}</answer>"
    lines = [
        json.dumps({"file": file, "row": 3, "response": text}) for text in (right, right + "<|im_end|>", "<answer>9")
    ]
    (tmp_path / "responses.jsonl").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    command = [
        "score",
        str(demo_config),
        f"model.path={model}",
        "--responses",
        f"{tmp_path}/responses.jsonl",
        f"output_dir={tmp_path}/out",
    ]
    assert main(command) == 0
    assert [line["reward"] for line in read_lines(tmp_path / "out/eval/step-000000/samples.jsonl")] == [1.1, 1.1, 0]
    for bad in ('{"file": 1}', json.dumps({"file": file, "row": 9999, "response": ""})):
        (tmp_path / "responses.jsonl").write_text(f"{lines[0]}\n{bad}\n")
        assert main(command) == 2
        assert "responses.jsonl line 2" in capsys.readouterr().err


@pytest.mark.parametrize(("content", "message"), [(None, "has no tokenizer.json"), ("version 1", "cannot be read")])
def test_a_model_without_a_whole_tokenizer_is_refused(demo_config, tmp_path, capsys, content, message):
    tokenizer = shutil.copytree(demo_config.parent / "tiny-model", tmp_path / "base") / "tokenizer.json"
    tokenizer.write_text(content) if content else tokenizer.unlink()
    assert main(["check", str(demo_config), f"model.path={tokenizer.parent}"]) == 2
    assert message in capsys.readouterr().err


def test_a_terminated_evaluation_leaves_a_report_and_no_partial_results(demo_config, tmp_path, tmp_path_factory):
    options = [f"output_dir={tmp_path}", "eval.temperature=1", "eval.completions_per_prompt=512"]
    with forked_cli(["eval", demo_config, *options], tmp_path_factory.mktemp("logs") / "stderr") as process:
        while not any(tmp_path.glob("eval/.*.unfinished/rows.jsonl")):
            assert process.is_alive()
            time.sleep(0.05)
        process.terminate()
    assert process.exitcode == 1
    assert (tmp_path / "report.html").exists()
    assert not any(tmp_path.glob("eval/step-*"))


def test_the_demo_runs_twice_and_leaves_other_files_alone(tmp_path, demo_config, capsys):
    options = ["train.steps=2", f"output_dir={tmp_path}/run"]
    tables = [(main(["demo", str(demo_config.parent), *options]), capsys.readouterr().out) for _ in range(2)]
    assert tables[0] == tables[1]
    assert tables[0][0] == 0
    assert tables[0][1].split()[:6] == ["held-out", "reward", "before", "after", "step", "2"]
    (tmp_path / "config.yaml").write_text("mine: 1")
    assert main(["demo", str(tmp_path)]) == 2
    assert (tmp_path / "config.yaml").read_text() == "mine: 1"


def test_lora_trains_resumes_and_exports_an_adapter_or_a_merged_model(demo_config, tmp_path):
    lora = [
        *BRIEF,
        "model.lora={rank: 4, alpha: 8}",
        "train.learning_rate=3e-3",
        "train.schedule=constant",
        "train.warmup_steps=0",
    ]
    run = vlrl.train(demo_config, [*lora, f"output_dir={tmp_path}/run"])
    metrics = read_metrics(run)
    assert metrics[0]["kl"] == 0 < metrics[1]["kl"], "the reference is the base model, not the policy"
    # Here the engine has a copy, so it must be sent merged weights.
    copied = [*lora, "rollout.weight_transfer=files", f"output_dir={tmp_path}/resumed"]
    vlrl.train(demo_config, [*copied, "train.steps=2"])
    resumed = vlrl.train(demo_config, copied)
    assert max(line["logprob_gap"] for line in read_metrics(resumed)) < 1e-4
    torch.testing.assert_close(read_weights(resumed / "adapter"), read_weights(run / "adapter"), atol=0, rtol=0)

    checkpoint = str(run / "checkpoints" / "step-000003")
    assert (
        main(["export", checkpoint, f"{tmp_path}/merged"])
        == main(["export", checkpoint, f"{tmp_path}/adapter", "--adapter"])
        == 0
    )
    assert main(["export", checkpoint, f"{tmp_path}/merged"]) == 2
    assert main(["export", str(run), f"{tmp_path}/final", "--adapter"]) == 0
    torch.testing.assert_close(read_weights(tmp_path / "final"), read_weights(tmp_path / "adapter"), atol=0, rtol=0)
    base = demo_config.parent / "tiny-model"
    expected = peft.PeftModel.from_pretrained(Plain(base).model, tmp_path / "adapter").merge_and_unload().state_dict()
    torch.testing.assert_close(Plain(tmp_path / "merged").model.state_dict(), expected)
    moved = {name for name, weight in read_weights(base).items() if not torch.equal(weight, expected[name])}
    assert {"model.visual.blocks.0.attn.qkv.weight", "model.language_model.layers.1.mlp.up_proj.weight"} <= moved
    assert not any("norm" in name or "embed" in name or "lm_head" in name for name in moved)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.lora.targets=[qproj]", "did you mean q_proj"),
        ("rollout.engine=vllm_server rollout.server.url=nowhere", "rollout.server.url"),
        ("rollout.engine=vllm_server rollout.parallel.tensor=3", "does not divide the model's 2 attention heads"),
    ],
)
def test_the_check_finds_what_would_fail_after_loading(demo_config, capsys, overrides, message):
    assert main(["check", str(demo_config), *overrides.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_folder_of_weights_in_the_output_dir_is_left_alone(demo_config, tmp_path):
    model = shutil.copytree(demo_config.parent / "tiny-model", tmp_path / "weights")
    options = ["train.steps=1", "rollout.weight_transfer=files", f"model.path={model}", f"output_dir={tmp_path}"]
    vlrl.train(demo_config, [*BRIEF, *options])
    assert (model / "model.safetensors").exists()


def test_the_version_is_the_packages(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert capsys.readouterr().out == f"vlrl {project['version']}\n"


def test_serving_beyond_loopback_needs_a_token(demo_config, monkeypatch):
    monkeypatch.delenv("VLRL_SERVER_TOKEN", raising=False)
    done = run_cli("serve", demo_config, "rollout.server.url=http://0.0.0.0:8000", offline=True, timeout=120)
    assert done.returncode == 2
    assert "Put a secret in $VLRL_SERVER_TOKEN" in done.stderr
