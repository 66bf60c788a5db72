"""Which role runs on which device, and whether that can work, found before anything is loaded."""

from dataclasses import dataclass

import psutil
import torch

from vlrl.config.roles import ModelRole
from vlrl.config.schema import Config
from vlrl.config.sections.training import Parallel
from vlrl.errors import UserError, require_division
from vlrl.models.family import Family
from vlrl.placement.devices import check_compiler, check_gpu, has_gpu
from vlrl.system.tables import table_lines

_CPU_PROCESS_BYTES = 800 << 20  # Importing torch and transformers takes this much, before any model.


@dataclass(frozen=True)
class Layout:
    """The devices of each role: policy, reference and engine."""

    device_type: str
    hosts: dict[str, list[range]]
    """For each role that has processes of its own, the devices of each process."""
    guests: dict[str, str]
    """For each other role, the role in whose processes it lives."""
    uses_ray: bool

    @property
    def device_count(self) -> int:
        return _device_count(self.hosts)

    def describe(self) -> str:
        rows = []
        for role, hosts in self.hosts.items():
            first = hosts[0].start
            last = hosts[-1].stop - 1
            devices = f"{self.device_type} {first}-{last}" if last > first else f"{self.device_type} {first}"
            rows.append(["", role, f"{devices}: {len(hosts)} process(es) with {len(hosts[0])} device(s) each"])
        rows += [["", role, f"inside the {host}"] for role, host in self.guests.items()]
        where = "on Ray" if self.uses_ray else "in one process"
        return "\n".join([f"Placement ({where}):", *table_lines(rows, "<")])


def plan_layout(config: Config, trains: bool) -> Layout:
    hosts: dict[str, list[range]] = {}
    guests: dict[str, str] = {}
    policy = config.policy_role
    reference = config.reference_role
    engine = config.engine_role
    if trains:
        hosts["policy"] = _spans(0, policy.ranks)

    if trains and (config.uses_reference or config.grpo.distill):
        if not config.reference.colocate:
            hosts["reference"] = _spans(policy.ranks, reference.ranks)
        elif _can_share_processes(policy, reference):
            guests["reference"] = "policy"
        else:
            hosts["reference"] = _spans(0, reference.ranks)

    if engine.kind.runs_in != "server" and (config.generates or not trains):
        beside_trainer = trains and engine.on_trainer_devices
        if beside_trainer and engine.device_count > policy.ranks:
            raise UserError(
                f"rollout.replicas x rollout.parallel.tensor = {engine.replicas} x {engine.devices_per_replica} = "
                f"{engine.device_count} devices, but colocation has train.ranks = {policy.ranks}; lower them or set "
                "rollout.colocate: false"
            )
        if beside_trainer and (engine.in_trainer_process or policy.ranks == 1):
            guests["engine"] = "policy"
        else:
            first_device = 0 if engine.on_trainer_devices else _device_count(hosts)
            hosts["engine"] = _spans(first_device, engine.replicas, engine.devices_per_replica)

    processes = _process_count(hosts)
    uses_ray = processes > 1 or bool(processes and config.placement.ray_address)
    device_type = config.placement.device
    if device_type == "auto":
        wants_gpus = _device_count(hosts) > 1 or config.placement.ray_address or has_gpu()
        device_type = "cuda" if wants_gpus else "cpu"
    return Layout(device_type, hosts, guests, uses_ray)


def _can_share_processes(policy: ModelRole, reference: ModelRole) -> bool:
    """Megatron's parallel state is global, so a process can hold only one Megatron layout."""
    if policy.ranks != reference.ranks:
        return False
    if policy.backend == reference.backend == "megatron":
        return policy.parallel.model_dump(exclude={"sequence"}) == reference.parallel.model_dump(exclude={"sequence"})
    return True


def check_devices(config: Config, layout: Layout) -> None:
    """Refuse a layout that this machine cannot run. A cluster is checked when it is joined."""
    if config.placement.ray_address or not layout.device_count:
        return
    if layout.device_type == "cuda":
        if has_gpu():
            check_gpu(config)
        require_gpus(layout, torch.cuda.device_count(), "this machine")
    check_compiler(config, layout.device_type)
    processes = _process_count(layout.hosts)
    memory_bytes = psutil.virtual_memory().total
    if layout.device_type == "cpu" and processes * _CPU_PROCESS_BYTES > memory_bytes:
        raise UserError(
            f"this layout needs {processes} CPU processes x {_CPU_PROCESS_BYTES / 2**30:.1f} GiB, and this "
            f"machine has {memory_bytes / 2**30:.0f} GiB; rehearse it with fewer train.ranks"
        )


def require_gpus(layout: Layout, available: int, where: str) -> None:
    if layout.device_count > available:
        by_first_device: dict[int, str] = {}  # Of the roles that share their devices, only the first is counted.
        for role, spans in layout.hosts.items():
            device_count = sum(len(span) for span in spans)
            by_first_device.setdefault(spans[0].start, f"{device_count} for the {role}")
        terms = " + ".join(by_first_device[first] for first in sorted(by_first_device))
        raise UserError(
            f"this config needs {layout.device_count} GPU(s) ({terms}), and {where} has {available}. Lower train.ranks "
            "or rollout.replicas, join a cluster with placement.ray_address, or rehearse with placement.device: cpu"
        )


def check_backends_fit(config: Config, family: Family) -> None:
    """Refuse a training backend that lacks the model, and a layout that does not divide it."""
    if config.train.backend == "megatron":
        _check_megatron("train", config.train.parallel, family)
    if "reference" in config.frozen_models:
        check_frozen_model_fits(config, family)


def check_frozen_model_fits(config: Config, family: Family) -> None:
    if config.reference_role.backend == "megatron":
        _check_megatron("reference", config.reference_role.parallel, family)


def _check_megatron(key: str, parallel: Parallel, family: Family) -> None:
    text = family.text
    if not family.runs_on_megatron:
        raise UserError(f"{key}.backend: megatron does not run {family.config.model_type} models; use torch")
    if text.rope_parameters["rope_type"] not in ("default", "mrope") or getattr(text, "attention_bias", False):
        raise UserError(f"{key}.backend: megatron does not run models with scaled RoPE or attention_bias; use torch")
    for name, parts, what, count in (
        ("tensor", parallel.tensor, "attention heads", text.num_attention_heads),
        ("tensor", parallel.tensor, "key-value heads", text.num_key_value_heads),
        ("tensor", parallel.tensor, "MLP columns", text.intermediate_size),
        ("pipeline", parallel.pipeline, "layers", text.num_hidden_layers),
    ):
        require_division(f"{key}.parallel.{name}", parts, what, count)


def _process_count(hosts: dict[str, list[range]]) -> int:
    return sum(len(spans) for spans in hosts.values())


def _spans(first: int, count: int, width: int = 1) -> list[range]:
    """The devices of `count` processes that have `width` devices each, from the device `first` on."""
    return [range(first + i * width, first + (i + 1) * width) for i in range(count)]


def _device_count(hosts: dict[str, list[range]]) -> int:
    return max((spans[-1].stop for spans in hosts.values()), default=0)
