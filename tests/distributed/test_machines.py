"""What differs between machines: their GPUs, compilers, extras, environments and addresses."""

import json
import os
import subprocess
import sys
import types

import pytest
import torch

from tests.support.backends import make_config
from tests.support.recipes import ROOT
from vlrl.cli import main
from vlrl.config.engines import ENGINES
from vlrl.errors import RunError, UserError
from vlrl.placement import devices
from vlrl.placement.environment import use_address
from vlrl.placement.layout import check_devices, plan_layout
from vlrl.weights import gpu_routes
from vlrl.weights.sync import WeightSync

pytestmark = pytest.mark.skipif(devices.has_gpu(), reason="these make up the machine's GPUs")


def check(*overrides):
    config = make_config("model", *overrides)
    check_devices(config, layout := plan_layout(config, trains=True))
    return layout.device_type


def install_gpu(monkeypatch, capability):
    answers = {"is_available": True, "device_count": 1, "get_device_capability": capability, "get_device_name": "T4"}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)


def test_a_gpu_that_torch_cannot_use_is_not_passed_over(monkeypatch, tmp_path):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(UserError, match=r"has a GPU, and torch .* cannot use it. Update the NVIDIA driver"):
        check()
    assert check("placement.device=cpu") == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert check() == "cpu"


def test_a_card_before_ampere_needs_float32(monkeypatch):
    install_gpu(monkeypatch, (7, 5))
    with pytest.raises(UserError, match=r"T4 has compute capability 7.5.*model.dtype: float32"):
        check()
    assert check("model.dtype=float32") == "cuda"


@pytest.mark.parametrize("needs_it", ["train.compile=auto", "rollout.engine=vllm"])
def test_a_missing_compiler_is_found_before_loading(monkeypatch, needs_it):
    install_gpu(monkeypatch, (9, 0))
    monkeypatch.setenv("CC", "absent-cc")
    with pytest.raises(UserError, match="needs a compiler, and there is no absent-cc"):
        check(needs_it)
    assert check("train.compile=false") == "cuda"


def test_check_names_what_a_laptop_lacks_and_still_checks_the_data(demo_config, monkeypatch, capsys):
    for module in ("vllm", "ray", "peft", "wandb", "megatron"):
        monkeypatch.setitem(sys.modules, module, None)
    words = ["check", str(demo_config), "rollout.engine=vllm", "train.ranks=8", "tracking.wandb=true"]
    assert main([*words, "train.backend=megatron", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert set(found["missing_extras"]) == {"vllm", "megatron", "ray", "wandb"}
    assert found["files"][0]["usable"] > 0
    assert main([*words, "model.lora.rank=4"]) == 0
    assert all(part in printed for printed in [capsys.readouterr().out] for part in ('".[lora]"', "needs 8 GPU(s)"))
    assert main([*words, "model.lora.targets=[qproj]"]) == 2


def test_a_worker_takes_the_drivers_environment_but_not_its_machines():
    script = """
import os, pickle, sys
from vlrl.placement.environment import DriverEnvironment
os.environ |= dict.fromkeys(sys.argv[1:], "driver")
driver = DriverEnvironment.here()
os.environ |= dict.fromkeys(sys.argv[1:], "node")
import vlrl.placement.actors
assert not {"torch", "huggingface_hub", "transformers"} & sys.modules.keys(), "they would miss HF_HOME"
driver.enter()
print(*(os.environ[name] for name in sys.argv[1:]))
"""
    taken = ["HF_HOME", "NCCL_DEBUG", "VLLM_LOGGING_LEVEL", "JUDGE_API_KEY"]
    kept = ["PATH", "CUDA_VISIBLE_DEVICES", "VLLM_HOST_IP", "SLURM_NODEID", "NCCL_SOCKET_IFNAME"]
    done = subprocess.run([sys.executable, "-c", script, *taken, *kept], capture_output=True, text=True)
    assert done.stderr.split() == ["driver"] * len(taken) + ["node"] * len(kept)


def test_gloo_and_vllm_listen_where_ray_reaches_the_node(monkeypatch):
    cards = {"lo": "127.0.0.1", "eth0": "192.0.2.5", "ib0": "198.51.100.5"}
    listed = {name: [types.SimpleNamespace(address=address)] for name, address in cards.items()}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: listed)
    monkeypatch.setattr(os, "environ", {})
    use_address("198.51.100.5", ENGINES["vllm"].address_variables)
    assert os.environ == {"GLOO_SOCKET_IFNAME": "ib0", "VLLM_HOST_IP": "198.51.100.5"}


@pytest.mark.parametrize(("given", "expected"), [("", "127.0.0.1"), ("0.0.0.0", "127.0.0.1"), ("127.0.0.2",) * 2])
def test_the_nccl_rendezvous_is_at_an_address_that_the_server_can_reach(monkeypatch, given, expected):
    monkeypatch.setenv("VLLM_HOST_IP", given)
    assert gpu_routes.rendezvous_address("127.0.0.1") == expected


def test_a_failed_nccl_rendezvous_is_reported_at_once_and_as_the_cause(monkeypatch, caplog):
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    sender = gpu_routes.NcclSender(1, None)
    sender.send({"weight": torch.ones(2)})  # which fails, since there is no GPU
    sender._sending.exception(timeout=120)
    assert "over NCCL from 127.0.0.1 failed" in caplog.text
    with pytest.raises(RunError, match="Set VLLM_HOST_IP"):
        sender.raise_for_failure()


def test_under_ipc_a_replica_gets_only_the_bucket_handles_of_its_gpus():
    config = make_config("model", "rollout.engine=vllm", "train.ranks=8", "rollout.parallel.tensor=2")
    bucket_handles = [{"handles": {f"gpu{rank}": []}} for rank in range(8)]
    assert WeightSync(config, "ipc", None, None)._addressed(bucket_handles, 2) == bucket_handles[4:6]


@pytest.mark.parametrize(("seen_by_worker", "status"), [("192.0.2.1", 0), ("127.0.1.1", 2)])
def test_slurm_gives_ray_the_address_that_other_nodes_know(tmp_path, seen_by_worker, status):
    programs = {
        "scontrol": "printf 'one\\ntwo\\n'",
        "getent": "echo 127.0.1.1 STREAM one",
        "srun": f'case "$*" in *"two getent"*) echo {seen_by_worker} STREAM one;; esac',
        "pipelines/ray_cluster.sh": 'echo "$@"',
    }
    (tmp_path / "pipelines").mkdir()
    for name, line in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    job = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_NODELIST": "x", "SLURM_CPUS_ON_NODE": "2"}
    command = [ROOT / "pipelines" / "slurm.sh", "config.yaml"]
    done = subprocess.run(command, cwd=tmp_path, env=job, capture_output=True, text=True)
    assert done.returncode == status
    assert "set HEAD_IP" in done.stderr if status else done.stdout == "train 192.0.2.1:6379 2 config.yaml\n"
