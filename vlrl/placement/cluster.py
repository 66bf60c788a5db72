"""Placement on Ray: one actor per rank or replica, on devices reserved for the whole run."""

import itertools
import logging
import os
import signal
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, cast

import ray
from ray._private import ray_constants
from ray.exceptions import GetTimeoutError, RayActorError, RayError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from vlrl.config import Config
from vlrl.errors import ProcessDied, RunError, UserError
from vlrl.placement.actors import HostActor, PackedArguments, ProbeActor, RouterActor, Serializer
from vlrl.placement.environment import DriverEnvironment
from vlrl.placement.layout import Layout, require_gpus
from vlrl.placement.local import Host, LocalWorkerGroup
from vlrl.protocols import Component, Handle, Placement, Returned, WorkerGroup
from vlrl.system.loopback import with_variables
from vlrl.system.signals import WARNING_SIGNALS, handling
from vlrl.types import Outcome, Sample

_WATCH_SECONDS = 1.0
_CLOSE_SECONDS = 5.0
_CONNECT_SECONDS = 10.0


class Device(NamedTuple):
    """One GPU, or CPU, that Ray has reserved for the run."""

    address: str
    node: str
    gpu: str
    bundle: int
    """Its index in the placement group."""


class ActorWatch:
    """Waits for calls while watching every actor, so that any death ends the wait, and is named as its cause."""

    def __init__(self) -> None:
        self.actors: dict[str, Any] = {}
        self._pings: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._checked = 0.0

    def wait(self, handles: Sequence[Any], count: int | None = None) -> list[int]:
        pending = {handle: index for index, handle in enumerate(handles)}
        done: list[int] = []
        wanted_count = len(handles) if count is None else count
        while len(done) < wanted_count:
            ready, _ = ray.wait(list(pending), timeout=_WATCH_SECONDS)
            if time.monotonic() - self._checked > _WATCH_SECONDS:
                self.raise_for_deaths()
            for handle in ready:
                try:
                    ray.get(handle)
                except RayError as error:
                    raise self.explained(error) from error
                done.append(pending.pop(handle))
        return done

    def explained(self, error: BaseException) -> BaseException:
        cause = error.cause if isinstance(error, RayTaskError) else None
        if isinstance(cause, UserError | RunError | OSError):
            return cause
        try:  # The peers of a dead rank fail first, with a broken connection.
            for _ in range(2):
                self.raise_for_deaths()
                time.sleep(_WATCH_SECONDS)
            self.raise_for_deaths()
        except RunError as death:
            return death
        return RunError(f"a worker failed: {error}")

    def raise_for_deaths(self) -> None:
        with self._lock:
            self._checked = time.monotonic()
            for name, actor in list(self.actors.items()):
                try:
                    if name in self._pings:
                        ray.get(self._pings[name], timeout=0)
                except GetTimeoutError:
                    continue  # The actor is busy. Its ping will fail if it dies meanwhile.
                except RayError as error:
                    raise ProcessDied(f"{name} died: {error}") from error
                self._pings[name] = actor.ping.remote()


def _run(actor: Any, method: Callable[..., Any], message: PackedArguments) -> Handle[Any]:
    """Start a method of an actor's `Host`."""
    result, receipt = actor.run.remote(method.__name__, message)
    return Handle(result, receipt)


class RayWorkerGroup(WorkerGroup[Component]):
    """A component in Ray actors. The driver waits on a call's receipt, and reads its result only to `fetch` it."""

    def __init__(self, actors: Sequence[Any], name: str, serializer: Serializer, watch: ActorWatch) -> None:
        self.size = len(actors)
        self._actors = actors
        self._name = name
        self._serializer = serializer
        self._watch = watch

    def submit(self, rank: int, method: Callable[..., Returned], /, *args: Any, **kwargs: Any) -> Handle[Returned]:
        message = self._serializer.pack((self._name, method.__name__, args, kwargs))
        return _run(self._actors[rank], Host.call, message)

    def wait(self, handles: Sequence[Handle[Any]], count: int | None = None) -> list[int]:
        return self._watch.wait([handle.receipt for handle in handles], count)

    def fetch(self, handles: Sequence[Handle[Returned]]) -> list[Returned]:
        self.wait(handles)
        return ray.get([handle.result for handle in handles])

    def forward(self, handles: Sequence[Handle[Returned]]) -> list[Returned]:
        self.wait(handles)
        return cast(list[Returned], list(handles))  # The serializer turns each into its result as it arrives.


