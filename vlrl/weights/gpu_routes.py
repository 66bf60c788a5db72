"""The two routes on which weights never leave the GPUs. Their handles are JSON, so nothing is unpickled."""

import logging
import math
import os
import socket
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from vlrl.errors import RunError, UserError
from vlrl.protocols import BucketHandle, BucketLayout, NcclGroup
from vlrl.system.allocator import without_expandable_segments

log = logging.getLogger("vlrl")
# The handle begins at this argument of rebuild_cuda_tensor. Those before it describe the tensor and its device.
_FIRST_HANDLE_FIELD = 7


def _layout(bucket: Mapping[str, Tensor]) -> BucketLayout:
    return {
        "names": list(bucket),
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()],
        "shapes": [list(tensor.shape) for tensor in bucket.values()],
    }


def _gpu_id(device: torch.device) -> str:
    """Name a GPU by its UUID, since processes number the same GPU differently."""
    return str(torch.cuda.get_device_properties(device).uuid)


def flatten(bucket: Mapping[str, Tensor]) -> tuple[Tensor, BucketLayout]:
    """Copy a bucket into one run of bytes, so that one handle shares it and the trainer's tensors stay private."""
    as_bytes = [tensor.reshape(-1).view(torch.uint8) for tensor in bucket.values()]
    return torch.cat(as_bytes), _layout(bucket)


def unflatten(flat: Tensor, layout: BucketLayout) -> Iterator[tuple[str, Tensor]]:
    """Yield copies, since vLLM keeps the first parts of a fused matrix until a later bucket brings the rest."""
    start = 0
    for name, dtype_name, shape in zip(layout["names"], layout["dtype_names"], layout["shapes"], strict=True):
        dtype = getattr(torch, dtype_name)
        end = start + math.prod(shape) * dtype.itemsize
        yield name, flat[start:end].clone().view(dtype).view(shape)
        start = end


class IpcSender:
    """Shares each bucket with the one vLLM worker on this rank's GPU."""

    def __init__(self) -> None:
        self._shared: Tensor | None = None

    def send(self, bucket: Mapping[str, Tensor]) -> BucketHandle:
        with without_expandable_segments():
            self._shared, layout = flatten(bucket)
        torch.cuda.synchronize()
        _, rebuild_arguments = reduce_tensor(self._shared)
        fields = rebuild_arguments[_FIRST_HANDLE_FIELD:]
        handle = [field.hex() if isinstance(field, bytes) else field for field in fields]
        return {"layout": layout, "bytes": len(self._shared), "handles": {_gpu_id(self._shared.device): handle}}

    def settle(self) -> None:
        """Free the last bucket, which the engines have taken."""
        self._shared = None
        torch.cuda.ipc_collect()


def open_shared(bucket_handle: BucketHandle, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """The worker's side of `IpcSender`."""
    handle = bucket_handle["handles"].get(_gpu_id(device))
    if handle is None:
        raise ValueError("no trainer rank shares this vLLM worker's GPU; set rollout.weight_transfer: files")
    fields = [bytes.fromhex(field) if isinstance(field, str) else field for field in handle]
    size = (bucket_handle["bytes"],)
    flat = rebuild_cuda_tensor(Tensor, size, (1,), 0, torch.TypedStorage, torch.uint8, device.index, *fields)
    yield from unflatten(flat, bucket_handle["layout"])
    torch.cuda.synchronize(device)  # The sender may reuse the bytes once `flat` is gone.


def rendezvous_address(server_host: str | None) -> str:
    """Where vLLM's workers reach this process: the address from which it reaches their server, unless one is given."""
    given = os.environ.get("VLLM_HOST_IP")
    if given and given not in ("0.0.0.0", "::"):
        return given
    try:
        family, kind, _, _, peer = socket.getaddrinfo(server_host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(peer)  # This chooses a route, and sends nothing.
            return probe.getsockname()[0]
    except OSError as error:
        raise UserError(f"no route to {server_host} ({error}); set VLLM_HOST_IP to this machine's address") from error


class NcclSender:
    """Rank 0 of a group with every vLLM worker. It sends in the background, while the driver tells them to receive."""

    def __init__(self, worker_count: int, server_host: str | None) -> None:
        host = rendezvous_address(server_host)
        with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            port = probe.getsockname()[1]
        self._group: NcclGroup = {"master_address": host, "master_port": port, "world_size": 1 + worker_count}
        self._communicator: Any = None
        self._sending: Future[None] | None = None

    def send(self, bucket: Mapping[str, Tensor]) -> BucketHandle:
        tensors = [tensor.contiguous() for tensor in bucket.values()]
        torch.cuda.synchronize()
        self._sending = Future()
        # The thread is a daemon, since a broadcast to an engine that has died never returns.
        threading.Thread(target=self._broadcast, args=(tensors, self._sending), daemon=True).start()
        return {"layout": _layout(bucket), "group": self._group}

    def settle(self) -> None:
        """Wait for the last bucket. That keeps its broadcast apart from the trainer's, which could deadlock with it."""
        sending = self._sending
        self._sending = None
        if sending:
            sending.result()

    def raise_for_failure(self) -> None:
        if self._sending and self._sending.done():
            self._sending.result()

    def _broadcast(self, tensors: list[Tensor], sending: Future[None]) -> None:
        try:
            from vllm.distributed.weight_transfer.nccl_common import trainer_init

            torch.cuda.set_device(tensors[0].device)
            self._communicator = self._communicator or trainer_init(self._group)
            stream = torch.cuda.current_stream()
            for tensor in tensors:
                self._communicator.broadcast(tensor, src=0, stream=stream)
            stream.synchronize()
            sending.set_result(None)
        except Exception as error:
            message = (
                f"sending weights over NCCL from {self._group['master_address']} failed: {error}. Set VLLM_HOST_IP to "
                "an address of the trainer that vLLM can reach, or rollout.weight_transfer: files"
            )
            log.error(message)  # The engines will wait for minutes before they give up.
            sending.set_exception(RunError(message))
