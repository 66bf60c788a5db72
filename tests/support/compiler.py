"""`torch.compile` without its slowest stage."""

from contextlib import contextmanager

import torch


@contextmanager
def graphs_without_code_generation():
    """Trace, guard and differentiate as on a GPU, and then run the graphs operator by operator. A break fails."""
    from torch._dynamo.utils import counters

    counters.clear()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        yield
    assert counters["stats"]["unique_graphs"], "nothing was compiled"
    assert not counters["graph_break"], counters["graph_break"]
    torch.compiler.reset()
