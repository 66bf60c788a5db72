"""The registry of engines: what each needs, and what it can do. Other code asks these facts, never an engine's name."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from vlrl.config.sections.rollout import EngineName, RolloutConfig

# Checks the `rollout` section, given the run's longest sequence in tokens, and yields a message for each problem.
Rules = Callable[[RolloutConfig, int], Iterator[str]]

# The arguments that `rollout.vllm.args` may not change, each with the key that does change it.
_RESERVED_VLLM_ARGUMENTS = {
    "model": "model.path",
    "dtype": "model.dtype",
    "max_model_len": "rollout.vllm.max_model_len",
    "tensor_parallel_size": "rollout.parallel.tensor",
    "pipeline_parallel_size": "rollout.parallel.tensor",
    "data_parallel_size": "rollout.replicas",
    "weight_transfer_config": "rollout.weight_transfer",
    "logprobs_mode": None,
    "worker_extension_cls": None,
}


@dataclass(frozen=True, kw_only=True)
class Reservation:
    """The memory of an engine that takes a fixed share of each GPU, and sleeps while a trainer there works."""

    share_of_gpu: float
    longest_tokens: int | None
    """The length of the one sequence that its KV cache must at least hold. None is the run's longest."""
    workspace_bytes: int
    """What it needs within its share besides weights, activations and the KV cache."""
    asleep_bytes: int
    """What stays on the GPU while it sleeps."""
    parks_weights: bool
    """Whether its weights wait in host RAM while it sleeps. If not, it discards them."""
    process_count: int
    """How many processes one replica starts."""


@dataclass(frozen=True, kw_only=True)
class EngineKind:
    """One value of `rollout.engine`."""

    module: str
    """Has `check`, `start` and, if it needs a model, `check_model`, as build.py calls them."""
    runs_in: Literal["trainer", "child", "server"]
    """The process of whoever starts it, a child process of its own, or a server that the user starts."""
    rules: Rules
    sections: tuple[str, ...] = ()
    """The sections under `rollout` that it reads. A key in another engine's section gets a warning."""
    extra: str | None = None
    """The optional package that it needs on this machine."""
    needs_model: bool = True
    """Whether it continues token ids, which takes the model's files. If not, it takes messages, and cannot train."""
    reads_model_folder: bool = False
    """Whether it loads the weights with its own code, so that an adapter must be merged on disk first."""
    reservation: Callable[[RolloutConfig], Reservation] | None = None
    """Describes its memory, if it takes a fixed share of each GPU and not just what it needs."""
    has_gpu_routes: bool = False
    """Whether it can take weights by CUDA IPC and NCCL."""
    takes_published_weights: bool = False
    """Whether it takes weights as the model's published files lay them out, and not as transformers' modules do."""
    needs_compiler: bool = False
    """Whether it builds extensions on a GPU, whatever `train.compile` says."""
    address_variables: tuple[str, ...] = ()
    """The environment variables that tell it the address at which a cluster reaches its node."""


def _embedded_rules(rollout: RolloutConfig, _sequence_tokens: int) -> Iterator[str]:
    if rollout.parallel.tensor > 1:
        yield "rollout.parallel.tensor above 1 needs rollout.engine: vllm or vllm_server"
    if rollout.weight_transfer in ("ipc", "nccl"):
        yield f"rollout.weight_transfer: {rollout.weight_transfer} needs vLLM; the embedded engine takes auto or files"


def _vllm_rules(rollout: RolloutConfig, sequence_tokens: int) -> Iterator[str]:
    for written in rollout.vllm.args:
        name = written.replace("-", "_")
        if name in _RESERVED_VLLM_ARGUMENTS:
            key = _RESERVED_VLLM_ARGUMENTS[name]
            fix = f"set {key} instead" if key else "remove it"
            yield f"rollout.vllm.args.{written}: vlrl sets this argument; {fix}"
    length = rollout.vllm.max_model_len
    if length and length < sequence_tokens:
        yield (
            f"rollout.vllm.max_model_len ({length}) is below data.max_prompt_tokens + max_completion_tokens; "
            f"raise it to {sequence_tokens} or leave it null"
        )


def _vllm_reservation(rollout: RolloutConfig) -> Reservation:
    shards = rollout.parallel.tensor
    worker_count = shards if shards > 1 else 0  # A single worker lives in the core's process.
    return Reservation(
        share_of_gpu=rollout.vllm.gpu_memory_utilization,
        longest_tokens=rollout.vllm.max_model_len,
        workspace_bytes=1 << 30,  # This is for its CUDA graphs and its sampler.
        asleep_bytes=1 << 30,  # Its CUDA context and graphs stay.
        parks_weights=rollout.vllm.sleep_level == 1,
        process_count=2 + worker_count,  # It has a front end and a core.
    )


def _endpoint_rules(rollout: RolloutConfig, _sequence_tokens: int) -> Iterator[str]:
    if "url" not in rollout.server.model_fields_set:
        yield "rollout.server.url: give the endpoint's base URL, such as http://127.0.0.1:8001/v1"


ENGINES: dict[EngineName, EngineKind] = {
    "embedded": EngineKind(module="vlrl.engines.embedded.engine", runs_in="trainer", rules=_embedded_rules),
    "vllm": EngineKind(
        module="vlrl.engines.vllm.engine",
        runs_in="child",
        rules=_vllm_rules,
        sections=("vllm",),
        extra="vllm",
        reads_model_folder=True,
        reservation=_vllm_reservation,
        has_gpu_routes=True,
        takes_published_weights=True,
        needs_compiler=True,
        address_variables=("VLLM_HOST_IP",),  # Without it, vLLM goes by the default route, which a cluster may lack.
    ),
    "vllm_server": EngineKind(
        module="vlrl.engines.vllm.client",
        runs_in="server",
        rules=_vllm_rules,
        sections=("vllm", "server"),
        reservation=_vllm_reservation,
        has_gpu_routes=True,
        takes_published_weights=True,
    ),
    "openai": EngineKind(
        module="vlrl.engines.endpoint", runs_in="server", rules=_endpoint_rules, sections=("server",), needs_model=False
    ),
}
