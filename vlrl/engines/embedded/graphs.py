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
    output: Tensor


@cache
def _capture_stream() -> torch.cuda.Stream:
    """One for all graphs: a pool reuses memory only within a stream."""
    return torch.cuda.Stream()


class Graphs:
    """One graph for each key and shape of inputs. They hold addresses, and last for as long as those stay the same."""

    def __init__(self) -> None:
        self.captured: dict[Hashable, _Graph] = {}
        self._layout: Hashable = None
        self._pool: Any = None

    def bind(self, tensors: Sequence[Tensor]) -> None:
        """Name every tensor that the functions use besides their inputs, whenever one may have moved."""
        layout = tuple((tensor.data_ptr(), tensor.shape) for tensor in tensors)
        if layout != self._layout:
            self.captured.clear()
            self._layout = layout

    def run(self, function: Callable[..., Tensor], key: Hashable, arrays: Sequence[NDArray[Any]]) -> Tensor:
        """The result is valid until the next call.

        `function` takes the arrays as tensors, and then a flag. While that is false it must be safe to repeat.
        """
        key = (key, *(array.shape for array in arrays))
        if key not in self.captured:
            self.captured[key] = self._capture(function, [torch.tensor(x, device="cuda") for x in (*arrays, False)])
        graph, inputs, output = self.captured[key]
        for tensor, array in zip(inputs[:-1], arrays, strict=True):
            tensor.copy_(torch.from_numpy(array))
        graph.replay()
        return output

    def _capture(self, function: Callable[..., Tensor], inputs: list[Tensor]) -> _Graph:
        if not self.captured:  # a pool cannot be used again once its last graph is gone
            self._pool = torch.cuda.graph_pool_handle()
        stream = _capture_stream()
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function(*inputs)  # compiles and tunes, which a capture must not
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, pool=self._pool, stream=stream, capture_error_mode="thread_local"):
            output = function(*inputs)
        inputs[-1].fill_(True)
        return _Graph(graph, inputs, output)
