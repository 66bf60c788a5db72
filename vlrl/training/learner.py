"""From scored groups to optimizer steps, the same for every backend and rank count."""

import logging
import math
import time
from collections import ChainMap, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Concatenate

import numpy as np
import torch

from vlrl.config.schema import Config
from vlrl.config.sections.training import TrainConfig
from vlrl.models.experts import load_metrics
from vlrl.objective.advantages import GroupScores, group_advantages
from vlrl.objective.aggregation import loss_weights
from vlrl.objective.policy_loss import learns_without_advantage
from vlrl.protocols import Handle, P, Result, Team
from vlrl.training.backend import Backend
from vlrl.training.loss import GrpoLoss
from vlrl.training.work import Key, Logprobs, Response, Work, share
from vlrl.types import Group, ScoredGroup

log = logging.getLogger("vlrl")
_AUTO_IMPORTANCE_CAP = 2.0


def learning_rate(config: TrainConfig, update: int, total_steps: int) -> float:
    """The rate of an update, counted from 0 over the whole run."""
    per_step = config.updates_per_step * config.passes_per_step
    warmup = config.warmup_steps * per_step
    if update < warmup:
        return config.learning_rate * (update + 1) / warmup
    done = (update - warmup) / (total_steps * per_step - warmup)
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.schedule]
    return config.min_learning_rate + left * (config.learning_rate - config.min_learning_rate)


