"""`vlrl sft` on whole conversations, against the cross-entropy of plain transformers."""

import json

import pytest
import torch
import transformers

import vlrl
from tests.support.commands import read_metrics, read_summary

CALL = {"type": "function", "function": {"name": "add", "arguments": {"amount": 2}}}
WRITTEN_CALL = '<tool_call>\n{"name": "add", "arguments": {"amount": 2}}\n</tool_call>'


def conversation(*fields):
    """A call, an answer and a second answer, each with these fields."""
    first, second, third = fields or ({}, {}, {})
    return [
        {"role": "user", "content": "Add two."},
        {"role": "assistant", "content": "", "tool_calls": [CALL], **first},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "It is 2.", **second},
        {"role": "user", "content": "Sure?"},
        {"role": "assistant", "content": "Yes.", **third},
    ]


def plain_loss(folder, weights):
    """The weighted sum of the three replies' cross-entropy, and each reply's number of tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    questions = ["Add two.", "<tool_response>\n2\n</tool_response>", "Sure?"]
    ids = []
    token_weights = []
    lengths = []
    for question, reply, weight in zip(questions, [WRITTEN_CALL, "It is 2.", "Yes."], weights, strict=True):
        asked = tokenizer.encode("\n" * bool(ids) + f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")
        replied = tokenizer.encode(f"{reply}<|im_end|>")
        ids += asked + replied
        token_weights += [0] * len(asked) + [weight] * len(replied)
        lengths.append(len(replied) * bool(weight))
    logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids])).logits[0]
    losses = torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(ids[1:]), reduction="none")
    return (losses * torch.tensor(token_weights[1:])).sum().item(), sum(lengths)


def sft(model, folder, row, *overrides):
    (folder / "rows.jsonl").write_text(json.dumps(row))
    config = {
        "output_dir": folder / "run",
        "model": {"path": model},
        "data": {"train": folder / "rows.jsonl", "workers": 1},
        "rollout": {"prompts_per_step": 1, "max_completion_tokens": 80},
        "train": {"steps": 1, "learning_rate": 1e-3},
        "checkpoint": {"every_steps": 0},
        "tracking": {"tensorboard": False},
    }
    return vlrl.sft(config, overrides)


@pytest.mark.parametrize(
    ("row", "overrides", "weights"),
    [
        ({"messages": conversation()}, [], [1, 1, 1]),
        ({"messages": conversation({"weight": 0}, {"weight": 0.5}, {})}, [], [0, 0.5, 1]),
        ({"messages": conversation({"loss": True}, {"loss": False}, {"loss": False})}, [], [1, 0, 0]),
        ({"messages": conversation()}, ["data.taught_turns=last"], [0, 0, 1]),
        ({"prompt": conversation()[:-1], "completion": "Yes."}, [], [0, 0, 1]),
    ],
)
def test_each_turn_is_taught_by_its_weight(tiny_text, tmp_path, row, overrides, weights):
    (step,) = read_metrics(sft(tiny_text, tmp_path, row, *overrides))
    loss, token_count = plain_loss(tiny_text, weights)
    assert step["loss"] == pytest.approx(loss / token_count, abs=1e-4)


def test_the_held_out_loss_is_the_cross_entropy_of_the_rows_that_have_a_response(tiny_text, tmp_path):
    rows = [{"messages": conversation()}, {"messages": conversation()[:1]}]
    (tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    overrides = [f"data.eval={tmp_path}/test.jsonl", "train.steps=2", "eval.every_steps=1"]
    run = sft(tiny_text, tmp_path, rows[0], *overrides, "checkpoint.keep_best=eval/loss")
    for step, model in ((0, tiny_text), (2, run / "model")):
        loss, token_count = plain_loss(model, [1, 1, 1])
        summary = read_summary(run, step)
        assert summary["loss"] == pytest.approx(loss / token_count, abs=1e-4)
        assert summary["loss_rows"] == 1
    best = json.loads((run / "checkpoints/best/state.json").read_text())
    assert best["score"]["value"] == read_summary(run, 2)["loss"] < read_summary(run, 1)["loss"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [([{"weight": 0}] * 3, "nothing to learn from"), ([{"loss": "no"}, {}, {}], "must be true, false or a number")],
)
def test_weights_that_make_no_sense_are_a_bad_row(tiny_text, tmp_path, fields, message):
    with pytest.raises(vlrl.UserError, match=message):
        sft(tiny_text, tmp_path, {"messages": conversation(*fields)})
