"""A run on one machine listens on loopback alone. The libraries that it uses listen everywhere unless told not to."""

import ipaddress
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import psutil

LOOPBACK = "127.0.0.1"


def is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"


def interface_of(address: str) -> str | None:
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return interface
    return None


def loopback_variables(has_remote_server: bool = False) -> dict[str, str]:
    """The environment under which gloo, NCCL and vLLM listen on loopback. NCCL must still reach a remote server."""
    interface = interface_of(LOOPBACK) or "lo"
    variables = {"GLOO_SOCKET_IFNAME": interface}
    if not has_remote_server:
        variables |= {"NCCL_SOCKET_IFNAME": interface, "VLLM_HOST_IP": LOOPBACK}
    return variables


@contextmanager
def with_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables within the block, for this process and those that it starts."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def listening_store(address: str) -> Any:
    """The server of a torch.distributed store. Left to itself, torch binds every interface, whatever the address."""
    import torch.distributed as dist

    server = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port = server.getsockname()[1]
    return dist.TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach())
