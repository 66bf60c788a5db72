"""`vlrl plan`, on folders that hold only the settings of a published model."""

import json
import sys

import pytest

from tests.support.published import write_config
from tests.support.recipes import ROOT
from vlrl.cli import main
from vlrl.config import load_config


@pytest.fixture
def plan(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where there is no data
    for extra in ("vllm", "ray", "megatron", "wandb"):
        monkeypatch.setitem(sys.modules, extra, None)

    def run(recipe, *words, as_json=True):
        path = ROOT / "yamls" / f"{recipe}.yaml"
        model = write_config(tmp_path / recipe, load_config(path).model.path)
        assert main(["plan", str(path), f"model.path={model}", *["--json"] * as_json, "--gpu-gib=80", *words]) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if as_json else printed

    return run


# A trained weight takes at least 2 bytes, its gradient 2 and Adam's moments 4. A frozen one takes 2.
TRAINED, FROZEN = 8, 2


@pytest.mark.parametrize(
    ("recipe", "card_gib", "published_billions", "bytes_per_weight", "gpus"),
    [
        ("clevr_3b_one_gpu", 80, 3.09, TRAINED, 1),
        ("clevr_3b_server", 80, 3.09, TRAINED, 6),
        ("clevr_3b_lora_24gb", 22, 3.75, FROZEN, 1),  # A card that is sold as 24 GB may have 22 GiB.
        ("math_8b", 80, 8.19, TRAINED, 8),
        ("orsta_7b", 80, 7.62, TRAINED, 32),
        ("orsta_7b_8_gpus", 80, 7.62, TRAINED, 8),
        ("orsta_eval", 80, 8.29, FROZEN, 1),
        ("gsm8k_fsdp", 80, 0.49, TRAINED, 8),
        ("gsm8k_megatron", 80, 0.49, TRAINED, 8),
        ("qwen3_5_4b", 80, 4.0, TRAINED, 1),
        ("internvl3_5_2b", 80, 2.03, TRAINED, 1),
        ("gemma3_4b_lora", 80, 4.3, FROZEN, 1),
        ("qwen3_5_35b_a3b_lora", 80, 35.0, FROZEN, 8),
    ],
)
def test_a_shipped_recipe_is_planned_between_its_weights_size_and_its_card(
    plan, recipe, card_gib, published_billions, bytes_per_weight, gpus
):
    """tests/parity/test_footprint.py holds the estimate's formulas against measured memory."""
    estimate = plan(recipe, f"--gpu-gib={card_gib}")
    least_gib = published_billions * 1e9 * bytes_per_weight / gpus / 2**30
    assert least_gib < estimate["gpu_gib"] < card_gib
    assert estimate["advice"] == []


def test_the_parts_follow_the_published_count_of_weights(plan):
    parts = plan("clevr_3b_one_gpu", "model.freeze_vision=false")["parts"]
    bytes_per_weight = {name: size * 2**30 / 3_754_622_976 for name, size in parts.items()}
    expected = {"weights": 2, "gradients": 4, "optimizer": 8, "reference": 2}
    assert {name: bytes_per_weight[name] for name in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("recipe", "card_gib"), [("clevr_3b_one_gpu", 24), ("clevr_3b_one_gpu", 48), ("math_8b", 40)])
def test_following_the_advice_makes_a_run_fit(plan, recipe, card_gib):
    card = f"--gpu-gib={card_gib}"
    found = plan(recipe, card)
    assert not found["fits"]
    together = [line for line in found["advice"] if "in place of" not in line]
    for lines in (together, *([line] for line in found["advice"] if line not in together)):
        assert plan(recipe, card, *(word for line in lines for word in line.split(": ")[0].split()))["fits"]


def test_master_weights_are_compensated_only_when_memory_is_short(plan):
    options = ["train.master_weights=auto", "model.freeze_vision=false"]
    chosen = [plan("clevr_3b_one_gpu", *options, f"--gpu-gib={gib}")["master_weights"] for gib in (80, 140)]
    assert chosen == ["compensated", "float32"]


def test_the_table_gives_the_verdict_and_the_settings(plan):
    printed = plan("clevr_3b_one_gpu", "--gpu-gib=24", as_json=False)
    assert all(part in printed for part in ("optimizer", "Host memory", "Does not fit", "model.lora.rank=16"))
    assert "no setting makes it fit" in plan("orsta_eval", "--gpu-gib=1", as_json=False)


@pytest.mark.parametrize("size", ["0", "-3", "nan", "1e9"])
def test_a_card_of_no_possible_size_is_refused(size, capsys):
    assert main(["plan", str(ROOT / "yamls" / "math_8b.yaml"), f"--gpu-gib={size}"]) == 2
    assert "--gpu-gib" in capsys.readouterr().err


def test_a_tower_that_vllm_cannot_split_is_refused_unless_each_shard_keeps_it_whole(plan, tmp_path, capsys):
    eight_shards = ["rollout.parallel.tensor=8", "rollout.replicas=1"]
    plan("clevr_3b_server", *eight_shards, "rollout.vllm.args.mm_encoder_tp_mode=data")

    recipe = ROOT / "yamls" / "clevr_3b_server.yaml"
    assert main(["plan", str(recipe), f"model.path={tmp_path / 'clevr_3b_server'}", *eight_shards]) == 2
    assert "does not divide the model's 3420 vision MLP columns" in capsys.readouterr().err


def test_a_plan_says_what_it_leaves_out_of_a_model_that_runs_its_own_layers(plan):
    assert "Not counted: " in plan("gemma3_4b_lora", as_json=False)
    assert plan("clevr_3b_one_gpu")["left_out"] == []
