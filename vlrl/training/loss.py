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
    old: Sequence[Logprobs]
    """Each rank's log-probs from before the step. It is empty in the first update, whose own pass gives them."""
    reference: Sequence[Logprobs]
    teacher: Sequence[Logprobs] = ()

    def __call__(self, scores: TokenScores, trajectories: Sequence[Trajectory]) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss, and sums over the pack's tokens for the metrics."""
        config = self.config
        pack = _PackTokens(trajectories, scores.logprobs.device)
        advantages = pack.repeated([trajectory.advantage for trajectory in trajectories])
        weights = pack.repeated([trajectory.weight for trajectory in trajectories])
        if any(trajectory.completion.token_weights is not None for trajectory in trajectories):
            weights = weights * pack.joined([trajectory.token_weights for trajectory in trajectories])

        # The sampling log-probs are renormalised over top-k and top-p, as the engine's are.
        if self.old:
            old_logprobs, old_sampling_logprobs = pack.looked_up(self.old)
        else:
            old_logprobs = scores.logprobs.detach()
            old_sampling_logprobs = scores.sampling_logprobs
        engine_logprobs = pack.joined([trajectory.completion.logprobs for trajectory in trajectories])
        reference_logprobs = None
        if self.reference:
            reference_logprobs, _ = pack.looked_up(self.reference)

        per_token = {}
        if config.distill:
            # The gap is one sample of the reverse KL to the teacher. As an advantage, it gives that KL's gradient.
            teacher_logprobs, _ = pack.looked_up(self.teacher)
            per_token["teacher_kl"] = old_logprobs - teacher_logprobs
            advantages = advantages - config.distill.coef * per_token["teacher_kl"]

        importance: Tensor | float = 1.0
        if self.importance_cap:
            cap = self.importance_cap
            importance = importance_weights(old_sampling_logprobs, engine_logprobs, cap, config.importance_mode)
        tokens = Tokens(
            logprobs=scores.logprobs,
            old_logprobs=old_logprobs,
            reference_logprobs=reference_logprobs,
            advantages=advantages,
            entropy=scores.entropy,
            completion=pack.repeated(range(len(trajectories))).long(),
        )
        losses = token_losses(tokens, config, importance)
        loss = ((losses.loss - config.entropy_coef * scores.entropy) * weights).sum()

        per_token["tokens"] = torch.ones_like(weights)
        per_token["kl"] = losses.kl
        per_token["clip_share"] = losses.clipped
        per_token["entropy"] = scores.entropy
        per_token["logprob_gap"] = (old_sampling_logprobs - engine_logprobs).abs()
        sums = {name: values.detach().sum() for name, values in per_token.items()}
        return loss, {"loss": loss.detach(), **sums}


@dataclass(frozen=True)
class _PackTokens:
    """Makes flat tensors with one value for each of a pack's sampled tokens."""

    trajectories: Sequence[Trajectory]
    device: torch.device

    def joined(self, arrays: Sequence[Any]) -> Tensor:
        return torch.as_tensor(np.concatenate(arrays, axis=-1, dtype=np.float32), device=self.device)

    def repeated(self, values: Sequence[float]) -> Tensor:
        """Give each token the value of its trajectory."""
        token_counts = [trajectory.token_count for trajectory in self.trajectories]
        return self.joined([np.repeat(values, token_counts)])

    def looked_up(self, by_rank: Sequence[Logprobs]) -> Tensor:
        """The results of an earlier pass, in two rows: the log-probs, and the sampling log-probs."""
        by_key = ChainMap(*by_rank)
        return self.joined([by_key[trajectory.key] for trajectory in self.trajectories])
