"""A run on one machine listens on loopback alone, also where the machine has a network."""

import ipaddress
import json
import os
import subprocess

import pytest

from tests.support.commands import BRIEF, OFFLINE, VLRL

# A network card whose other end is in the same private namespace, so that nothing sent to it goes anywhere.
WITH_A_NETWORK = """
[ "$(ip -o link | wc -l)" = 1 ] || exit 77
ip link add card type veth peer name other_end || exit 77
ip address add 192.0.2.1/24 dev card && ip link set card up && ip link set other_end up
ip route add default dev card
unset VLLM_HOST_IP GLOO_SOCKET_IFNAME
exec "$@"
"""
LISTING = """
import json, psutil
def listeners(sample):
    sockets = [each for each in psutil.net_connections("tcp") if each.status == "LISTEN"]
    with open("listeners.json", "w") as file:
        json.dump([[psutil.Process(each.pid).name(), each.laddr.ip] for each in sockets], file)
    return len(sample.response)
"""


def is_loopback(address):
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param("train.ranks=2", marks=pytest.mark.slow),
        pytest.param("train.backend=megatron", marks=pytest.mark.slow),
        pytest.param("rollout.engine=vllm", marks=pytest.mark.vllm),
    ],
)
def test_a_local_run_listens_only_on_loopback(demo_config, tmp_path, layout):
    (tmp_path / "listing.py").write_text(LISTING)
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # Ray then looks for no cloud
    options = [*BRIEF, "train.steps=1", "grpo.kl_coef=0", "placement.device=cpu", "output_dir=run", layout]
    options.append("domains.math.rewards=[listing.py:listeners]")
    command = [OFFLINE, "sh", "-c", WITH_A_NETWORK, "sh", *VLRL, "train", demo_config, *options]
    environment = os.environ | {"HOME": str(tmp_path)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    if result.returncode == 77:
        pytest.skip("cannot make a network card in a private namespace")
    assert result.returncode == 0, result.stderr
    listeners = json.loads((tmp_path / "listeners.json").read_text())
    assert listeners
    assert [(name, address) for name, address in listeners if not is_loopback(address)] == []
