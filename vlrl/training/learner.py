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
from vlrl.protocols import Handle, P, Returned, WorkerGroup
from vlrl.training.backend import Backend
from vlrl.training.loss import GrpoLoss
from vlrl.training.work import Key, Logprobs, Trajectory, Work, share
from vlrl.types import Group, ScoredGroup

log = logging.getLogger("vlrl")
_AUTO_IMPORTANCE_CAP = 2.0


def learning_rate(config: TrainConfig, update: int, total_steps: int) -> float:
    """The rate of an update, counted from 0 over the whole run."""
    per_step = config.updates_per_step * config.passes_per_step
    warmup_updates = config.warmup_steps * per_step
    if update < warmup_updates:
        return config.learning_rate * (update + 1) / warmup_updates
    progress = (update - warmup_updates) / (total_steps * per_step - warmup_updates)
    if config.schedule == "linear":
        share_of_peak = 1 - progress
    elif config.schedule == "cosine":
        share_of_peak = (1 + math.cos(math.pi * progress)) / 2
    else:
        share_of_peak = 1.0
    return config.min_learning_rate + share_of_peak * (config.learning_rate - config.min_learning_rate)


def _importance_cap(config: Config) -> float | None:
    if config.grpo.importance_cap != "auto":
        return config.grpo.importance_cap
    if config.rollout.max_lag_steps or config.grpo.importance_mode == "mask":
        return _AUTO_IMPORTANCE_CAP
    return None


