"""pipelines/ and assets/prompts/. test_recipes.py runs local.sh, and test_ray.py runs ray_cluster.sh."""

import io
import json
import subprocess
import sys
from types import SimpleNamespace

import datasets
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.support.commands import OFFLINE
from tests.support.recipes import CELL_COLOURS, ROOT, environment, prepared_cells
from vlrl.cli import main
from vlrl.rewards.format import Format

PIPELINES = ROOT / "pipelines"
# Invented rows in each publisher's layout: its subset, its folder, the rows, and the truths that they hold.
PUBLISHED = {
    "gsm8k": (
        "main",
        "main",
        [
            {"question": "Four crates hold 300 pears each. How many pears?", "answer": "<<4*300=1200>>\n#### 1,200"},
            {"question": "It is 2 degrees, and gets 5 colder. What is it now?", "answer": "2-5\n#### -3"},
        ],
        ["1200", "-3"],
    ),
    "math": (
        "default",
        "data",
        [
            {"problem": "Solve $4x=1$.", "level": "Level 1", "solution": solution, "type": "Algebra"}
            for solution in (r"Not $\boxed{4}$, but $\boxed{\frac{1}{4}}$.", r"$\boxed{}$", r"It is $\boxed 2$.")
        ],
        [r"\frac{1}{4}", "2"],
    ),
}


def prepare(*arguments):
    return subprocess.run([sys.executable, PIPELINES / "prepare_data.py", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(("name", "config"), [("gsm8k", "gsm8k_fsdp"), ("math", "math_8b")])
def test_prepared_data_passes_its_recipes_check(name, config, tmp_path, tiny_text, monkeypatch, capsys):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    subset, folder, rows, truths = PUBLISHED[name]
    source = tmp_path / "source"
    splits = ("train", "test")
    for split in splits:
        datasets.Dataset.from_list(rows).to_parquet(source / folder / f"{split}-00000-of-00001.parquet")
    files = [{"split": split, "path": f"{folder}/{split}-*"} for split in splits]
    (source / "README.md").write_text(
        f"---\nconfigs: {json.dumps([{'config_name': subset, 'data_files': files}])}\n---\n"
    )

    result = prepare(name, tmp_path / "data" / name, "--source", source)
    assert result.returncode == 0, result.stderr
    assert f"{len(rows) - len(truths)} with no answer" in result.stderr
    written = pq.read_table(tmp_path / "data" / name / "test.parquet").to_pylist()
    assert [row["reward_model"]["ground_truth"] for row in written] == truths
    assert written[0]["prompt"][0]["content"].startswith(next(iter(rows[0].values())))

    overrides = f"model.path={tiny_text}", "rollout.engine=embedded", "train.ranks=2", "placement.device=cpu"
    monkeypatch.chdir(tmp_path)
    assert main(["check", str(ROOT / "yamls" / f"{config}.yaml"), *overrides, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert ([file["usable"] for file in found["files"]], found["problems"]) == ([2, 2], [])


def test_a_source_that_is_not_there_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    result = prepare("gsm8k", tmp_path, "--source", tmp_path / "absent")
    assert result.returncode == 2
    assert "absent" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("script", sorted(path.name for path in PIPELINES.glob("*.sh")))
def test_a_launcher_parses_and_explains_itself(script):
    subprocess.run(["bash", "-n", PIPELINES / script], check=True)
    result = subprocess.run([PIPELINES / script], capture_output=True, text=True)
    assert result.returncode == 2
    assert script in result.stderr


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["train.stepz=1"], 2, "did you mean steps"),
        ([], 2, "SERVER_GPUS"),
        (["placement.device=cpu", "rollout.server.url=nowhere", "domains.counting.rewards=[none]"], None, "vlrl: "),
    ],
)
def test_the_local_launcher_fails_clearly(words, status, message, tmp_path):
    command = [OFFLINE, PIPELINES / "local.sh", "yamls/clevr_3b_server.yaml", *words]
    result = subprocess.run(command, cwd=ROOT, env=environment(tmp_path), capture_output=True, text=True)
    assert result.returncode in ([status] if status else [1, 2])  # the server and the trainer race to fail
    assert message in result.stderr


def test_the_system_prompts_example_earns_the_format_reward():
    example = (ROOT / "assets" / "prompts" / "think_answer.txt").read_text().splitlines()[-1]
    assert Format()(SimpleNamespace(response=example)) == 1


def test_each_cell_is_in_the_middle_of_its_crop_and_no_photo_is_in_two_splits(tmp_path):
    cells = prepared_cells(tmp_path)
    for split in ("train", "val", "test"):
        rows = pq.read_table(cells / f"{split}.parquet").to_pylist()
        assert len(rows) == 6
        assert {row["photo"] for row in rows} == {f"{split}0", f"{split}1"}
        for row in rows:
            middle = Image.open(io.BytesIO(row["image"])).getpixel((80, 80))
            assert middle == pytest.approx(CELL_COLOURS[row["data_source"]], abs=12)
            assert row["answer"] == "ABC"[list(CELL_COLOURS).index(row["data_source"])]
