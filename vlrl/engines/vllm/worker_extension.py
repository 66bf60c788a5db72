"""vlrl's code inside vLLM's workers: it takes buckets of weights, and checks what the model then holds."""

import json
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import load_file
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import QKVParallelLinear, UnquantizedLinearMethod
from vllm.platforms import current_platform

from vlrl.engines.vllm.settings import SERVER_PID_VARIABLE, TRANSFER_BACKEND, architecture
from vlrl.protocols import BucketHandle, NcclGroup
from vlrl.weights.checksums import checksum
from vlrl.weights.gpu_routes import open_shared

_FUSED_IN_VLLM = {
    r"\.[qkv]_proj\.": ".qkv_proj.",
    r"\.(gate|up)_proj\.": ".gate_up_proj.",
    r"\.in_proj_(qkv|z)\.": ".in_proj_qkvz.",
    r"\.in_proj_[ab]\.": ".in_proj_ba.",
    r"\.experts\.gate_up_proj$": ".experts.routed_experts.w13_weight",
    r"\.experts\.down_proj$": ".experts.routed_experts.w2_weight",
}


class Receiver(NCCLWeightTransferEngine):
    """vLLM's NCCL receiver, whose way to start and finish an update serves every route in every release."""

    _labels: set[str] | None = None  # the buckets of the update that is open
    _group: NcclGroup | None = None

    def start_weight_update(self) -> None:
        if self._labels is not None:  # a failed update left layers half loaded
            with suppress(RuntimeError):
                self.finish_weight_update()
        super().start_weight_update()
        self._labels = set()

    def update_weights(self, bucket_handle: BucketHandle) -> None:
        assert self._labels is not None
        if bucket_handle["label"] in self._labels:
            return  # a retried request; loading part of a fused matrix twice would corrupt it
        if "path" in bucket_handle:
            if not Path(bucket_handle["path"]).is_file():
                raise FileNotFoundError(f"cannot see {bucket_handle['path']}; weight files need a shared file system")
            self.model.load_weights(load_file(bucket_handle["path"]).items())
        elif "handles" in bucket_handle:
            self.model.load_weights(open_shared(bucket_handle, self.device))
        else:
            if bucket_handle["group"] != self._group:  # the first bucket from this trainer
                self.shutdown()
                self.init_transfer_engine(self.parse_init_info(bucket_handle["group"]))
                self._group = bucket_handle["group"]
            super().update_weights(bucket_handle["layout"])
        self._labels.add(bucket_handle["label"])

    def finish_weight_update(self) -> None:
        self._labels = None
        super().finish_weight_update()


class WorkerExtension:
    """Mixed into vLLM's worker class."""

    def vlrl_call(self, name: str, argument_json: str) -> Any:
        """One of `_CALLS`, from `collective_rpc`. Of a server's replicas only one answers, so a fault must raise."""
        result = None
        fault = None
        try:
            result = _CALLS[name](self, json.loads(argument_json))
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
        # vLLM stops reading replies at the first failure, and would take the rest for answers to its next call.
        faults = [found for found in _from_all_shards(fault) if found]
        if faults and get_tp_group().is_last_rank:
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
    with suppress(RuntimeError):  # raises unless a trainer died within an update
        worker.finish_weight_update()
    worker.start_weight_update()


def _finish(worker: Any, checksums: Mapping[str, int]) -> None:
    if worker.weight_transfer_engine._labels is not None:  # not a retried request
        worker.finish_weight_update()
    _verify(worker, checksums)


def _verify(worker: Any, checksums: Mapping[str, int]) -> None:
    """Every tensor that vLLM computes with must add up to the sender's, over its fused parts and its shards."""
    model = worker.get_model()
    places = {  # of each weight: its layer, and its name there
        f"{prefix}.{name}": (layer, name)
        for prefix, layer in model.named_modules(remove_duplicate=False)
        for name, _ in layer.named_parameters(recurse=False, remove_duplicate=False)
    }
    expected: Counter[str] = Counter()
    for name, value in checksums.items():
        vllm_name = next((vllm_name for vllm_name in _names_in_vllm(model, name) if vllm_name in places), None)
        if vllm_name is None:
            raise ValueError(f"vLLM's model has no {name}")
        expected[vllm_name] += value
    shards = _from_all_shards({name: _held_checksum(*places[name], worker.model_config.dtype) for name in expected})
    for name, value in expected.items():
        held = [shard[name] for shard in shards]
        if None not in held and sum(held) != value and set(held) != {value}:  # neither split nor replicated
            raise ValueError(f"the checksum of {name} differs")


def _names_in_vllm(model: Any, name: str) -> Iterator[str]:
    mapper = getattr(model, "hf_to_vllm_mapper", None)
    for mapped in mapper.apply_list([name]) if mapper else [name]:
        yield mapped
        yield from (re.sub(part, whole, mapped) for part, whole in _FUSED_IN_VLLM.items())


def _held_checksum(layer: Any, name: str, dtype: torch.dtype) -> int | None:
    """None for a weight that vLLM has quantised."""
    weight: Tensor = getattr(layer, name)
    if weight.is_meta:
        return 0  # within an update that was cut short
    if not weight.numel():
        return layer.vlrl_packed_checksum
    if weight.dtype not in (dtype, torch.float32):  # vLLM widens a few small tensors, which loses nothing
        return None
    if isinstance(layer, QKVParallelLinear) and layer.tp_rank % layer.num_kv_head_replicas:
        weight = weight[: layer.num_heads * layer.head_size]  # another shard counts these keys and values
    return checksum(weight.to(dtype))


def _from_all_shards(value: Any) -> list[Any]:
    group = get_tp_group()
    gathered = [value] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(gathered, value, group=group.cpu_group)
    return gathered


def _checksum_before_packing(method: Any, layer: Any) -> None:
    layer.vlrl_packed_checksum = _held_checksum(layer, "weight", layer.weight.dtype)
    _pack(method, layer)


def _pack_experts_every_time(method: Any, layer: Any) -> None:
    """vLLM packs them for its CPU kernels only as it starts, and after a sync would compute with them unpacked."""
    synced = method.moe_kernel is not None
    _prepare_experts(method, layer)
    if synced:
        method.moe_kernel.fused_experts.process_weights_after_loading(layer)


def _exit_with(server: psutil.Process) -> None:
    """The workers of a server that was killed would keep its GPUs. vLLM's other processes end with them."""
    with suppress(psutil.NoSuchProcess):
        while server.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    os._exit(1)


_CALLS: dict[str, Callable[[Any, Any], Any]] = {
    "describe": _describe,
    "begin": _begin,
    "receive": lambda worker, bucket_handle: worker.update_weights(bucket_handle),
    "finish": _finish,
    "verify": _verify,
}
WeightTransferEngineFactory.register_engine(TRANSFER_BACKEND, Receiver)
_prepare_experts = UnquantizedFusedMoEMethod.process_weights_after_loading
_pack = UnquantizedLinearMethod.process_weights_after_loading
if current_platform.is_cpu():  # there, vLLM packs each matrix for its kernels and keeps no readable copy
    UnquantizedLinearMethod.process_weights_after_loading = _checksum_before_packing
    UnquantizedFusedMoEMethod.process_weights_after_loading = _pack_experts_every_time
if server_pid := os.environ.get(SERVER_PID_VARIABLE):
    threading.Thread(target=_exit_with, args=(psutil.Process(int(server_pid)),), daemon=True).start()