class Learner:
    """Turns a step's scored groups into advantages, and those into updates on the policy's ranks."""

    def __init__(
        self,
        config: Config,
        policy: WorkerGroup[Backend],
        reference: WorkerGroup[Backend] | None,
        total_steps: int,
        teacher: WorkerGroup[Backend] | None = None,
    ) -> None:
        """Under LoRA, `reference` is `policy` itself."""
        self._config = config
        self._policy = policy
        self._reference = reference
        self._teacher = teacher
        self._total_steps = total_steps
        self._data_ranks = {
            workers: workers.call(Backend.data_rank) for workers in (policy, reference, teacher) if workers
        }
        self._importance_cap = _importance_cap(config)

    def train(self, groups: Sequence[ScoredGroup], step: int) -> tuple[dict[str, float], dict[Key, float]]:
        """Take a step's updates. Returns its metrics and each completion's advantage."""
        train = self._config.train
        work = self._with_advantages(groups)
        minibatches = self._minibatches(work, step)
        whole_step = [group for minibatch in minibatches for group in minibatch]

        started = time.perf_counter()
        reference = self._frozen_logprobs(self._reference, whole_step)
        teacher = self._frozen_logprobs(self._teacher, whole_step)
        referenced = time.perf_counter()

        # The first update's own pass gives its old log-probs for nothing, unless a later pass needs them again.
        needs_old = whole_step if train.passes_per_step > 1 else whole_step[len(minibatches[0]) :]
        old = []
        if needs_old:
            old = self._policy.forward(self._start(self._policy, Backend.logprobs, needs_old))

        updates = minibatches * train.passes_per_step
        results = []
        for index, minibatch in enumerate(updates):
            is_first = index == 0
            loss = GrpoLoss(self._config.grpo, self._importance_cap, [] if is_first else old, reference, teacher)
            rate = learning_rate(train, (step - 1) * len(updates) + index, self._total_steps)
            results.append(self._update(minibatch, loss, rate, step))

        metrics = _summarise(results)
        metrics["memory/peak_gib"] = max(self._policy.call(Backend.end_step)) / 2**30
        metrics["time/reference"] = referenced - started
        metrics["time/update"] = time.perf_counter() - referenced
        metrics |= load_metrics(self._policy.call(Backend.expert_load))
        for workers in (self._reference, self._teacher):
            if workers and workers is not self._policy:
                workers.call(Backend.end_step)
        advantages = {trajectory.key: trajectory.advantage for group in work for trajectory in group.trajectories}
        return metrics, advantages

    def summed_loss(self, groups: Sequence[Group]) -> tuple[float, float]:
        """The policy's weighted cross-entropy on these groups' completions, and the sum of their tokens' weights."""
        work = [Work(group.prompt, (Trajectory((slot, 0), group.completions[0]),)) for slot, group in enumerate(groups)]
        logprobs = ChainMap(*self._policy.fetch(self._start(self._policy, Backend.logprobs, work)))
        loss = 0.0
        total_weight = 0.0
        for group in work:
            (trajectory,) = group.trajectories
            loss -= float(logprobs[trajectory.key][0] @ trajectory.token_weights)
            total_weight += float(trajectory.token_weights.sum())
        return loss, total_weight

    def _frozen_logprobs(self, workers: WorkerGroup[Backend] | None, work: Sequence[Work]) -> list[Logprobs]:
        if not workers:
            return []
        method = Backend.base_logprobs if workers is self._policy else Backend.logprobs
        return workers.forward(self._start(workers, method, work))

    def _with_advantages(self, groups: Sequence[ScoredGroup]) -> list[Work]:
        """A completion whose reward error is masked leaves its group here, before any statistic."""
        members_by_group = []
        scores = []
        for group in groups:
            members = [member for member, outcome in enumerate(group.outcomes) if not outcome.masked]
            members_by_group.append(members)
            scores.append(self._scores(group, members))
        advantages_by_group = group_advantages(scores, self._config.grpo.advantage)

        work = []
        for number, group in enumerate(groups):
            trajectories = []
            for member, advantage in zip(members_by_group[number], advantages_by_group[number].tolist(), strict=True):
                trajectories.append(Trajectory((number, member), group.completions[member], advantage))
            work.append(Work(group.prompt, tuple(trajectories)))
        return work

    def _scores(self, group: ScoredGroup, members: Sequence[int]) -> GroupScores:
        domain = group.prompt.domain
        outcomes = [group.outcomes[member] for member in members]
        parts = {}
        has_part = {}
        part_names = dict.fromkeys(name for outcome in outcomes for name in outcome.parts)
        for name in part_names:
            parts[name] = np.array([outcome.parts.get(name, 0) for outcome in outcomes], np.float64)
            has_part[name] = np.array([name in outcome.parts for outcome in outcomes])
        weights = {"overlong": 1.0} | {reward.label: reward.weight for reward in self._config.domains[domain].rewards}
        token_counts = [group.completions[member].sampled_count for member in members]
        return GroupScores(
            rewards=np.array([outcome.reward for outcome in outcomes], np.float64),
            token_counts=np.array(token_counts, np.int64),
            parts=parts,
            weights={name: weight for name, weight in weights.items() if name in parts},
            domain=domain,
            has_part=has_part,
        )

    def _minibatches(self, work: Sequence[Work], step: int) -> list[list[Work]]:
        """The step's groups in a seeded order, divided among its updates."""
        order = np.random.default_rng([self._config.seed, step]).permutation(len(work))
        minibatches = []
        for indices in np.array_split(order, self._config.train.updates_per_step):
            minibatches.append(self._weighted([work[index] for index in indices]))
        return minibatches

    def _weighted(self, minibatch: Sequence[Work]) -> list[Work]:
        """One update's work, with its denominators, and without the completions that carry no gradient."""
        config = self._config.grpo
        trajectories = [trajectory for group in minibatch for trajectory in group.trajectories]
        token_counts = torch.tensor([trajectory.token_count for trajectory in trajectories])
        was_cut = [trajectory.completion.finish_reason == "length" for trajectory in trajectories]
        max_tokens = self._config.rollout.max_completion_tokens
        weights = loss_weights(token_counts, torch.tensor(was_cut, dtype=torch.bool), config, max_tokens).tolist()
        weighted = [
            replace(trajectory, weight=weight) for trajectory, weight in zip(trajectories, weights, strict=True)
        ]

        is_regularised = learns_without_advantage(config)
        needed = {}
        for trajectory in weighted:
            if trajectory.weight and (trajectory.advantage or is_regularised):
                needed[trajectory.key] = trajectory
        if weighted and not needed:
            # One is passed all the same, since it measures logprob_gap, and Adam steps on its momentum.
            heaviest = max(weighted, key=lambda trajectory: trajectory.weight)
            needed[heaviest.key] = heaviest

        kept = []
        for group in minibatch:
            own = tuple(needed[trajectory.key] for trajectory in group.trajectories if trajectory.key in needed)
            if own:
                kept.append(Work(group.prompt, own))
        return kept

    def _update(self, minibatch: Sequence[Work], loss: GrpoLoss, rate: float, step: int) -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float)
        for reported in self._policy.fetch(self._start(self._policy, Backend.forward_backward, minibatch, loss)):
            for name, value in reported.items():
                sums[name] += value
        sums["learning_rate"] = rate
        sums["unshared_tokens"] = sum(group.unshared_token_count for group in minibatch)

        if not any(trajectory.weight for group in minibatch for trajectory in group.trajectories):
            log.warning("step %d: skipped an update in which every completion is masked", step)
            self._policy.call(Backend.discard_gradient)
            sums["empty"] = 1
            return sums
        gradient_norm = self._policy.call(Backend.step, rate)[0]
        if math.isfinite(gradient_norm):
            sums["applied"] = 1
            sums["grad_norm"] = gradient_norm
        else:
            log.warning("step %d: skipped an update whose gradient is not finite", step)
            sums["non_finite"] = 1
        return sums

    def _start(
        self,
        workers: WorkerGroup[Backend],
        method: Callable[Concatenate[Backend, Sequence[Work], P], Returned],
        work: Sequence[Work],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[Handle[Returned]]:
        """Start a call on every rank, each with the share of the work that falls to its data-parallel rank."""
        data_ranks = self._data_ranks[workers]
        shares = share(work, max(data_ranks) + 1)
        return [workers.submit(rank, method, shares[index], *args, **kwargs) for rank, index in enumerate(data_ranks)]


def _summarise(updates: Sequence[dict[str, float]]) -> dict[str, float]:
    """The step's metrics. An update whose gradient was not finite counts in none but its own."""
    finite_updates = [update for update in updates if not update["non_finite"]]

    def total(name: str) -> float:
        return sum(update[name] for update in finite_updates)

    per_token = ["kl", "entropy", "clip_share", "logprob_gap"]
    if any("teacher_kl" in update for update in updates):
        per_token.append("teacher_kl")
    metrics = {}
    for name in ("loss", "grad_norm"):
        metrics[name] = total(name) / max(1, total("applied"))
    for name in per_token:
        metrics[name] = total(name) / max(1, total("tokens"))
    metrics["updates/applied"] = int(total("applied"))
    metrics["updates/empty"] = int(total("empty"))
    metrics["updates/non_finite"] = len(updates) - len(finite_updates)
    metrics["learning_rate"] = updates[-1]["learning_rate"]
    metrics["tokens/trained"] = int(total("packed_tokens"))
    unshared_tokens = total("unshared_tokens")
    metrics["tokens/saved_share"] = 1 - total("packed_tokens") / unshared_tokens if unshared_tokens else 0.0
    return metrics
