"""What a worker on any machine takes over from the driver, and what it must find out for itself."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from vlrl.config import Config
from vlrl.system.loopback import interface_of, is_loopback, loopback_variables

# These describe one machine, one shell or one process, and would be wrong on another.
_LOCAL_VARIABLES = re.compile(
    r"_|HOME|HOST(NAME)?|USER|LOGNAME|SHELL|SHLVL|(OLD)?PWD|PATH|TMP(DIR)?|TEMP|DISPLAY|CC|CXX|VIRTUAL_ENV"
    r"|PYTHON(PATH|HOME)|CUDA_(HOME|PATH)|.*_VISIBLE_DEVICES|.*_NUM_THREADS|VLLM_HOST_IP"
    r"|(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)"
    r"|(LD|DYLD|RAY|SLURMD?|PMIX?|OMPI|SSH|XDG|DBUS|CONDA|KUBERNETES|POD|NVIDIA|BASH)_.*"
)
_NETWORK_VARIABLES = re.compile(r".*_SOCKET_IFNAME|NCCL_IB_HCA")  # A node that sets these keeps its own.


@dataclass(frozen=True)
class DriverEnvironment:
    """The driver's working directory, import path and environment variables, for workers to adopt."""

    folder: str
    module_path: list[str]
    environment: dict[str, str] = field(repr=False)  # It may hold secrets.

    @classmethod
    def here(cls) -> "DriverEnvironment":
        environment = {name: value for name, value in os.environ.items() if not _LOCAL_VARIABLES.fullmatch(name)}
        return cls(os.getcwd(), [os.path.abspath(entry) for entry in sys.path], environment)

    def enter(self) -> None:
        """Adopt them. Call it before importing torch or transformers, which read the environment once."""
        os.dup2(2, 1)  # Ray would print a worker's output among the driver's results.
        if os.path.isdir(self.folder):
            os.chdir(self.folder)
        sys.path += [entry for entry in self.module_path if entry not in sys.path]
        for name, value in self.environment.items():
            if name not in os.environ or not _NETWORK_VARIABLES.fullmatch(name):
                os.environ[name] = value


def network_variables(config: Config) -> dict[str, str]:
    """The variables that keep a run on one machine off the network. A cluster's nodes keep their own."""
    ray = sys.modules.get("ray")
    if config.placement.ray_address or (ray and ray.is_initialized()):
        return {}
    uses_server = config.engine_role.kind.runs_in == "server"
    has_remote_server = uses_server and not is_loopback(urlsplit(config.rollout.server.url).hostname)
    return loopback_variables(has_remote_server)


def use_address(address: str, engine_variables: Sequence[str]) -> None:
    """Listen where Ray reaches this node. Gloo would go by the hostname, which often resolves to loopback."""
    interface = interface_of(address)
    if interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    for name in engine_variables:
        os.environ.setdefault(name, address)
