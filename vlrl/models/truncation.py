"""How much of a distribution top-k and top-p keep, so that the trainer knows what an engine really sampled from."""

import torch
import torch.distributed as dist
from torch import Tensor

# Only this many of the likeliest tokens are sorted. Where top-p reaches past them, each further token holds under a
# thousandth of the mass, so the kept mass is top-p itself to within that.
_CANDIDATES = 1024


def log_kept_mass(logits: Tensor, top_k: int | None, top_p: float, group: dist.ProcessGroup | None) -> Tensor:
    """For each row of tempered logits, the log of the probability that is left after top-k and then top-p.

    With a `group`, each of its ranks holds a part of the vocabulary.
    """
    count = min(logits.shape[1], _CANDIDATES + (top_k or 0))
    own = torch.cat([logits.logsumexp(1, keepdim=True), logits.topk(count, sorted=False).values], dim=1)
    shards = [own]
    if group is not None and group.size() > 1:
        shards = [torch.empty_like(own) for _ in range(group.size())]
        dist.all_gather(shards, own, group)
    log_total = torch.cat([shard[:, :1] for shard in shards], dim=1).logsumexp(1, keepdim=True)
    candidates = torch.cat([shard[:, 1:] for shard in shards], dim=1)
    probabilities = (candidates.sort(descending=True).values - log_total).exp()

    last_column = probabilities.shape[1] - 1
    mass = torch.ones_like(log_total)
    if top_k:
        least = probabilities[:, min(top_k - 1, last_column), None]
        probabilities = probabilities * (probabilities >= least)  # engines keep ties too
        mass = probabilities.sum(1, keepdim=True)
    if top_p < 1:
        needed = top_p * mass
        last_kept = (probabilities.cumsum(1) < needed).sum(1, keepdim=True).clamp(max=last_column)
        probabilities = probabilities * (probabilities >= probabilities.gather(1, last_kept))
        mass = torch.maximum(probabilities.sum(1, keepdim=True), needed)
    return mass[:, 0].log()
