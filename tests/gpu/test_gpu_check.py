"""`make gpu-check`, as a dry run on the CPU."""

import json
import subprocess
import sys

import pytest

from tests.support.recipes import ROOT


def gpu_check(tmp_path, *words):
    command = [sys.executable, ROOT / "benchmarks" / "gpu_check.py", "--dry-run", f"--output={tmp_path}/found.json"]
    status = subprocess.run([*command, *words], check=False).returncode
    return status, json.loads((tmp_path / "found.json").read_text())


@pytest.mark.slow
def test_every_stage_runs_or_names_what_it_lacks(tmp_path):
    status, found = gpu_check(tmp_path)
    stages = found["stages"]
    assert status == 0, {name: stage["log"] for name, stage in stages.items() if stage["status"] != "passed"}
    assert found["dry_run"]
    assert found["machine"]["torch"]
    assert "test_the_flash_call_matches_dense_attention" in stages["tests-kernels"]["log"]
    for name, figure in {"update": "vs_unshared", "decode": "times_limit", "plan-full": "peak_memory_gib"}.items():
        assert stages[name]["figures"]["clevr"][figure] > 0


def test_it_goes_on_after_a_stage_that_fails(tmp_path):
    status, found = gpu_check(tmp_path, "--stage-seconds=0.1", "--only", "update", "decode")
    assert (status, [stage["status"] for stage in found["stages"].values()]) == (1, ["timed out"] * 2)
