"""From pixels to a vision tower's features, and a cache of them for towers that do not train."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from vlrl.models.family import Family, VisionFamily
from vlrl.types import Media


def encode_media(family: Family, model: nn.Module, media: Sequence[Media], device: torch.device) -> Tensor:
    """With no images, the tower still runs, since other ranks may need its collectives, and it yields no rows."""
    assert isinstance(family, VisionFamily)
    if not media:
        side = 2 * family.token_side  # Every family takes an image of 2 x 2 tokens.
        blank = Media.of_image(np.zeros((side, side, 3), np.uint8))
        return encode_media(family, model, [blank], device)[:0]
    return family.image_features(model, media, device)


def media_digest(item: Media) -> bytes:
    digest = hashlib.sha256(repr(item.shape).encode())
    digest.update(np.ascontiguousarray(item.frames).data)
    return digest.digest()


class FeatureCache:
    """One frozen tower's features by image content, in host RAM. The least recently used go first."""

    def __init__(self, max_bytes: float) -> None:
        self.max_bytes = max_bytes
        self.held_bytes = 0
        self._features: OrderedDict[bytes, Tensor] = OrderedDict()

    def clear(self) -> None:
        self._features.clear()
        self.held_bytes = 0

    @torch.no_grad()
    def encode(self, family: Family, model: nn.Module, media: Sequence[Media], device: torch.device) -> Tensor:
        """What `encode_media` gives, with the tower run only on images that it has not seen."""
        assert isinstance(family, VisionFamily)
        digests = [media_digest(item) for item in media]
        by_digest = {digest: self._features[digest] for digest in digests if digest in self._features}
        unseen = {digest: item for digest, item in zip(digests, media, strict=True) if digest not in by_digest}
        for batch in _batches(list(unseen), device):
            items = [unseen[digest] for digest in batch]
            features = encode_media(family, model, items, device)
            counts = [family.slot_count(item.shape) for item in items]
            by_digest.update(zip(batch, features.split(counts), strict=True))
        for digest, features in by_digest.items():
            self._keep(digest, features)
        return torch.cat([by_digest[digest].to(device) for digest in digests])

    def _keep(self, digest: bytes, features: Tensor) -> None:
        if digest in self._features:
            self._features.move_to_end(digest)
        elif features.nbytes <= self.max_bytes:
            self._features[digest] = features.cpu()
            self.held_bytes += features.nbytes
            while self.held_bytes > self.max_bytes:
                _, oldest = self._features.popitem(last=False)
                self.held_bytes -= oldest.nbytes


def _batches(digests: list[bytes], device: torch.device) -> list[list[bytes]]:
    """A GPU needs a batch to be busy, and a CPU does not.

    On a CPU, a resumed run must repeat every bit although its cache starts empty. It could not if an image's rounding
    depended on its batch.
    """
    if digests and device.type == "cuda":
        return [digests]
    return [[digest] for digest in digests]
