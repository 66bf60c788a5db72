"""Where torch's caching allocator puts tensors on a GPU."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_EXPANDABLE = re.compile(r"expandable_segments\s*:\s*(True|False)")
# Torch keeps tensors of up to 1 MiB apart from larger ones, so each kind has a segment of its own.
_ANCHOR_BYTES = (1, 2 << 20)


@contextmanager
def without_expandable_segments() -> Iterator[None]:
    """Many users turn torch's expandable segments on, and CUDA IPC cannot share those."""
    with _expandable_segments(enabled=False):
        yield


@contextmanager
def _expandable_segments(enabled: bool) -> Iterator[None]:
    """Turn them on or off for a while. Those who have turned them off stay so, since some drivers lack them."""
    given = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    choice = _EXPANDABLE.search(given)
    was_enabled = choice is not None and choice[1] == "True"
    is_forbidden = choice is not None and not was_enabled
    if enabled == was_enabled or is_forbidden:
        yield
        return
    _set_allocator(given, enabled)
    try:
        yield
    finally:
        _set_allocator(given, was_enabled)


def _set_allocator(given: str, expandable: bool) -> None:
    """The user's other settings are repeated, since torch resets some of those that are left out."""
    settings = [setting for setting in _EXPANDABLE.sub("", given).split(",") if setting.strip()]
    settings.append(f"expandable_segments:{expandable}")
    torch._C._accelerator_setAllocatorSettings(",".join(settings))


class AddressRange:
    """Tensors that are freed, and then allocated here again in the same order, get their old addresses back.

    CUDA graphs hold addresses, so this lets them outlive memory that is lent out in between. Torch gives each stream
    its own segments. An expandable segment hands its memory back and keeps its addresses, for as long as any tensor
    lies in it. So a stream that nothing else uses, with a small lasting tensor in each segment, repeats itself.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._device = device
        self._anchors: list[Tensor] = []

    @contextmanager
    def allocating(self) -> Iterator[None]:
        """Before a tensor that was made in here is freed, call `wait_before_freeing` or wait for the device."""
        if self._stream is None:
            yield
            return
        usual_stream = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(usual_stream)
        try:
            with _expandable_segments(enabled=True), torch.cuda.stream(self._stream):
                if not self._anchors:
                    self._anchors = [
                        torch.empty(size, dtype=torch.uint8, device=self._device) for size in _ANCHOR_BYTES
                    ]
                yield
        finally:
            usual_stream.wait_stream(self._stream)

    def wait_before_freeing(self) -> None:
        """Torch knows only of the work on this range's stream, and would hand back memory that is still being read."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