class RayRouter:
    """Each domain's reward workers, spread over the run's nodes. Groups go round in proportion to the workers."""

    def __init__(self, actors: Sequence[Any], turns: dict[str, list[Any]], watch: ActorWatch) -> None:
        self._actors = actors
        self._watch = watch
        self._turns = {domain: itertools.cycle(routers) for domain, routers in turns.items()}

    def wait_ready(self) -> None:
        self._watch.wait([actor.wait_ready.remote() for actor in self._actors])

    def submit(self, domain: str, samples: Sequence[Sample]) -> Future[tuple[Outcome, ...]]:
        scored: Future[tuple[Outcome, ...]] = Future()

        def finish(call: Future[Any]) -> None:
            error = call.exception()
            if error:
                kind = ProcessDied if isinstance(error, RayActorError) else RunError
                scored.set_exception(kind(f"the reward workers of domain {domain} failed: {error}"))
            else:
                scored.set_result(call.result())

        actor = next(self._turns[domain])
        actor.score.remote(domain, samples).future().add_done_callback(finish)
        return scored


def _connect(config: Config, layout: Layout) -> None:
    """Start or join Ray, unless the caller's program has, and count its devices."""
    address = config.placement.ray_address
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_IGNORE_UNHANDLED_ERRORS", "1")  # Only the first failure is reported.
    os.environ.setdefault("RAY_worker_niceness", "0")  # At Ray's 15, any busy process starves the trainer.
    if address and not ray.is_initialized():
        _join(address)
    elif not ray.is_initialized():
        _start_local_ray(layout.device_count)
    resources = ray.cluster_resources()
    if layout.device_type == "cuda":
        require_gpus(layout, int(resources.get("GPU", 0)), "the Ray cluster")
        return
    cpu_count = int(resources.get("CPU", 0))
    if layout.device_count > cpu_count:
        raise UserError(f"this config needs {layout.device_count} CPUs, and the Ray cluster has {cpu_count}")


def _start_local_ray(cpus: int) -> None:
    """With its clustering off, as it is on a Mac, Ray takes loopback for the node's address and listens only there."""
    no_clustering = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}  # This is for Ray's own processes.
    before = ray_constants.ENABLE_RAY_CLUSTER  # This process read the variable when it imported Ray.
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        # Ray's processes inherit the ignored signals, so they can still save after a scheduler's warning.
        with with_variables(no_clustering), handling(WARNING_SIGNALS, signal.SIG_IGN):
            ray.init("local", num_cpus=cpus, include_dashboard=False, logging_level=logging.ERROR)
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


def _join(address: str) -> None:
    try:
        if address != "auto":  # Ray itself would retry for many minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError) as error:
        raise UserError(f"placement.ray_address: no Ray cluster at {address} (auto, or host:port): {error}") from error


def check_cluster(config: Config, layout: Layout) -> None:
    """Refuse a cluster that is absent or too small, taking none of its devices."""
    was_connected = ray.is_initialized()
    try:
        _connect(config, layout)
    finally:
        if not was_connected:
            ray.shutdown()


