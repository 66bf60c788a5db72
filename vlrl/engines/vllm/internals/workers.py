"""Inside vLLM's workers: loading new weights, and reading back those that it holds."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from vllm.distributed import get_ep_group, get_tp_group
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import QKVParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.platforms import current_platform

from vlrl.engines.vllm.settings import TRANSFER_BACKEND
from vlrl.protocols import BucketHandle, NcclGroup
from vlrl.weights.checksums import checksum
from vlrl.weights.gpu_routes import open_shared

_LATE_TOWER_PART = re.compile(r"vision_model\.(encoder\.layers\.[1-9]\d*|post_layernorm|head)\.")
# Patterns for parts of transformers' weight names, and what they become in the tensors that vLLM fuses them into.
_FUSED_IN_VLLM = {
    r"\.[qkv]_proj\.": ".qkv_proj.",
    r"\.(gate|up)_proj\.": ".gate_up_proj.",
    r"\.in_proj_(qkv|z)\.": ".in_proj_qkvz.",
    r"\.in_proj_[ab]\.": ".in_proj_ba.",
    r"\.experts\.gate_up_proj$": ".experts.routed_experts.w13_weight",
    r"\.experts\.down_proj$": ".experts.routed_experts.w2_weight",
}


class Receiver(NCCLWeightTransferEngine):
    """Takes buckets of weights by any route. It extends vLLM's NCCL receiver, which opens and closes an update."""

    _received_labels: set[str] | None = None  # It is None between updates.
    _group: NcclGroup | None = None

    @property
    def is_updating(self) -> bool:
        return self._received_labels is not None

    def start_weight_update(self) -> None:
        if self.is_updating:  # A failed update has left layers half loaded.
            with suppress(RuntimeError):
                self.finish_weight_update()
        super().start_weight_update()
        self._received_labels = set()

    def update_weights(self, bucket_handle: BucketHandle) -> None:
        assert self._received_labels is not None
        if bucket_handle["label"] in self._received_labels:
            return  # The request was retried, and loading part of a fused matrix twice would corrupt it.
        if "path" in bucket_handle:
            self._load_file(bucket_handle["path"])
        elif "handles" in bucket_handle:
            self.model.load_weights(open_shared(bucket_handle, self.device))
        else:
            self._join(bucket_handle["group"])
            super().update_weights(bucket_handle["layout"])
        self._received_labels.add(bucket_handle["label"])

    def finish_weight_update(self) -> None:
        self._received_labels = None
        super().finish_weight_update()

    def _load_file(self, path: str) -> None:
        if not Path(path).is_file():
            raise FileNotFoundError(f"cannot see {path}; weight files need a shared file system")
        self.model.load_weights(load_file(path).items())

    def _join(self, group: NcclGroup) -> None:
        """Join a trainer's NCCL group at its first bucket, and leave that of the trainer before it."""
        if group != self._group:
            self.shutdown()
            self.init_transfer_engine(self.parse_init_info(group))
            self._group = group


def begin_update(worker: Any) -> None:
    with suppress(RuntimeError):  # No update is open, unless a trainer died within one.
        worker.finish_weight_update()
    worker.start_weight_update()


def receive_bucket(worker: Any, bucket_handle: BucketHandle) -> None:
    worker.update_weights(bucket_handle)


def finish_update(worker: Any) -> None:
    if worker.weight_transfer_engine.is_updating:  # A retried request finds the update closed.
        worker.finish_weight_update()


class HeldWeights:
    """The weights of one worker's model, under vLLM's names for them."""

    def __init__(self, worker: Any) -> None:
        self._model = worker.get_model()
        self._dtype = worker.model_config.dtype
        self._layer_and_attribute: dict[str, tuple[Any, str]] = {}
        for prefix, layer in self._model.named_modules(remove_duplicate=False):
            for attribute, _ in layer.named_parameters(recurse=False, remove_duplicate=False):
                self._layer_and_attribute[f"{prefix}.{attribute}".removeprefix(".")] = layer, attribute

    def leaves_out(self, name: str) -> bool:
        """vLLM does not build the parts of a CLIP or SigLIP tower that come after the layer whose output is used."""
        late_part = _LATE_TOWER_PART.search(name)
        if not late_part or not any("vision_model." in own_name for own_name in self._layer_and_attribute):
            return False
        return not any(late_part[0] in own_name for own_name in self._layer_and_attribute)

    def name_in_vllm(self, name: str) -> str:
        """The name of the tensor that holds transformers' weight `name`, alone or fused with others."""
        for candidate in self._possible_names(name):
            if candidate in self._layer_and_attribute:
                return candidate
        raise ValueError(f"vLLM's model has no {name}")

    def checksum(self, vllm_name: str) -> int | None:
        """The checksum of this worker's shard, or None if vLLM has quantised the weight."""
        layer, attribute = self._layer_and_attribute[vllm_name]
        return _shard_checksum(layer, attribute, self._dtype)

    def _possible_names(self, name: str) -> Iterator[str]:
        mapper = getattr(self._model, "hf_to_vllm_mapper", None)
        mapped_names = mapper.apply_list([name]) if mapper else [name]
        for mapped in mapped_names:
            yield mapped
            for pattern, fused in _FUSED_IN_VLLM.items():
                yield re.sub(pattern, fused, mapped)


