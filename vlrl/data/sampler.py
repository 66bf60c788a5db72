"""Which rows each step trains on: a pure function of seed, step and attempt."""

import math
import zlib
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlrl.config.schema import Config
from vlrl.data.dataset import Dataset
from vlrl.data.prompts import Pending
from vlrl.errors import UserError
from vlrl.types import Prompt

# Each of these names an independent stream of random numbers.
CYCLE = 0
REDRAW = 1
SLOTS = 2
_REMEMBERED_STEPS = 16  # The sampler keeps the spans of the steps that are nearer than this to the latest.


class Quotas:
    """How many prompts each domain gets in a step. Fractions carry forward, so no domain is starved.

    Each domain gets the whole part of its share in every step, and is owed the fraction. The slots that are left go
    to the domains that are owed most. Shares and debts are counted in whole units, since integers do not drift.
    """

    def __init__(self, weights: Mapping[str, Fraction], prompts_per_step: int) -> None:
        total = sum(weights.values())
        shares = {name: weights[name] * prompts_per_step / total for name in sorted(weights)}
        self._units_per_prompt = math.lcm(*(share.denominator for share in shares.values()))
        self._units_per_step = {name: int(share * self._units_per_prompt) for name, share in shares.items()}
        self._fractions = {}
        for name, units in self._units_per_step.items():
            fraction = units % self._units_per_prompt
            if fraction:
                self._fractions[name] = fraction
        self._spare_slots = sum(self._fractions.values()) // self._units_per_prompt
        self._rewind()

    def _rewind(self) -> None:
        self._steps = 0
        self._owed = dict.fromkeys(self._fractions, 0)

    def spans(self, step: int) -> dict[str, range]:
        """For each domain, the step's positions in that domain's endless stream of rows."""
        if step - 1 < self._steps:
            self._rewind()
        while self._steps < step - 1:
            self._steps += 1
            self._owed = self._after_step(self._owed)
        before = self._drawn(step - 1, self._owed)
        after = self._drawn(step, self._after_step(self._owed))
        return {name: range(before[name], after[name]) for name in before}

    def _after_step(self, owed: dict[str, int]) -> dict[str, int]:
        """What each domain is owed one step later."""
        owed = {name: owed[name] + fraction for name, fraction in self._fractions.items()}
        most_owed_first = sorted(owed, key=lambda name: owed[name], reverse=True)
        for name in most_owed_first[: self._spare_slots]:
            owed[name] -= self._units_per_prompt
        return owed

    def _drawn(self, steps: int, owed: dict[str, int]) -> dict[str, int]:
        """How many prompts each domain has had after so many steps."""
        drawn = {}
        for name, units in self._units_per_step.items():
            paid_units = units * steps - owed.get(name, 0)
            drawn[name] = paid_units // self._units_per_prompt
        return drawn


class _Cycle(NamedTuple):
    """One pass over all of a domain's rows."""

    number: int
    shuffled_rows: NDArray[np.int64]


class Sampler:
    """Draws each step's prompts as a function of the seed and the step. It is not thread-safe."""

    def __init__(self, dataset: Dataset, config: Config) -> None:
        self._dataset = dataset
        self._seed = config.seed
        weights = {}
        for name, rows in dataset.rows_by_domain.items():
            probability = config.domains[name].probability
            if probability is None:  # The domain then gets its share of the rows.
                weights[name] = Fraction(rows)
            elif probability != 0:
                weights[name] = Fraction(str(probability))
        if not weights:
            raise UserError("data.train has no usable row in a domain with a probability above 0")
        self.trainable_rows = sum(dataset.rows_by_domain[name] for name in weights)
        self._quotas = Quotas(weights, config.rollout.prompts_per_step)
        self._cycles: dict[str, _Cycle] = {}
        self._spans: dict[int, dict[str, range]] = {}
        self._ahead: dict[int, Pending] = {}

    def prompts(self, step: int, attempt: int = 0) -> list[Prompt]:
        """Return a step's prompts, and start decoding those of the next. Steps count from 1."""
        if step < 1 or attempt < 0:
            raise ValueError(f"steps count from 1 and attempts from 0; got step {step}, attempt {attempt}")
        current = self._loading(step, attempt)
        self._ahead = {step + 1: self._loading(step + 1, attempt=0)}
        return self._dataset.loader.finish(current)

    def _loading(self, step: int, attempt: int) -> Pending:
        """Start loading these rows, unless that was done ahead."""
        if attempt == 0 and step in self._ahead:
            return self._ahead[step]
        return self._dataset.start_loading(self._indices(step, attempt))

    def _indices(self, step: int, attempt: int) -> list[int]:
        indices = []
        for name, span in self._step_spans(step).items():
            rows = [self._row_at(name, position) for position in span]
            if attempt > 0 and rows:
                rows = self._redraw(name, rows, step, attempt)
            indices += rows
        # The domains are mixed, so that every update of the step sees all of them.
        return self._random(SLOTS, "", step, attempt).permutation(indices).tolist()

    def _step_spans(self, step: int) -> dict[str, range]:
        # With lag, a step is redrawn after later ones were drawn; going back would count from step 1 again.
        if step not in self._spans:
            self._spans = {near: spans for near, spans in self._spans.items() if abs(near - step) < _REMEMBERED_STEPS}
            self._spans[step] = self._quotas.spans(step)
        return self._spans[step]

    def _row_at(self, name: str, position: int) -> int:
        """The row at this position of the domain's stream, which shuffles all its rows anew for each cycle."""
        rows = self._dataset.indices_by_domain[name]
        number, place = divmod(position, len(rows))
        cycle = self._cycles.get(name)
        if cycle is None or cycle.number != number:
            cycle = _Cycle(number, self._random(CYCLE, name, number).permutation(rows))
            self._cycles[name] = cycle
        return int(cycle.shuffled_rows[place])

    def _redraw(self, name: str, first_rows: list[int], step: int, attempt: int) -> list[int]:
        """Rows that no earlier attempt of this step drew, for as long as the domain has any."""
        rows = self._dataset.indices_by_domain[name]
        other_rows = rows[~np.isin(rows, first_rows)]
        shuffled = self._random(REDRAW, name, step).permutation(other_rows)
        queue = np.concatenate([shuffled, np.array(first_rows)])
        start = (attempt - 1) * len(first_rows)
        places = np.arange(start, start + len(first_rows))
        return queue.take(places, mode="wrap").tolist()

    def _random(self, stream: int, name: str, *counters: int) -> np.random.Generator:
        key = (stream, zlib.crc32(name.encode()), *counters)
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=key))
