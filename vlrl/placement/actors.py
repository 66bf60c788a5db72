"""What runs inside Ray's worker processes, and how calls reach it."""

import asyncio
import io
import os
import pickle
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import ray

from vlrl.config.schema import Config
from vlrl.config.sections.domains import DomainConfig
from vlrl.errors import UserError
from vlrl.placement.environment import DriverEnvironment, use_address
from vlrl.placement.local import Host
from vlrl.protocols import Handle
from vlrl.rewards import Router
from vlrl.system.futures import awaited
from vlrl.system.garbage import collect_less_often
from vlrl.system.loopback import listening_store
from vlrl.types import Outcome, Prompt, Sample


class PackedArguments(NamedTuple):
    """A call's arguments, on their way to an actor."""

    pickled: bytes
    references: list[Any]
    """The objects in Ray's store that the pickle refers to by their index."""


class Serializer:
    """Packs arguments so that a prompt, with its images, is stored once however many calls and ranks use it."""

    def __init__(self) -> None:
        self._stored: WeakKeyDictionary[Prompt, Any] = WeakKeyDictionary()

    def pack(self, arguments: Sequence[Any]) -> PackedArguments:
        references: list[Any] = []

        def refer(value: Any) -> int | None:
            if isinstance(value, Prompt):
                if value not in self._stored:
                    self._stored[value] = ray.put(value)
                references.append(self._stored[value])
            elif isinstance(value, Handle):
                references.append(value.result)
            else:
                return None
            return len(references) - 1

        class Pickler(pickle.Pickler):
            persistent_id = staticmethod(refer)

        buffer = io.BytesIO()
        Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(arguments)
        return PackedArguments(buffer.getvalue(), references)

    @staticmethod
    def unpack(message: PackedArguments) -> Sequence[Any]:
        objects = ray.get(message.references)

        class Unpickler(pickle.Unpickler):
            persistent_load = staticmethod(objects.__getitem__)

        return Unpickler(io.BytesIO(message.pickled)).load()


class Inspection(NamedTuple):
    """What a probe learned about its device."""

    address: str
    node: str
    gpu: str
    missing_paths: list[str]


class ProbeActor:
    """Looks at one reserved device before any role starts on it."""

    def inspect(self, paths: Sequence[str]) -> Inspection:
        gpu = ",".join(map(str, ray.get_gpu_ids()))
        missing = [path for path in paths if not os.path.exists(path)]
        return Inspection(ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id(), gpu, missing)

    def check(self, config: Config) -> None:
        from vlrl.placement.devices import check_compiler, check_gpu

        try:
            check_gpu(config)
            check_compiler(config, "cuda")
        except UserError as error:
            raise UserError(f"the node at {ray.util.get_node_ip_address()}: {error}") from error


class HostActor:
    """The process of one rank or one engine replica."""

    def __init__(self, environment: DriverEnvironment, gpus: str, address_variables: Sequence[str]) -> None:
        environment.enter()
        collect_less_often()
        use_address(ray.util.get_node_ip_address(), address_variables)
        # Ray cannot set this, since several roles share a GPU that it counts once.
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus
        self._host = Host()
        self._store: Any = None

    @ray.method(num_returns=2)
    def run(self, method: str, message: PackedArguments) -> tuple[Any, None]:
        """Call a method of the `Host`. The second value is the receipt, on which the driver waits."""
        return getattr(self._host, method)(*Serializer.unpack(message)), None

    def open_store(self) -> tuple[str, int]:
        address = ray.util.get_node_ip_address()
        self._store = listening_store(address)
        return address, self._store.port

    def join(self, store: tuple[str, int], rank: int, ranks: int, on_gpu: bool, timeout_seconds: float) -> None:
        import torch.distributed as dist

        timeout = timedelta(seconds=timeout_seconds)
        backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
        connected = self._store or dist.TCPStore(*store, timeout=timeout)
        dist.init_process_group(backend, store=connected, rank=rank, world_size=ranks, timeout=timeout)

    def ping(self) -> None:
        pass


class RouterActor:
    """One node's share of the reward workers."""

    def __init__(self, environment: DriverEnvironment, domains: Mapping[str, DomainConfig]) -> None:
        environment.enter()
        self._router = Router(domains)

    async def wait_ready(self) -> None:
        await asyncio.to_thread(self._router.wait_ready)

    async def score(self, domain: str, samples: Sequence[Sample]) -> tuple[Outcome, ...]:
        return await awaited(self._router.submit(domain, samples))

    async def ping(self) -> None:
        pass
