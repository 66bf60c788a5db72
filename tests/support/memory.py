"""A device that is too small for large packs."""

import math

import torch


def run_out_of_memory(backend, when, above_tokens, times=math.inf):
    """Fail between the first two layers, `when` is forward or backward. Returns a list that gains each failure."""
    decoder = backend.network.decoder if hasattr(backend, "network") else backend._stage.gpt.decoder
    failures = []

    def fail(tensor):
        if len(tensor) > above_tokens and len(failures) < times:
            failures.append(len(tensor))
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def watch(_layer, _inputs, output):
        hidden = output if torch.is_tensor(output) else output[0]
        if when == "forward":
            fail(hidden)
        elif hidden.requires_grad:
            hidden.register_hook(fail)

    decoder.layers[0].register_forward_hook(watch)
    return failures
