"""What is settled about vLLM before it runs, and so is tested without it."""

import importlib.util
import socket

import pytest
import torch
import yaml

from tests.support.commands import free_port
from tests.support.engines import config_tree, model_spec
from vlrl.build import Plan
from vlrl.commands.serve import command_line, serve
from vlrl.config import load_config
from vlrl.engines.vllm.client import VllmServerEngine
from vlrl.engines.vllm.settings import engine_arguments
from vlrl.errors import RunError, UserError
from vlrl.weights.checksums import checksum
from vlrl.weights.gpu_routes import flatten, unflatten
from vlrl.weights.routes import choose_route
from vlrl.weights.sync import merged


def test_settings_and_extra_arguments_reach_vllm(tiny_vl):
    settings = {"gpu_memory_utilization": 0.5, "max_model_len": 999, "prefix_caching": False}
    settings["args"] = {"block-size": 32, "mm_processor_kwargs": {"extra": 1}}
    config = load_config(config_tree(tiny_vl), [f"rollout.vllm={yaml.safe_dump(settings, default_flow_style=True)}"])
    arguments = engine_arguments(config, model_spec(tiny_vl))
    expected = {"gpu_memory_utilization": 0.5, "max_model_len": 999, "enable_prefix_caching": False, "block_size": 32}
    assert expected.items() <= arguments.items()
    assert {"do_resize": False, "extra": 1}.items() <= arguments["mm_processor_kwargs"].items()


def test_a_recurrent_family_in_float32_is_refused(tiny_model):
    folder = tiny_model("qwen3_5")
    with pytest.raises(UserError, match="qwen3_5 models only in bfloat16"):
        engine_arguments(load_config(config_tree(folder)), model_spec(folder))


@pytest.mark.parametrize(("name", "fix"), [("dtype", "set model.dtype"), ("logprobs_mode", "remove it")])
def test_arguments_that_vlrl_depends_on_are_refused(tiny_vl, name, fix):
    with pytest.raises(UserError, match=f"rollout.vllm.args.{name}: .*{fix}"):
        load_config(config_tree(tiny_vl), ["rollout.engine=vllm", f"rollout.vllm.args.{name}=x"])


def test_arguments_become_vllms_flags():
    arguments = {"a_b": True, "c": False, "d": None, "e": [1, 2], "f": {"g": False}, "disable_log_stats": False}
    assert list(command_line(arguments)) == ["--a-b", "--no-c", "--e", "1", "2", "--f", '{"g": false}']


def test_an_absent_server_gives_an_error_by_the_deadline(tiny_vl):
    overrides = [f"rollout.server.url=http://127.0.0.1:{free_port()}", "rollout.server.timeout_seconds=0.5"]
    with pytest.raises(RunError, match=r"no answer in 0.5 s .* start it with vlrl serve"):
        VllmServerEngine(load_config(config_tree(tiny_vl), overrides), model_spec(tiny_vl), None)


@pytest.mark.parametrize("url", ["127.0.0.1:8000", "https://127.0.0.1:8000", "http://127.0.0.1:99999", "in use"])
def test_an_address_that_cannot_be_served_is_refused(tiny_vl, url):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match=r"rollout\.server\.url"):
        url = url.replace("in use", f"http://127.0.0.1:{taken.getsockname()[1]}")
        serve(load_config(config_tree(tiny_vl), [f"rollout.server.url={url}"]))


@pytest.mark.skipif(importlib.util.find_spec("vllm") is not None, reason="for an environment without vLLM")
def test_a_missing_vllm_gives_the_install_command(tiny_vl):
    config = load_config(config_tree(tiny_vl), [f"rollout.server.url=http://127.0.0.1:{free_port()}"])
    with pytest.raises(UserError, match=r'vlrl serve needs vllm.*pip install ".\[vllm\]"'):
        serve(config)
    config = load_config(config_tree(tiny_vl), ["rollout.engine=vllm_server", "placement.device=cuda"])
    with pytest.raises(UserError, match=r"NCCL .* needs vllm"):
        Plan.make(config, trains=True).require_devices()


def test_routes_follow_the_device(tiny_vl):
    config = load_config(config_tree(tiny_vl), ["rollout.engine=vllm"])
    assert (choose_route(config, "cuda"), choose_route(config, "cpu")) == ("ipc", "files")
    with pytest.raises(UserError, match="ipc needs GPUs"):
        choose_route(load_config(config_tree(tiny_vl), ["rollout.engine=vllm", "rollout.weight_transfer=ipc"]), "cpu")


def test_a_bucket_survives_being_one_run_of_bytes():
    bucket = {"odd": torch.randn(3).bfloat16(), "transposed": torch.randn(5, 4).T, "block": torch.randn(2, 3, 2)}
    flat, layout = flatten(bucket)
    copies = dict(unflatten(flat, layout))
    flat.zero_()
    assert list(copies) == list(bucket)
    assert all(torch.equal(copies[name], bucket[name]) for name in bucket)


def test_an_engine_gets_the_handles_of_every_rank():
    bucket_handles = [
        {"label": "a", "handles": {"gpu0": [0]}},
        {"label": "a", "handles": {"gpu1": [1]}},
        {"label": "a"},
    ]
    assert merged(bucket_handles) == {"label": "a", "handles": {"gpu0": [0], "gpu1": [1]}}


def test_a_checksum_covers_every_piece(monkeypatch):
    monkeypatch.setattr("vlrl.weights.checksums._PIECE_ELEMENTS", 999)
    matrix = torch.randn(10_000, 2).bfloat16().T
    assert checksum(matrix) == sum(matrix.view(torch.int16).flatten().tolist())
