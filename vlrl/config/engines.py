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
class EngineKind:
    """One value of `rollout.engine`."""

    module: str
    """Has `check(config)`, which refuses mistakes before any model loads, and `start`, as build.py calls it."""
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
    reserves_memory: bool = False
    """Whether it takes a fixed share of each GPU. If so, it sleeps while a trainer on the same GPUs works."""
    has_gpu_routes: bool = False
    """Whether it can take weights by CUDA IPC and NCCL."""
    takes_published_weights: bool = False
    """Whether it takes weights as the model's published files lay them out, and not as transformers' modules do."""
    needs_compiler: bool = False
    """Whether it builds extensions on a GPU, whatever `train.compile` says."""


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
        reserves_memory=True,
        has_gpu_routes=True,
        takes_published_weights=True,
        needs_compiler=True,
    ),
    "vllm_server": EngineKind(
        module="vlrl.engines.vllm.client",
        runs_in="server",
        rules=_vllm_rules,
        sections=("vllm", "server"),
        reserves_memory=True,
        has_gpu_routes=True,
        takes_published_weights=True,
    ),
    "openai": EngineKind(
        module="vlrl.engines.endpoint", runs_in="server", rules=_endpoint_rules, sections=("server",), needs_model=False
    ),
}
