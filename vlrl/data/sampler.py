"""Which rows each step trains on: a pure function of seed, step and attempt."""

import math
import zlib
from collections.abc import Mapping
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from vlrl.config.schema import Config
from vlrl.data.dataset import Dataset
from vlrl.data.prompts import Pending
from vlrl.errors import UserError
from vlrl.types import Prompt

CYCLE, REDRAW, SLOTS = range(3)  # Each names an independent stream of random numbers.


class Quotas:
    """How many prompts each domain gets in a step. Fractions carry forward, so no domain is starved."""

    def __init__(self, weights: Mapping[str, Fraction], prompts_per_step: int) -> None:
        total = sum(weights.values())
        shares = {name: weights[name] * prompts_per_step / total for name in sorted(weights)}
        self._unit = math.lcm(*(share.denominator for share in shares.values()))  # Integers do not drift.
        self._per_step = {name: int(share * self._unit) for name, share in shares.items()}
        self._fractions = {name: share % self._unit for name, share in self._per_step.items() if share % self._unit}
        self._spare_slots = sum(self._fractions.values()) // self._unit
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
        owed = {name: owed[name] + fraction for name, fraction in self._fractions.items()}
        for name in sorted(owed, key=owed.__getitem__, reverse=True)[: self._spare_slots]:
            owed[name] -= self._unit
        return owed

    def _drawn(self, steps: int, owed: dict[str, int]) -> dict[str, int]:
        return {name: (share * steps - owed.get(name, 0)) // self._unit for name, share in self._per_step.items()}


class Sampler:
    """Draws each step's prompts as a function of the seed and the step. Not thread-safe."""

    def __init__(self, dataset: Dataset, config: Config) -> None:
        self._dataset = dataset
        self._seed = config.seed
        weights = {}
        for name, rows in dataset.rows_by_domain.items():
            probability = config.domains[name].probability
            if probability != 0:
                weights[name] = Fraction(rows) if probability is None else Fraction(str(probability))
        if not weights:
            raise UserError("data.train has no usable row in a domain with a probability above 0")
        self.trainable_rows = sum(dataset.rows_by_domain[name] for name in weights)
        self._quotas = Quotas(weights, config.rollout.prompts_per_step)
        self._cycles: dict[str, tuple[int, NDArray[np.int64]]] = {}
        self._spans: dict[int, dict[str, range]] = {}
        self._ahead: dict[int, Pending] = {}

    def prompts(self, step: int, attempt: int = 0) -> list[Prompt]:
        """Steps count from 1. Also starts decoding the next step's prompts."""
        if step < 1 or attempt < 0:
            raise ValueError(f"steps count from 1 and attempts from 0; got step {step}, attempt {attempt}")
        current = self._ahead.get(step) if attempt == 0 else None
        current = current or self._dataset.start_loading(self._indices(step, attempt))
        self._ahead = {step + 1: self._ahead.get(step + 1) or self._dataset.start_loading(self._indices(step + 1, 0))}
        return self._dataset.loader.finish(current)

    def _indices(self, step: int, attempt: int) -> list[int]:
        indices = []
        for name, span in self._step_spans(step).items():
            first = [self._row_at(name, position) for position in span]
            indices += self._redraw(name, first, step, attempt) if attempt and first else first
        # Mixed, so that every mini-batch of the step sees every domain.
        return self._random(SLOTS, "", step, attempt).permutation(indices).tolist()

    def _step_spans(self, step: int) -> dict[str, range]:
        # With lag, a step is redrawn after later ones were drawn; going back would count from step 1 again.
        if step not in self._spans:
            self._spans = {near: spans for near, spans in self._spans.items() if abs(near - step) < 16}
            self._spans[step] = self._quotas.spans(step)
        return self._spans[step]

    def _row_at(self, name: str, position: int) -> int:
        rows = self._dataset.indices_by_domain[name]
        cycle, place = divmod(position, len(rows))
        if name not in self._cycles or self._cycles[name][0] != cycle:
            self._cycles[name] = cycle, self._random(CYCLE, name, cycle).permutation(rows)
        return int(self._cycles[name][1][place])

    def _redraw(self, name: str, first: list[int], step: int, attempt: int) -> list[int]:
        """Rows that no earlier attempt of this step drew, for as long as the domain has any."""
        rows = self._dataset.indices_by_domain[name]
        fresh = self._random(REDRAW, name, step).permutation(rows[~np.isin(rows, first)])
        places = np.arange(len(first)) + (attempt - 1) * len(first)
        return np.concatenate([fresh, np.array(first)]).take(places, mode="wrap").tolist()

    def _random(self, stream: int, name: str, *counters: int) -> np.random.Generator:
        key = (stream, zlib.crc32(name.encode()), *counters)
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=key))
