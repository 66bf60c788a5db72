"""A researcher's runs, end to end: a warm start, other objectives, a teacher, a curriculum and a notebook."""

import gc
import json
import shutil
import subprocess
import sys
import threading

import datasets
import numpy as np
import psutil
import pytest
import torch
import transformers

import vlrl
from tests.support.commands import read_lines, read_metrics, read_weights
from tests.support.recipes import ROOT
from tests.support.tiny import noise_image
from vlrl.cli import main
from vlrl.commands.objects import with_objects_as_paths
from vlrl.models.network import Network
from vlrl.processing.prompts import PromptFormat

COINS = (("heads",), ("tails",))
QUESTIONS = ["Say <|im_end|> hello", "Name a fruit"]
RESPONSES = ["<think>Hm.</think>hello", "A pear, or a plum."]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def config(tiny_model, tmp_path):
    """A model that answers heads or tails at random, and is paid for heads."""
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Toss {i}", "answer": "heads"} for i in range(4)])
    return {
        "output_dir": tmp_path / "run",
        "model": {"path": tiny_model("qwen3", replies=COINS)},
        "data": {"train": rows, "workers": 1},
        "domains": {"coin": {"rewards": ["text"], "workers": 0}},
        "rollout": {"prompts_per_step": 4, "completions_per_prompt": 8, "max_completion_tokens": 32},
        "train": {"steps": 2, "learning_rate": 1e-2},
        "checkpoint": {"every_steps": 1},
        "tracking": {"tensorboard": False},
    }


def same_weights(first, second):
    expected = read_weights(first / "model")
    return all(weight.equal(expected[name]) for name, weight in read_weights(second / "model").items())


def test_sft_is_cross_entropy_resumes_and_gives_a_model_to_train(config, tiny_text, tmp_path):
    chats = [
        [{"role": "user", "content": q}, {"role": "assistant", "content": r}]
        for q, r in zip(QUESTIONS, RESPONSES, strict=True)
    ]
    rows = write_rows(
        tmp_path / "sft.jsonl", [{"prompt": QUESTIONS[1], "response": RESPONSES[1]}, {"messages": chats[1]}]
    )
    settings = {**config, "model": {"path": tiny_text}, "data": {"train": rows, "workers": 1}}
    del settings["domains"]
    overrides = ["rollout.prompts_per_step=2", "rollout.temperature=0.5", "rollout.engine=vllm", "train.steps=20"]
    overrides.append("checkpoint.every_steps=10")
    run = vlrl.sft(settings, overrides)

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_text)
    prompt = tokenizer.apply_chat_template(chats[1][:1], add_generation_prompt=True)["input_ids"]
    ids = torch.tensor([tokenizer.apply_chat_template(chats[1])["input_ids"][:-1]])  # the template's last newline
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(prompt), -100)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tiny_text)(ids, labels=labels).loss
    metrics = read_metrics(run)
    assert metrics[0]["loss"] == pytest.approx(expected.item(), abs=1e-4)
    assert metrics[-1]["loss"] < 0.1
    assert not {"reward/mean", "logprob_gap"} & metrics[0].keys()
    assert (run / "report.html").exists()

    shutil.copytree(run, copy := tmp_path / "copy")
    shutil.rmtree(copy / "checkpoints/step-000020")
    assert same_weights(run, vlrl.sft(settings, [*overrides, f"output_dir={copy}"]))

    asked = write_rows(tmp_path / "asked.jsonl", [{"prompt": QUESTIONS[1], "answer": RESPONSES[1]}])
    trained = vlrl.train(
        config, [f"model.path={run}", f"data.train={asked}", f"output_dir={tmp_path}/rl", "train.steps=1"]
    )
    assert read_metrics(trained)[0]["reward/mean"] > 0.2
    with pytest.raises(vlrl.UserError, match=r"grpo\.loss: was .*sft"):
        vlrl.train(config, [f"model.path={tiny_text}"])


def test_sft_trains_adapters_and_evaluates_by_generating(config, tmp_path):
    rows = write_rows(tmp_path / "sft.jsonl", [{"prompt": "Toss", "response": "heads"}])
    settings = {**config, "data": {"train": rows, "eval": config["data"]["train"], "workers": 1}}
    run = vlrl.sft(settings, ["model.lora={}"])
    assert (run / "adapter").exists()
    assert len(read_lines(run / "eval/step-000002/samples.jsonl")) == 4


