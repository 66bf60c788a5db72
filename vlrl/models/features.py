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
    """Pixels travel as uint8 and become patches on the device. With no images, the tower runs and yields no rows."""
    assert isinstance(family, VisionFamily)
    if not media:
        width, height = family.pixel_rule(None, None).resized_size((1, 1))
        blank = Media.of_image(np.zeros((height, width, 3), np.uint8))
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
        found = {digest: self._features[digest] for digest in digests if digest in self._features}
        unseen = {digest: item for digest, item in zip(digests, media, strict=True) if digest not in found}
        # A GPU needs a batch to be busy. A CPU does not, and there a resumed run, whose cache starts empty, must
        # repeat every bit, which it could not if an image's rounding depended on its batch.
        for batch in [list(unseen)] if unseen and device.type == "cuda" else [[digest] for digest in unseen]:
            features = encode_media(family, model, [unseen[digest] for digest in batch], device)
            counts = [family.slot_count(unseen[digest].shape) for digest in batch]
            found |= zip(batch, features.split(counts), strict=True)
        for digest, features in found.items():
            self._keep(digest, features)
        return torch.cat([found[digest].to(device) for digest in digests])

    def _keep(self, digest: bytes, features: Tensor) -> None:
        if digest in self._features:
            self._features.move_to_end(digest)
        elif features.nbytes <= self.max_bytes:
            self._features[digest] = features.cpu()
            self.held_bytes += features.nbytes
            while self.held_bytes > self.max_bytes:
                self.held_bytes -= self._features.popitem(last=False)[1].nbytes
