"""CUDA graphs: a token step is hundreds of small kernels, which take longer to launch one by one than to run."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor


class _Graph(NamedTuple):
    """A captured graph, with the tensors that each replay reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    commits: Tensor
    output: Tensor


@cache
def _capture_stream() -> torch.cuda.Stream:
    """All graphs are captured on one stream, since a pool reuses memory only within a stream."""
    return torch.cuda.Stream()


class Graphs:
    """One graph for each key and shape of inputs. They hold addresses, and last for as long as those stay the same.

    If the tensors only move, capturing a graph again costs the launches of one token step, with no trial run.
    """

    def __init__(self) -> None:
        self.captured: dict[Hashable, _Graph] = {}
        self._tried: set[Hashable] = set()
        self._addresses: list[int] = []
        self._shapes: list[torch.Size] = []
        self._pool: Any = None

    def bind(self, tensors: Sequence[Tensor]) -> None:
        """Name every tensor that the functions use besides their inputs, whenever one may have moved."""
        addresses = [tensor.data_ptr() for tensor in tensors]
        shapes = [tensor.shape for tensor in tensors]
        if shapes != self._shapes:
            self._tried.clear()
        if shapes != self._shapes or addresses != self._addresses:
            self.captured.clear()
        self._addresses = addresses
        self._shapes = shapes

    def run(self, function: Callable[..., Tensor], key: Hashable, arrays: Sequence[NDArray[Any]]) -> Tensor:
        """The result is valid until the next call.

        `function` takes the arrays as tensors, and then a flag. While that is false it must be safe to repeat.
        """
        key = (key, *(array.shape for array in arrays))
        if key not in self.captured:
            self.captured[key] = self._capture(function, key, arrays)
        graph, inputs, _, output = self.captured[key]
        for tensor, array in zip(inputs, arrays, strict=True):
            tensor.copy_(torch.from_numpy(array))
        graph.replay()
        return output

    def _capture(self, function: Callable[..., Tensor], key: Hashable, arrays: Sequence[NDArray[Any]]) -> _Graph:
        inputs = [torch.tensor(array, device="cuda") for array in arrays]
        commits = torch.tensor(False, device="cuda")
        is_new = key not in self._tried
        starts_pool = not self.captured
        if starts_pool:  # A pool cannot be used again once its last graph is gone.
            self._pool = torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        stream = _capture_stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            if is_new:
                function(*inputs, commits)  # This compiles and tunes, which a capture must not.
                self._tried.add(key)
            if is_new or starts_pool:
                # A capture cannot take back the memory that torch has cached outside its pool.
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
            # `torch.cuda.graph` would do that for every graph, and also free the pinned memory that parking reuses.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                output = function(*inputs, commits)
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        commits.fill_(True)
        return _Graph(graph, inputs, commits, output)