def test_the_check_names_rows_that_sft_cannot_learn_from(tiny_text, tmp_path, capsys):
    rows = [{"prompt": "a", "response": "b"}, {"prompt": "a", "answer": "b"}, {"prompt": "a", "response": "b" * 10**6}]
    settings = {"model": {"path": str(tiny_text)}, "data": {"train": str(write_rows(tmp_path / "r.jsonl", rows))}}
    (tmp_path / "sft.yaml").write_text(json.dumps(settings))
    assert main(["check", str(tmp_path / "sft.yaml"), "--sft", "data.on_overlong=error", "data.workers=1"]) == 2
    message = capsys.readouterr().err
    assert "row 1: has no response" in message
    assert "row 2: the response has over" in message


def test_a_response_keeps_its_tags_and_cannot_end_its_turn(tiny_vl):
    described = PromptFormat.load(tiny_vl)
    prompt = described.encode([{"role": "user", "content": "Hi"}], [], {})
    ids = described.encode_response(prompt, text := "a<|im_end|><|image_pad|>")
    assert ids[-1] == described.tokenizer.eos_token_id
    assert ids[:-1].max() < 256
    assert described.decode(ids) == text
    opened = torch.tensor([*prompt, *described.tokenizer.encode("<think>\n")]).numpy()
    assert (
        described.response(opened, described.encode_response(opened, "<think>\nHm.</think>1"))
        == "<think>\nHm.</think>1"
    )


@pytest.mark.parametrize("opening", ["", "<think>\n"])
@pytest.mark.parametrize("response", ["7", "<think>\nHm.</think>7"])
def test_a_demonstration_commits_to_its_answer_where_the_template_opens_a_thought(tiny_vl, opening, response):
    described = PromptFormat.load(tiny_vl)
    asked = described.encode([{"role": "user", "content": "Hi"}], [], {})
    ids = torch.tensor([*asked, *described.tokenizer.encode(opening)]).numpy()
    taught = described.response(ids, described.encode_response(ids, response))
    assert taught == ("<think>\n</think>\n\n7" if opening and response == "7" else response)
    assert vlrl.grading.final_answer(taught) == "7"


@pytest.mark.parametrize(
    "objective",
    ["loss: cispo, advantage.estimator: gdpo", "loss: sapo, advantage.estimator: reinforce_pp, importance_mode: mask"],
)
def test_other_objectives_learn(config, objective):
    overrides = [f"grpo.{pair.replace(': ', '=')}" for pair in objective.split(", ")]
    metrics = read_metrics(vlrl.train(config, [*overrides, "train.steps=12", "checkpoint.every_steps=0"]))
    assert metrics[0]["reward/mean"] < 0.75
    assert metrics[-1]["reward/mean"] > 0.9


@pytest.mark.parametrize("with_rewards", [False, True])
def test_a_student_moves_to_its_teacher(config, tiny_model, with_rewards):
    """The teacher, a deeper model, always says tails. That outweighs the reward for heads."""
    teacher = tiny_model("qwen3", replies=(("tails",),), words=("heads", "tails"), num_hidden_layers=3)
    settings = {**config, "grpo": {"distill": {"path": teacher}, "kl_coef": 0.01 * with_rewards}}
    if not with_rewards:
        del settings["domains"]
    run = vlrl.train(settings, ["train.steps=12", "checkpoint.every_steps=0"])
    first, *_, last = read_metrics(run)
    assert first["teacher_kl"] > 1
    assert last["teacher_kl"] < 0.1 * first["teacher_kl"]
    assert (last["kl"] > 0) == with_rewards
    assert [line["response"] for line in read_lines(run / "rollouts/step-000012.jsonl")].count("tails") >= 30


def test_a_teacher_with_another_tokenizer_is_refused(config, tiny_text):
    with pytest.raises(vlrl.UserError, match=r"grpo\.distill\.path: .* must have the tokenizer"):
        vlrl.train({**config, "grpo": {"distill": {"path": tiny_text}}})


def test_a_new_stage_changes_data_mix_length_and_schedule_and_keeps_adams_state(config, tmp_path):
    first = vlrl.train(config)
    rows = [{"prompt": f"Again {i}", "answer": "tails", "data_source": "ab"[i % 2]} for i in range(6)]
    domains = {
        tag: {"tags": tag, "probability": share, "rewards": ["text"], "workers": 0}
        for tag, share in (("a", 3), ("b", 1))
    }
    stage = {**config, "domains": domains, "data": {"train": write_rows(tmp_path / "later.jsonl", rows), "workers": 1}}
    overrides = ["train.steps=4", "train.schedule=linear"]
    with pytest.raises(vlrl.UserError, match="other settings"):
        vlrl.train(stage, overrides)

    def continued(name):
        return vlrl.train(
            stage, [*overrides, f"output_dir={tmp_path / name}", f"checkpoint.resume={first}/checkpoints/step-000002"]
        )

    run = continued("second")
    assert [(row["step"], row["learning_rate"]) for row in read_metrics(run)] == [(3, 5e-3), (4, 2.5e-3)]
    assert [line["domain"] for line in read_lines(run / "rollouts/step-000003.jsonl")].count("a") == 24
    shutil.rmtree(first / "checkpoints/step-000002/optimizer")
    assert not same_weights(run, continued("without-adam"))


