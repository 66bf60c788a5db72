"""One domain's course through a run, in the terms that the checks of the diagnosis share."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from statistics import fmean, stdev
from typing import NamedTuple

from vlrl.report.comparison import Pair, changed_settings, shared_rows
from vlrl.report.outlines import ERROR, RIGHT, WRONG, SampleOutline
from vlrl.report.reading import Run, StoredGroup

_MIN_RECENT_STEPS = 10
MAX_RECENT_STEPS = 50
_MAX_ERROR_RATE = 0.1  # Above this, a step's mean reward says more about the errors than about the model.
_SOLVED_SHARE = 0.8
MIN_GAIN = 0.05  # A smaller change in the mean reward counts as none.
STANDARD_ERRORS = 3


class Change(NamedTuple):
    """How a mean reward moved."""

    before: float
    after: float
    standard_error: float

    @property
    def gain(self) -> float:
        return self.after - self.before

    @property
    def is_a_rise(self) -> bool:
        return self.gain >= max(MIN_GAIN, STANDARD_ERRORS * self.standard_error)


class History:
    def __init__(self, run: Run, domain: str) -> None:
        self.run = run
        self.domain = domain
        recent_count = min(max(run.last_step // 5, _MIN_RECENT_STEPS), MAX_RECENT_STEPS)
        self.recent_steps = range(max(run.last_step - recent_count + 1, 1), run.last_step + 1)

    def key(self, name: str) -> str:
        """The config key of one of the domain's settings."""
        return f"domains.{self.domain}.{name}"

    def recent_values(self, metric: str) -> list[float]:
        return self.run.series(metric).between(self.recent_steps.start, self.run.last_step)

    @cached_property
    def recent_groups(self) -> list[StoredGroup]:
        return self.run.recorded(self.domain, self.recent_steps)

    @cached_property
    def last_rows(self) -> list[StoredGroup]:
        """The domain's rows in the last evaluation."""
        return self.run.last_evaluation.of(self.domain) if self.run.last_evaluation else []

    @cached_property
    def training_rewards(self) -> dict[int, float]:
        """The mean reward by step, without the steps in which many rewards failed."""
        error_rates = self.run.series(f"error_rate/{self.domain}").by_step()
        rewards = self.run.series(f"reward/{self.domain}").by_step()
        return {step: reward for step, reward in rewards.items() if error_rates.get(step, 0) <= _MAX_ERROR_RATE}

    @cached_property
    def held_out_rewards(self) -> dict[int, float]:
        """The mean reward by step, of the evaluations that can be compared with the last."""
        last = self.run.last_evaluation
        entries = self.run.held_out(self.domain)
        if not last or last.step not in entries:
            return {}
        rewards = {}
        for step, entry in entries.items():
            if not changed_settings(self.run.evaluations[step], last):
                rewards[step] = entry["reward"]
        return rewards

    @cached_property
    def is_solved(self) -> bool:
        """Whether the model gets most rows right by now."""
        share = right_share(self.recent_groups or self.last_rows)
        return share is not None and share >= _SOLVED_SHARE

    @cached_property
    def is_learning(self) -> bool:
        """Whether training reward rose in the later half of the run."""
        change = self.training_change(self.run.last_step // 2, self.run.last_step)
        return change is not None and change.is_a_rise

    def pairs_since(self, step: int) -> list[Pair]:
        """The domain's rows in that step's evaluation and in the last, but for those on which a reward failed."""
        assert self.run.last_evaluation
        pairs = []
        for pair in shared_rows(self.run.evaluations[step], self.run.last_evaluation):
            has_error = pair.before.outline.count(ERROR) or pair.after.outline.count(ERROR)
            if pair.after.outline.domain == self.domain and not has_error:
                pairs.append(pair)
        return pairs

    def held_out_change(self, step: int) -> Change | None:
        """From that step's evaluation to the last, paired row by row."""
        pairs = self.pairs_since(step)
        if len(pairs) < 2:
            return None
        before = fmean(pair.before.outline.mean_reward for pair in pairs)
        after = fmean(pair.after.outline.mean_reward for pair in pairs)
        standard_error = stdev(pair.change for pair in pairs) / math.sqrt(len(pairs))
        return Change(before, after, standard_error)

    def training_change(self, after_step: int, last_step: int) -> Change | None:
        """How the reward changed from the first fifth of these steps to their last fifth."""
        rewards = [reward for step, reward in self.training_rewards.items() if after_step < step <= last_step]
        if len(rewards) < 4:
            return None
        count = max(2, len(rewards) // 5)
        return Change(fmean(rewards[:count]), fmean(rewards[-count:]), step_noise(rewards) * math.sqrt(2 / count))


def step_noise(values: Sequence[float]) -> float:
    """The standard deviation of one step's value, from the differences of neighbours, which a trend hardly moves."""
    return math.sqrt(fmean((later - earlier) ** 2 for earlier, later in pairwise(values)) / 2)


def samples_of(groups: Iterable[StoredGroup]) -> list[SampleOutline]:
    return [sample for group in groups for sample in group.outline.samples]


def right_share(groups: Iterable[StoredGroup]) -> float | None:
    """The share that is right, of the samples that a reward graded. None if there are none."""
    graded = [sample.result == RIGHT for sample in samples_of(groups) if sample.result in (RIGHT, WRONG)]
    return fmean(graded) if graded else None


def showing(symptom: str, groups: Iterable[StoredGroup]) -> list[StoredGroup]:
    return [group for group in groups if symptom in group.outline.symptoms]


def steps_text(steps: range) -> str:
    return f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
