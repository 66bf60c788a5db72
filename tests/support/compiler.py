"""`torch.compile` without its slowest stage."""

import logging
from contextlib import contextmanager
from unittest.mock import patch

import torch


@contextmanager
def graphs_without_code_generation():
    """Trace, guard and differentiate as on a GPU, and then run the graphs operator by operator. A break fails."""
    from torch._dynamo.utils import counters

    counters.clear()
    # Given a handler, as it is by pytest, this logger makes the compiler describe every graph at length.
    no_trace_log = patch.object(logging.getLogger("torch.__trace"), "handlers", [])
    with no_trace_log, torch.compiler.set_stance(force_backend="aot_eager"):
        yield
    assert counters["stats"]["unique_graphs"], "nothing was compiled"
    assert not counters["graph_break"], counters["graph_break"]
    torch.compiler.reset()