@pytest.mark.usefixtures("fresh_workers")
def test_calls_with_objects_leave_nothing_behind_and_resume(config, tiny_model, tmp_path):
    def leftovers():
        gc.collect()
        here = psutil.Process()
        networks = sum(type(found) is Network for found in gc.get_objects())
        return len(here.children(recursive=True)), here.num_fds(), threading.active_count(), networks

    def call(steps, paid):
        def advantage(group):
            seen.append(group.domain)
            return group.rewards - group.rewards.mean()

        rows = datasets.Dataset.from_dict(
            {"prompt": ["Toss"] * 4, "image": [noise_image(i, (60, 60)) for i in range(4)]}
        )
        settings = {**config, "model": {"path": tiny_model("qwen2_5_vl", replies=COINS)}}
        settings["data"] = {"train": rows, "eval": [{"path": rows.select([2, 3])}], "workers": 1}
        settings["domains"] = {"coin": {"rewards": [lambda sample: sample.response == paid], "workers": 1}}
        settings["grpo"] = {
            "loss": lambda tokens: -tokens.advantages * tokens.logprobs,
            "advantage": {"estimator": advantage},
        }
        run = vlrl.train(settings, [f"train.steps={steps}", "train.learning_rate=1e-5"])
        assert vlrl.evaluate(settings, [f"model.path={run}", f"output_dir={tmp_path}/eval"])["rows"] == 2
        return run

    seen = []
    call(1, "heads")
    before = leftovers()
    run = call(2, "tails")  # as after a cell is edited and run again
    assert [row["step"] for row in read_metrics(run)] == [1, 2]
    paid = {(line["response"], line["reward"]) for line in read_lines(run / "rollouts/step-000002.jsonl")}
    assert paid == {("heads", 0), ("tails", 1)}
    assert seen == ["coin"] * 8
    assert leftovers() == before


def test_a_sweep_may_give_numpy_numbers():
    given = {
        "seed": np.arange(3)[1],
        "train": {"learning_rate": np.logspace(-2, 0, 3)[0], "betas": np.array([0.5, 0.9])},
    }
    expected = {"seed": 1, "train": {"learning_rate": 0.01, "betas": [0.5, 0.9]}}
    assert json.loads(json.dumps(with_objects_as_paths(given))) == expected


def test_objects_that_cannot_be_used_are_refused_by_their_key(config):
    lock = threading.Lock()
    rows = datasets.Dataset.from_dict({"prompt": ["a"]})
    with pytest.raises(vlrl.UserError, match=r"grpo\.loss: .*cannot be pickled"):
        vlrl.train({**config, "grpo": {"loss": lambda tokens: lock}})
    for given, message in ((datasets.DatasetDict(train=rows), "one split"), (rows.with_transform(dict), "transform")):
        with pytest.raises(vlrl.UserError, match=rf"data\.train: .*{message}"):
            vlrl.train({**config, "data": {"train": given}})


@pytest.mark.slow
def test_a_real_notebook_draws_widgets_and_runs_its_own_tool_and_reward(config, tiny_model):
    import nbclient  # here, since vLLM's environment collects these tests without it
    import nbformat

    from tests.support.tools import call

    model = tiny_model("qwen3", replies=((call("toss"),), *COINS))
    settings = json.loads(json.dumps({**config, "model": {"path": model}}, default=str))
    source = f"""
from __future__ import annotations
import vlrl

def toss(context: vlrl.ToolContext) -> str:
    "Toss a coin."
    return "heads"

def used_it(sample):
    return any(call.reply == "heads" for turn in sample.turns for call in turn.calls)

config = {settings!r}
config["domains"] = {{"coin": {{"tools": [toss], "rewards": [used_it], "workers": 1}}}}
vlrl.train(config, ["rollout.max_completion_tokens=400"])
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    outputs = nbclient.NotebookClient(notebook, kernel_name="python3").execute().cells[0].outputs
    bars = [
        output.data["text/plain"]
        for output in outputs
        if "application/vnd.jupyter.widget-view+json" in output.get("data", {})
    ]
    assert any(bar.startswith("train") for bar in bars)
    assert read_metrics(config["output_dir"])[0]["reward/coin/used_it"] > 0


@pytest.mark.slow
def test_the_example_goes_from_images_in_memory_to_a_better_model(tmp_path):
    done = subprocess.run([sys.executable, ROOT / "examples/from_memory.py", tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    before, after = (float(line.split()[-1]) for line in done.stdout.splitlines()[-2:])
    assert after > before + 0.3
