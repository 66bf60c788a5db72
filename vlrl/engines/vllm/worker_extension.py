"""vlrl's code inside vLLM's workers: it takes buckets of weights, and checks what the model then holds."""

import json
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from vlrl.engines.vllm.internals import workers as internals
from vlrl.engines.vllm.settings import SERVER_PID_VARIABLE, architecture


class WorkerExtension:
    """vLLM mixes this class into that of its workers."""

    def vlrl_call(self, name: str, argument_json: str) -> Any:
        """Run one of `_CALLS`. A server returns only one replica's result, so a fault must be raised to be seen."""
        result = None
        fault = None
        try:
            result = _CALLS[name](self, json.loads(argument_json))
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
        # vLLM stops reading replies at the first failure, and would take the rest for answers to its next call. So only
        # the last worker raises.
        faults = [reported for reported in internals.gather_over_replica(fault) if reported]
        if faults and internals.is_last_of_replica():
            raise RuntimeError(f"[[vlrl: {faults[0]}]]")
        return result


def _describe(worker: Any, _: None) -> dict[str, Any]:
    model = worker.model_config
    return {
        "model": model.model,
        "architecture": architecture(Path(model.model)),
        "dtype": str(model.dtype).removeprefix("torch."),
        "max_model_len": model.max_model_len,
    }


def _begin(worker: Any, _: None) -> None:
    internals.begin_update(worker)


def _finish(worker: Any, checksums: Mapping[str, int]) -> None:
    internals.finish_update(worker)
    _verify(worker, checksums)


def _verify(worker: Any, checksums: Mapping[str, int]) -> None:
    """Require every tensor that vLLM computes with to add up to the sender's, over its fused parts and its shards."""
    held = internals.HeldWeights(worker)
    expected: Counter[str] = Counter()
    for name, checksum in checksums.items():
        if not held.leaves_out(name):
            expected[held.name_in_vllm(name)] += checksum

    own_shard = {name: held.checksum(name) for name in expected}
    replica_shards = internals.gather_over_replica(own_shard)
    expert_shards = []
    if any(internals.is_experts_weight(name) for name in expected):
        expert_shards = internals.gather_over_expert_shards(own_shard)

    for name, checksum in expected.items():
        shards = expert_shards if internals.is_experts_weight(name) else replica_shards
        by_shard = [shard[name] for shard in shards]
        if None in by_shard:
            continue  # vLLM has quantised this weight.
        matches_if_split = sum(by_shard) == checksum
        matches_if_replicated = set(by_shard) == {checksum}
        if not matches_if_split and not matches_if_replicated:
            raise ValueError(f"the checksum of {name} differs")


def _exit_with(server: psutil.Process) -> None:
    """The workers of a server that was killed would keep its GPUs. vLLM's other processes end with its workers."""
    with suppress(psutil.NoSuchProcess):
        while server.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    os._exit(1)


_CALLS: dict[str, Callable[[Any, Any], Any]] = {
    "describe": _describe,
    "begin": _begin,
    "receive": internals.receive_bucket,
    "finish": _finish,
    "verify": _verify,
}

# vLLM imports this module in each worker before it loads the model.
internals.prepare_worker()
if SERVER_PID_VARIABLE in os.environ:
    _server = psutil.Process(int(os.environ[SERVER_PID_VARIABLE]))
    threading.Thread(target=_exit_with, args=(_server,), daemon=True).start()
