"""Scoring groups in worker processes while the caller goes on."""

from __future__ import annotations

import pickle
from array import array
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import chain, cycle
from typing import TYPE_CHECKING, Any, Protocol, Self

from vlrl.errors import suggest
from vlrl.rewards.checked_score import CheckedScore
from vlrl.rewards.outcomes import combine, unanswered
from vlrl.rewards.registry import Reward, scores_groups
from vlrl.system.futures import then
from vlrl.types import BoxFrame, Completion, Group, Outcome, Prompt, Sample, ScoredGroup, Turn
from vlrl.workers.pool import Limits, PoolSpec
from vlrl.workers.protocol import ItemResults
from vlrl.workers.supervisor import Supervisor

if TYPE_CHECKING:
    from vlrl.config.sections.domains import DomainConfig


class Scorer(Protocol):
    """Scores groups somewhere: in this machine's workers, or on a Ray cluster's."""

    def wait_ready(self) -> None: ...

    def submit(self, domain: str, samples: Sequence[Sample]) -> Future[tuple[Outcome, ...]]: ...


class Router:
    """Sends each group to its domain's reward workers. The constructor does not wait for them to load."""

    def __init__(self, domains: Mapping[str, DomainConfig], cluster: Scorer | None = None) -> None:
        """Domains with `workers: 0` run here. The others go to `cluster`, if there is one."""
        self._domains = dict(domains)
        self._cluster = cluster
        specs = {}
        for name, domain in domains.items():
            runs_on_cluster = cluster and domain.workers
            if domain.rewards and not runs_on_cluster:
                specs[name] = PoolSpec(f"domains.{name}.rewards", Limits.of(domain), _rewards_of(domain))
        self._workers = Supervisor("reward", specs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def wait_ready(self) -> None:
        """Block until every worker has loaded its rewards. If one cannot, raise a UserError."""
        self._workers.wait_ready()
        if self._cluster:
            self._cluster.wait_ready()

    def submit(self, domain: str, samples: Sequence[Sample]) -> Future[tuple[Outcome, ...]]:
        """Score one group, from any thread. A reward's faults come back as `Outcome.error`."""
        if domain not in self._domains:
            raise ValueError(f"there is no domain {domain}; {suggest(domain, self._domains)}")
        config = self._domains[domain]
        samples = list(samples)
        if self._cluster and config.workers:
            return self._cluster.submit(domain, samples)
        # A sample whose episode or endpoint failed has nothing to score. It could also break a reward that takes the
        # whole group, and so cost the others their scores.
        healthy = [sample for sample in samples if not sample._error]

        def outcomes(by_call: list[ItemResults]) -> tuple[Outcome, ...]:
            return _outcomes(config, samples, list(chain.from_iterable(by_call)))

        return then(self._workers.submit(domain, _calls(config, healthy)), outcomes)

    def close(self) -> None:
        """Kill the workers. Groups that are not yet scored fail with RunError."""
        self._workers.close()


def _calls(domain: DomainConfig, samples: list[Sample]) -> list[tuple[int, Any]]:
    """Each call is a reward's index and its argument, which is one sample or all of them."""
    calls: list[tuple[int, Any]] = []
    for index, reward in enumerate(domain.rewards):
        if not scores_groups(reward):
            calls += [(index, sample) for sample in samples]
        elif samples:
            calls.append((index, samples))
    return calls


def _outcomes(domain: DomainConfig, samples: list[Sample], scores: list[CheckedScore | str]) -> tuple[Outcome, ...]:
    """`scores` has the first reward's score for each healthy sample, then the second reward's, and so on."""
    scored_places = [place for place, sample in enumerate(samples) if not sample._error]
    scores_by_place: list[list[CheckedScore | str]] = [[] for _ in samples]
    for place, score in zip(cycle(scored_places), scores):
        scores_by_place[place].append(score)
    return tuple(combine(domain, sample, own) for sample, own in zip(samples, scores_by_place, strict=True))


def _rewards_of(domain: DomainConfig) -> list[Reward]:
    return [Reward(reward.type, reward.options) for reward in domain.rewards]


def _call_pickled(function: bytes) -> Any:
    return pickle.loads(function)()


def score_group(
    router: Scorer,
    group: Group,
    responses: Sequence[str],
    box_frame: BoxFrame | None,
    progress: float,
    total_steps: int = 1,
) -> Future[ScoredGroup]:
    """Score a group, given the text of each of its completions."""
    prompt = group.prompt.original or group.prompt
    row = replace(_row_sample(prompt), box_frame=box_frame, progress=progress, _total_steps=total_steps)
    samples = []
    for completion, response in zip(group.completions, responses, strict=True):
        sampled_ids = completion.token_ids[completion.sampled]
        sample = replace(
            row,
            response=response,
            turns=completion.turns or (Turn(text=response),),
            token_count=completion.sampled_count,
            finish_reason=completion.finish_reason,
            ending=completion.ending,
            _error=completion.error,
            _environment_state=completion.environment_state,
            _token_ids=array("i", sampled_ids.tolist()),  # Unlike NumPy's, this array costs a worker no import.
        )
        samples.append(sample)

    def scored_group(outcomes: tuple[Outcome, ...]) -> ScoredGroup:
        return ScoredGroup(slot=group.slot, prompt=prompt, completions=group.completions, outcomes=outcomes)

    return then(router.submit(prompt.domain, samples), scored_group)


def unanswered_group(domain: DomainConfig, slot: int, prompt: Prompt) -> ScoredGroup:
    """Stands for a row that has no response, so that an evaluation counts it."""
    nothing = prompt.token_ids[:0]
    completion = Completion(token_ids=nothing, logprobs=nothing, finish_reason="stop")
    outcome = unanswered(domain, _row_sample(prompt))
    return ScoredGroup(slot=slot, prompt=prompt, completions=(completion,), outcomes=(outcome,))


def _row_sample(prompt: Prompt) -> Sample:
    """What all of a row's samples have in common."""
    return Sample(
        response="",
        ground_truth=prompt.ground_truth,
        messages=prompt.messages,
        row=prompt.columns,
        tag=prompt.tag,
        original_sizes=prompt.original_sizes,
        resized_sizes=prompt.resized_sizes,
        # Unpickling the loader imports the data libraries, which only a reward that reads images should pay for.
        _load_images=partial(_call_pickled, pickle.dumps(prompt.load_images)),
        _load_videos=partial(_call_pickled, pickle.dumps(prompt.load_videos)),
        _text_prompt=prompt.text_prompt,
    )
