"""One pack's part of an update's loss. The learner builds it; every backend calls it."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlrl.config.sections.grpo import GrpoConfig
from vlrl.models.head import TokenScores
from vlrl.objective.losses import Tokens, importance_weights
from vlrl.objective.policy_loss import token_losses
from vlrl.training.work import Logprobs, Trajectory


@dataclass(frozen=True)
class GrpoLoss:
    """The policy loss, with the log-probs that the update compares the policy with."""

    config: GrpoConfig
    importance_cap: float | None
    old: Sequence[Logprobs]  # from each rank; empty while the weights are still those before the step
    reference: Sequence[Logprobs]
    teacher: Sequence[Logprobs] = ()

    def __call__(self, scores: TokenScores, trajectories: Sequence[Trajectory]) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and sums over the pack's tokens for the metrics."""
        counts = [trajectory.token_count for trajectory in trajectories]

        def joined(arrays: Sequence[Any]) -> Tensor:
            return torch.as_tensor(np.concatenate(arrays, axis=-1, dtype=np.float32), device=scores.logprobs.device)

        def stored(by_rank: Sequence[Logprobs]) -> Tensor:
            found = ChainMap(*by_rank)
            return joined([found[trajectory.key] for trajectory in trajectories])

        per_trajectory = [(trajectory.advantage, trajectory.weight, i) for i, trajectory in enumerate(trajectories)]
        advantages, weights, sequence = joined([np.repeat(per_trajectory, counts, axis=0).T])
        if any(trajectory.completion.token_weights is not None for trajectory in trajectories):
            weights = weights * joined([trajectory.token_weights for trajectory in trajectories])
        old, old_sampling = stored(self.old) if self.old else (scores.logprobs.detach(), scores.sampling_logprobs)
        engine = joined([trajectory.completion.logprobs for trajectory in trajectories])
        config = self.config
        cap = self.importance_cap
        extra = {}
        if config.distill:
            # The gap is one sample of the reverse KL to the teacher. As an advantage, it gives that KL's gradient.
            extra["teacher_kl"] = gap = old - stored(self.teacher)[0]
            advantages = advantages - config.distill.coef * gap
        tokens = Tokens(
            logprobs=scores.logprobs,
            old_logprobs=old,
            reference_logprobs=stored(self.reference)[0] if self.reference else None,
            advantages=advantages,
            entropy=scores.entropy,
            completion=sequence.long(),
        )
        importance = importance_weights(old_sampling, engine, cap, config.importance_mode) if cap else 1.0
        losses = token_losses(tokens, config, importance)
        loss = ((losses.loss - self.config.entropy_coef * scores.entropy) * weights).sum()
        per_token = {
            "tokens": torch.ones_like(weights),
            "kl": losses.kl,
            "clip_share": losses.clipped,
            "entropy": scores.entropy,
            "logprob_gap": (old_sampling - engine).abs(),
            **extra,
        }
        return loss, {"loss": loss.detach(), **{name: values.detach().sum() for name, values in per_token.items()}}