class RayPlacement(Placement):
    """Reserves the layout's devices, and starts an actor for each rank and replica."""

    def __init__(self, config: Config, layout: Layout, shared_paths: Sequence[Path]) -> None:
        self._config = config
        self._layout = layout
        self._serializer = Serializer()
        self._watch = ActorWatch()
        self._driver = Host()
        self._environment = DriverEnvironment.here()
        self._hosts: dict[str, list[Any]] = {}
        self._group: Any = None
        self._started_ray = not ray.is_initialized()
        try:
            _connect(config, layout)
            self._devices = self._reserve(shared_paths)
            self._start_hosts()
            self._connect_ranks()
        except BaseException:
            self.close()
            raise

    def router(self) -> RayRouter:
        """Start a router on each node that gets any of the reward workers."""
        one_device_per_node = list({device.node: device for device in self._devices}.values())
        actors = []
        turns: dict[str, list[Any]] = defaultdict(list)
        for index, device in enumerate(one_device_per_node):
            domains = {}
            for name, domain in self._config.domains.items():
                # The workers are dealt out to the nodes in turn.
                worker_count = len(range(index, domain.workers, len(one_device_per_node)))
                if worker_count:
                    domains[name] = domain.model_copy(update={"workers": worker_count})
            if not domains:
                continue
            label = f"the reward router on {device.address} ({device.node:.8})"
            actor = self._start(label, RouterActor, device, domains)
            actors.append(actor)
            for name, domain in domains.items():
                turns[name] += [actor] * domain.workers
        return RayRouter(actors, turns, self._watch)

    def worker_group(
        self, role: str, name: str, factory: Callable[..., Returned], /, *args: Any, **kwargs: Any
    ) -> WorkerGroup[Returned]:
        role = self._layout.guests.get(role, role)
        if role not in self._hosts:  # The client of a rollout server runs in the driver.
            self._driver.build(name, factory, args, kwargs)
            return LocalWorkerGroup(self._driver, name)
        actors = self._hosts[role]
        if name == "engine" and role == "policy":
            actors = actors[: self._config.engine_role.replicas]
        message = self._serializer.pack((name, factory, args, kwargs))
        self._watch.wait([_run(actor, Host.build, message).receipt for actor in actors])
        return RayWorkerGroup(actors, name, self._serializer, self._watch)

    def close(self) -> None:
        self._driver.close()
        hosts = [actor for actors in self._hosts.values() for actor in actors]
        if hosts:  # They get only a short time to clean up, since one may be stuck waiting for a dead peer.
            closing = [_run(actor, Host.close, self._serializer.pack(())).receipt for actor in hosts]
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
        for actor in self._watch.actors.values():
            ray.kill(actor)
        if self._group:
            remove_placement_group(self._group)
        if self._started_ray:
            ray.shutdown(wait_for_processes=True)

    def _reserve(self, shared_paths: Sequence[Path]) -> list[Device]:
        """Reserve devices, sorted by node and GPU, so that neighbouring ranks, which talk most, share a machine."""
        layout = self._layout
        kind = "GPU" if self._layout.device_type == "cuda" else "CPU"
        self._group = placement_group([{kind: 1}] * layout.device_count, strategy="PACK")
        seconds = self._config.placement.timeout_seconds
        if not self._group.wait(seconds):
            raise RunError(
                f"{layout.device_count} {kind}s were not free within placement.timeout_seconds ({seconds:g})"
            )
        probe = ray.remote(num_cpus=0, num_gpus=1 if kind == "GPU" else 0)(ProbeActor)
        actors = [probe.options(scheduling_strategy=self._on(i)).remote() for i in range(layout.device_count)]
        probes = [actor.inspect.remote([str(path) for path in shared_paths]) for actor in actors]
        self._watch.wait(probes)
        if self._config.placement.ray_address and kind == "GPU":  # A local GPU was checked before Ray started.
            self._watch.wait([actor.check.remote(self._config) for actor in actors])
        for actor in actors:
            ray.kill(actor)
        devices = []
        for bundle, inspection in enumerate(ray.get(probes)):
            if inspection.missing_paths:
                raise UserError(
                    f"the node at {inspection.address} cannot see {inspection.missing_paths[0]}. All nodes need the "
                    "run's folder, the model (for a hub name, HF_HOME) and the data cache on a shared file system, "
                    "under the same paths"
                )
            devices.append(Device(inspection.address, inspection.node, inspection.gpu, bundle))
        return sorted(devices)

    def _on(self, bundle: int) -> PlacementGroupSchedulingStrategy:
        return PlacementGroupSchedulingStrategy(self._group, bundle)

    def _start(self, name: str, kind: type, device: Device, *arguments: Any) -> Any:
        remote = ray.remote(num_cpus=0, scheduling_strategy=self._on(device.bundle))(kind)
        self._watch.actors[name] = remote.remote(self._environment, *arguments)
        return self._watch.actors[name]

    def _start_hosts(self) -> None:
        on_gpu = self._layout.device_type == "cuda"
        address_variables = self._config.engine_role.kind.address_variables
        for role, spans in self._layout.hosts.items():
            self._hosts[role] = []
            for rank, span in enumerate(spans):
                devices = [self._devices[index] for index in span]
                if len({device.node for device in devices}) > 1:
                    raise UserError(f"rollout.parallel.tensor ({len(span)}) would put one replica on two nodes")
                gpus = ",".join(device.gpu for device in devices) if on_gpu else ""
                label = f"{role} rank {rank} on {devices[0].address}"
                self._hosts[role].append(self._start(label, HostActor, devices[0], gpus, address_variables))

    def _connect_ranks(self) -> None:
        """Give each role of several ranks its own torch.distributed group. Engine replicas need none."""
        on_gpu = self._layout.device_type == "cuda"
        timeout_seconds = self._config.placement.timeout_seconds
        joining = []
        for role, actors in self._hosts.items():
            if role == "engine" or len(actors) == 1:
                continue
            store = actors[0].open_store.remote()
            for rank, actor in enumerate(actors):
                joining.append(actor.join.remote(store, rank, len(actors), on_gpu, timeout_seconds))
        self._watch.wait(joining)
