"""Values computed by other frameworks' code. VLRL_VECTORS names another folder of such files."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from tests.support.grading import grade
from vlrl import Sample
from vlrl.config.sections.grpo import AdvantageConfig, GrpoConfig, OverlongBuffer
from vlrl.rewards.registry import load_reward

FOLDER = Path(os.environ.get("VLRL_VECTORS") or Path(__file__).parents[1] / "vectors")


def cases(name):
    path = FOLDER / f"{name}.jsonl"
    if not path.exists() and "VLRL_VECTORS" in os.environ:  # another folder may hold only some kinds
        return pytest.mark.skip(reason=f"no {path}")
    loaded = [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line.strip()]
    assert loaded, f"{path} is empty"
    return pytest.mark.parametrize("case", loaded, ids=[case.get("id") or case["kind"] for case in loaded])


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6, equal_nan=False)


def float64(values, **options):
    import torch

    return torch.tensor(values, dtype=torch.float64, **options)


def test_the_folder_holds_vectors_and_each_file_has_a_test():
    names = [path.stem for path in FOLDER.glob("*.jsonl")]
    assert names, f"no vectors in {FOLDER}"
    assert [name for name in names if f"test_{name}" not in globals()] == []


@cases("math")
def test_math(case):
    reward = load_reward("math", {"require_boxed": case["require_boxed"]})
    assert reward(Sample(response=case["response"], ground_truth=case["ground_truth"])) == case["expected"]


@cases("clevr_accuracy")
def test_clevr_accuracy(case):
    sample = Sample(response=case["response"], ground_truth=case["solution"])
    assert load_reward("accuracy", {})(sample) == case["expected"]


@cases("grading")
def test_grading(case):
    context = {key: case[key] for key in ("prompt", "row", "image_size") if key in case}
    assert_close(grade(case["reward"], case["truth"], case["response"], **context), case["expected"])


@cases("format")
def test_format(case):
    assert load_reward("format", {})(Sample(response=case["response"])) == case["expected"]


@cases("gsm8k")
def test_gsm8k(case):
    sample = Sample(response=case["response"], ground_truth=case["ground_truth"])
    assert load_reward("gsm8k", {})(sample) == case["expected"]


@cases("detection")
def test_detection(case):
    sizes = ((case["resized_width"], case["resized_height"]),)
    reward_model = {key: case[key] for key in ("accuracy_ratio", "format_ratio")}
    reward_model["verifier_parm"] = {key: case[key] for key in ("det_verifier_normalized", "det_reward_ratio")}
    sample = Sample(
        response=case["response"],
        ground_truth=case["ground_truth"],
        row={"reward_model": reward_model},
        original_sizes=sizes,
        resized_sizes=sizes,
        progress=case["step"] / case["total_steps"],
    )
    score = load_reward("detection", {"iou_threshold": case["iou_threshold"]})(sample)
    expected = [case["expected"][key] for key in ("reward", "accuracy", "format")]
    assert_close([score.value, score.parts["accuracy"], score.parts["format"]], expected)


@cases("advantages")
def test_advantages(case):
    import numpy as np

    from vlrl.objective.advantages import GroupScores, group_advantages

    settings = {key: case[key] for key in ("scale", "std", "eps", "reward_clip", "whiten")}
    config = AdvantageConfig(clip=case["advantage_clip"], **settings)
    rewards = np.array(case["rewards"], float).reshape(-1, case["group_size"])
    lengths = np.reshape(case["lengths"], rewards.shape) if case["lengths"] else np.ones(rewards.shape, int)
    groups = [GroupScores(rewards=values, token_counts=counts) for values, counts in zip(rewards, lengths, strict=True)]
    assert_close(np.concatenate(group_advantages(groups, config)), case["expected"])


@cases("kl")
def test_kl(case):
    from vlrl.objective.kl import kl_penalty

    logprobs = float64(case["logprobs"], requires_grad=True)
    value = kl_penalty(logprobs, float64(case["ref_logprobs"]), case["estimator"])
    value.sum().backward()
    assert_close(value.detach(), case["expected"]["value"])
    assert_close(logprobs.grad, case["expected"]["grad"])


@cases("overlong")
def test_overlong(case):
    from vlrl.objective.advantages import overlong_penalty

    buffer = OverlongBuffer(tokens=case["buffer_length"], factor=case["factor"])
    assert_close(
        case["score"] + overlong_penalty(case["length"], case["max_response_length"], buffer), case["expected"]
    )


@cases("policy_loss")
def test_policy_loss(case):
    import torch

    from vlrl.objective.aggregation import loss_weights
    from vlrl.objective.losses import Tokens
    from vlrl.objective.policy_loss import token_losses

    keys = ["clip_low", "clip_high", "dual_clip", "aggregation", "kl_coef", "kl_estimator"]
    keys += ["overlong_filter", "count_empty_sequences"]
    config = GrpoConfig(ratio_level=case["level"], **{key: case[key] for key in keys})
    mask = torch.tensor(case["mask"]).bool()
    sequence = mask.nonzero()[:, 0]
    logprobs = float64(case["logprobs"], requires_grad=True)
    reference = float64(case["ref_logprobs"])[mask] if case.get("ref_logprobs") else None
    max_tokens = case.get("max_response_length") or mask.shape[1]

    weights = loss_weights(mask.sum(1), torch.tensor(case["truncated"]), config, max_tokens)
    old = float64(case["old_logprobs"])[mask]
    advantages = float64(case["advantages"])[sequence]
    fields = {"old_logprobs": old, "reference_logprobs": reference, "advantages": advantages, "completion": sequence}
    tokens = Tokens(logprobs=logprobs[mask], entropy=torch.zeros_like(old), **fields)
    loss = (token_losses(tokens, config).loss * weights[sequence]).sum()
    loss.backward()
    assert_close(loss.item(), case["expected"]["loss"])
    assert_close(logprobs.grad, case["expected"]["grad"])


@cases("smart_resize")
def test_smart_resize(case):
    from vlrl.models.pixels import smart_resize

    arguments = [case[key] for key in ("height", "width", "factor", "min_pixels", "max_pixels")]
    if case["expected"] == "error":
        with pytest.raises(ValueError):
            smart_resize(*arguments)
    else:
        assert smart_resize(*arguments) == (case["expected"]["height"], case["expected"]["width"])