def _shard_checksum(layer: Any, attribute: str, dtype: torch.dtype) -> int | None:
    weight: Tensor = getattr(layer, attribute)
    if weight.is_meta:
        return 0  # An update was cut short.
    if not weight.numel():
        return layer.vlrl_packed_checksum
    if weight.dtype not in (dtype, torch.float32):  # vLLM widens a few small tensors, which loses nothing.
        return None
    if isinstance(layer, QKVParallelLinear) and layer.tp_rank % layer.num_kv_head_replicas:
        weight = weight[: layer.num_heads * layer.head_size]  # Another shard counts these keys and values.
    return checksum(weight.to(dtype))


def is_experts_weight(vllm_name: str) -> bool:
    return ".routed_experts." in vllm_name


def gather_over_replica(value: Any) -> list[Any]:
    """The value from each of this replica's tensor-parallel workers."""
    return _gather(value, get_tp_group())


def gather_over_expert_shards(value: Any) -> list[Any]:
    """The value from each worker that holds a part of the experts. A server splits them over its replicas too."""
    return _gather(value, get_ep_group())


def is_last_of_replica() -> bool:
    return get_tp_group().is_last_rank


def _gather(value: Any, group: Any) -> list[Any]:
    gathered = [value] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(gathered, value, group=group.cpu_group)
    return gathered


def prepare_worker() -> None:
    """Register the receiver, and mend vLLM in this process. This must run before the model is loaded."""
    WeightTransferEngineFactory.register_engine(TRANSFER_BACKEND, Receiver)
    _keep_buffers_when_loading_nothing()
    if current_platform.is_cpu():
        _take_checksums_before_packing()
        _pack_experts_after_every_sync()
        _add_collectives_for_shared_experts()


def _keep_buffers_when_loading_nothing() -> None:
    """`load_format: dummy` fills the model's buffers with noise too, such as the mean and deviation of the pixels.

    A sync replaces only weights, so the model would see every image wrongly for the whole run.
    """
    fill_with_noise = DummyModelLoader.load_weights

    def load_weights(loader: Any, model: Any, model_config: Any) -> None:
        originals = [(buffer, buffer.clone()) for buffer in model.buffers()]
        fill_with_noise(loader, model, model_config)
        for buffer, original in originals:
            buffer.copy_(original)

    DummyModelLoader.load_weights = load_weights


def _take_checksums_before_packing() -> None:
    """On a CPU, vLLM packs each matrix for its kernels, and keeps no copy that could be read."""
    pack = UnquantizedLinearMethod.process_weights_after_loading

    def checksum_and_pack(method: Any, layer: Any) -> None:
        layer.vlrl_packed_checksum = _shard_checksum(layer, "weight", layer.weight.dtype)
        pack(method, layer)

    UnquantizedLinearMethod.process_weights_after_loading = checksum_and_pack


def _pack_experts_after_every_sync() -> None:
    """vLLM packs experts for its CPU kernels only as it starts, and after a sync would compute with them unpacked."""
    prepare = UnquantizedFusedMoEMethod.process_weights_after_loading

    def prepare_and_pack(method: Any, layer: Any) -> None:
        has_started = method.moe_kernel is not None
        prepare(method, layer)
        if has_started:
            method.moe_kernel.fused_experts.process_weights_after_loading(layer)

    UnquantizedFusedMoEMethod.process_weights_after_loading = prepare_and_pack


def _add_collectives_for_shared_experts() -> None:
    """A server's replicas pass tokens to each other's experts, with two collectives that vLLM lacks on a CPU."""

    def add_up(communicator: Any, rows: Tensor) -> Tensor:
        torch.distributed.all_reduce(rows, group=communicator.cpu_group)
        return rows

    def all_gatherv(communicator: Any, tensors: list[Tensor], dim: int, sizes: list[int]) -> list[Tensor]:
        gathered = []
        for tensor in tensors:
            all_rows = tensor.new_zeros(sum(sizes), *tensor.shape[1:])
            all_rows.split(sizes)[communicator.rank_in_group].copy_(tensor)
            gathered.append(add_up(communicator, all_rows))
        return gathered

    def reduce_scatterv(communicator: Any, tensor: Tensor, dim: int, sizes: list[int]) -> Tensor:
        return add_up(communicator, tensor.clone()).split(sizes)[communicator.rank_in_group]

    CpuCommunicator.all_gatherv = all_gatherv
    CpuCommunicator.reduce_scatterv = reduce_scatterv