class Learner:
    """Turns a step's scored groups into advantages, and those into updates on the policy's ranks."""

    def __init__(
        self,
        config: Config,
        policy: Team[Backend],
        reference: Team[Backend] | None,
        total_steps: int,
        teacher: Team[Backend] | None = None,
    ) -> None:
        """Under LoRA, `reference` is `policy` itself."""
        self._config, self._policy, self._total_steps = config, policy, total_steps
        self._reference, self._teacher = reference, teacher
        self._data_ranks = {team: team.call(Backend.data_rank) for team in (policy, reference, teacher) if team}
        cap = config.grpo.importance_cap
        if cap == "auto":
            wanted = config.rollout.max_lag_steps or config.grpo.importance_mode == "mask"
            cap = _AUTO_IMPORTANCE_CAP if wanted else None
        self._importance_cap = cap

    def train(self, groups: Sequence[ScoredGroup], step: int) -> tuple[dict[str, float], dict[Key, float]]:
        """Take a step's updates. Returns its metrics and each completion's advantage."""
        train = self._config.train
        work = self._with_advantages(groups)
        order = np.random.default_rng([self._config.seed, step]).permutation(len(work))
        parts = [self._weighted([work[i] for i in part]) for part in np.array_split(order, train.updates_per_step)]
        everything = [group for part in parts for group in part]

        started = time.perf_counter()
        reference, teacher = (self._frozen_logprobs(team, everything) for team in (self._reference, self._teacher))
        referenced = time.perf_counter()
        # The first update's own pass gives its old log-probs for nothing, unless they are needed again.
        later = everything if train.passes_per_step > 1 else everything[len(parts[0]) :]
        old = self._policy.forward(self._start(self._policy, Backend.logprobs, later)) if later else []

        updates = parts * train.passes_per_step
        results = []
        for index, part in enumerate(updates):
            loss = GrpoLoss(self._config.grpo, self._importance_cap, old if index else [], reference, teacher)
            rate = learning_rate(train, (step - 1) * len(updates) + index, self._total_steps)
            results.append(self._update(part, loss, rate, step))
        metrics = _summarise(results) | {
            "memory/peak_gib": max(self._policy.call(Backend.end_step)) / 2**30,
            "time/reference": referenced - started,
            "time/update": time.perf_counter() - referenced,
        }
        metrics |= load_metrics(self._policy.call(Backend.expert_load))
        for team in (self._reference, self._teacher):
            if team and team is not self._policy:
                team.call(Backend.end_step)
        return metrics, {response.key: response.advantage for group in work for response in group.responses}

    def summed_loss(self, groups: Sequence[Group]) -> tuple[float, float]:
        """The policy's weighted cross-entropy on these groups' completions, and the sum of their tokens' weights."""
        work = [Work(group.prompt, (Response((slot, 0), group.completions[0]),)) for slot, group in enumerate(groups)]
        logprobs = ChainMap(*self._policy.fetch(self._start(self._policy, Backend.logprobs, work)))
        loss = total_weight = 0.0
        for group in work:
            (response,) = group.responses
            loss -= float(logprobs[response.key][0] @ response.token_weights)
            total_weight += float(response.token_weights.sum())
        return loss, total_weight

    def _frozen_logprobs(self, team: Team[Backend] | None, work: Sequence[Work]) -> list[Logprobs]:
        if not team:
            return []
        method = Backend.base_logprobs if team is self._policy else Backend.logprobs
        return team.forward(self._start(team, method, work))

    def _with_advantages(self, groups: Sequence[ScoredGroup]) -> list[Work]:
        """A completion whose reward error is masked leaves its group here, before any statistic."""
        kept = [[i for i, outcome in enumerate(group.outcomes) if not outcome.masked] for group in groups]
        pairs = list(zip(groups, kept, strict=True))
        advantages = group_advantages([self._scores(*pair) for pair in pairs], self._config.grpo.advantage)
        work = []
        for number, ((group, members), values) in enumerate(zip(pairs, advantages, strict=True)):
            found = zip(members, values.tolist(), strict=True)
            work.append(Work(group.prompt, tuple(Response((number, i), group.completions[i], a) for i, a in found)))
        return work

    def _scores(self, group: ScoredGroup, members: Sequence[int]) -> GroupScores:
        outcomes, domain = [group.outcomes[i] for i in members], group.prompt.domain
        names = dict.fromkeys(name for outcome in outcomes for name in outcome.parts)
        weights = {"overlong": 1.0} | {reward.label: reward.weight for reward in self._config.domains[domain].rewards}
        return GroupScores(
            rewards=np.array([outcome.reward for outcome in outcomes], np.float64),
            token_counts=np.array([group.completions[i].sampled_count for i in members], np.int64),
            parts={name: np.array([o.parts.get(name, 0) for o in outcomes], np.float64) for name in names},
            weights={name: weight for name, weight in weights.items() if name in names},
            domain=domain,
            has_part={name: np.array([name in outcome.parts for outcome in outcomes]) for name in names},
        )

    def _weighted(self, part: Sequence[Work]) -> list[Work]:
        """One update's work, with its denominators, and without the completions that carry no gradient."""
        config = self._config.grpo
        responses = [response for group in part for response in group.responses]
        weights = loss_weights(
            torch.tensor([response.token_count for response in responses]),
            torch.tensor([response.completion.finish_reason == "length" for response in responses], dtype=torch.bool),
            config,
            self._config.rollout.max_completion_tokens,
        )
        weighted = {r.key: replace(r, weight=weight) for r, weight in zip(responses, weights.tolist(), strict=True)}
        regularised = learns_without_advantage(config)
        needed = {key for key, r in weighted.items() if r.weight and (r.advantage or regularised)}
        if not needed and weighted:  # pass one all the same: it measures logprob_gap, and Adam steps on momentum
            needed = {max(weighted, key=lambda key: weighted[key].weight)}
        kept = (Work(g.prompt, tuple(weighted[r.key] for r in g.responses if r.key in needed)) for g in part)
        return [group for group in kept if group.responses]

    def _update(self, part: Sequence[Work], loss: GrpoLoss, rate: float, step: int) -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float)
        for reported in self._policy.fetch(self._start(self._policy, Backend.forward_backward, part, loss)):
            for name, value in reported.items():
                sums[name] += value
        sums["learning_rate"] = rate
        sums["unshared_tokens"] = sum(group.unshared_token_count for group in part)
        if not any(response.weight for group in part for response in group.responses):
            log.warning("step %d: skipped an update in which every completion is masked", step)
            self._policy.call(Backend.discard_gradient)
            sums["empty"] = 1
        elif math.isfinite(norm := self._policy.call(Backend.step, rate)[0]):
            sums["applied"], sums["grad_norm"] = 1, norm
        else:
            log.warning("step %d: skipped an update whose gradient is not finite", step)
            sums["non_finite"] = 1
        return sums

    def _start(
        self,
        team: Team[Backend],
        method: Callable[Concatenate[Backend, Sequence[Work], P], Result],
        work: Sequence[Work],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[Handle[Result]]:
        data_ranks = self._data_ranks[team]
        shares = share(work, max(data_ranks) + 1)
        return [team.submit(rank, method, shares[index], *args, **kwargs) for rank, index in enumerate(data_ranks)]


def _summarise(updates: Sequence[dict[str, float]]) -> dict[str, float]:
    def total(name: str) -> float:
        return sum(update[name] for update in updates if name == "non_finite" or not update["non_finite"])

    applied, tokens = max(1, total("applied")), max(1, total("tokens"))
    unshared = total("unshared_tokens")
    return {
        **{name: total(name) / applied for name in ("loss", "grad_norm")},
        **{name: total(name) / tokens for name in ("kl", "entropy", "clip_share", "logprob_gap")},
        **({"teacher_kl": total("teacher_kl") / tokens} if any("teacher_kl" in update for update in updates) else {}),
        **{f"updates/{name}": int(total(name)) for name in ("applied", "empty", "non_finite")},
        "learning_rate": updates[-1]["learning_rate"],
        "tokens/trained": int(total("packed_tokens")),
        "tokens/saved_share": 1 - total("packed_tokens") / unshared if unshared else 0.0,
    }
