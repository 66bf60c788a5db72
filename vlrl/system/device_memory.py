"""Device memory: how much is free, and lending it out."""

import gc
import resource
import sys
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, UntypedStorage

# The embedded engine's KV cache stays in place during an update if it takes at most this share of a GPU.
KEPT_CACHE_SHARE = 0.1
# Torch rounds each pinned allocation up to a power of two, so tensors are parked end to end in blocks of such a size.
PARKING_BLOCK_BYTES = 256 << 20


def free_bytes(device: torch.device) -> int:
    """A GPU's free memory, including what torch has cached and can use again."""
    unreserved_bytes, _ = torch.cuda.mem_get_info(device)
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return unreserved_bytes + cached_bytes


def total_bytes(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes


def release_device_memory() -> None:
    """Free the models that are no longer used. Their modules refer to themselves, so that takes the collector."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


class Parking:
    """Moves tensors' bytes to host RAM and back. It empties their storage in place, so views and flat buffers hold."""

    def __init__(self) -> None:
        self._parked: list[tuple[UntypedStorage, list[Tensor]]] = []

    def park(self, tensors: Iterable[Tensor]) -> None:
        distinct_storages = dict.fromkeys(tensor.untyped_storage() for tensor in tensors)
        storages = [storage for storage in distinct_storages if storage.nbytes()]
        sizes = [storage.nbytes() for storage in storages]
        on_gpu = any(storage.device.type == "cuda" for storage in storages)
        for storage, places in zip(storages, _host_places(sizes, on_gpu), strict=True):
            for place, part in _paired(places, storage):
                place.copy_(part, non_blocking=True)
            storage.resize_(0)  # Whatever reuses the memory is queued behind the copies.
            self._parked.append((storage, places))
        if on_gpu:
            torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def restore(self) -> None:
        while self._parked:
            storage, places = self._parked[-1]
            storage.resize_(sum(map(len, places)))  # If this runs out of memory, the bytes stay parked.
            for place, part in _paired(places, storage):
                part.copy_(place, non_blocking=True)
            self._parked.pop()


def _host_places(sizes: list[int], pinned: bool) -> Iterator[list[Tensor]]:
    """For each size in bytes, the pieces of blocks that together hold it."""
    unplaced = sum(sizes)
    block = torch.empty(0)
    for size in sizes:
        places = []
        while size:
            if not len(block):
                block = torch.empty(min(PARKING_BLOCK_BYTES, unplaced), dtype=torch.uint8, pin_memory=pinned)
            taken = min(size, len(block))
            places.append(block[:taken])
            block = block[taken:]
            size -= taken
            unplaced -= taken
        yield places


def _paired(places: list[Tensor], storage: UntypedStorage) -> Iterator[tuple[Tensor, Tensor]]:
    """Pair each place in host RAM with its piece of the storage."""
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return zip(places, whole.split(list(map(len, places))), strict=True)
