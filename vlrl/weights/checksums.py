"""Checksums, which prove that an engine holds the trainer's weights."""

import torch
from torch import Tensor

_PIECE_ELEMENTS = 1 << 24  # Only so many are summed at a time, since they are widened to 64 bits first.


def checksum(tensor: Tensor) -> int:
    """The sum of the bit patterns. It is exact, so the checksums of a tensor's shards add up to it in any order."""
    integer_type = torch.int16 if tensor.element_size() == 2 else torch.int32
    bits = tensor.detach().reshape(-1).view(integer_type)
    return int(sum(piece.sum(dtype=torch.int64) for piece in bits.split(_PIECE_ELEMENTS)))
