"""The collector's scheduling, over an engine whose requests finish when the test says so."""

import time
from concurrent.futures import Future, wait
from contextlib import closing

import numpy as np
import pytest

from tests.support.scored import group, make_config, outcome
from vlrl.errors import RunError
from vlrl.rollout import collector
from vlrl.rollout.collector import Collector
from vlrl.rollout.rollouts import Rollouts
from vlrl.types import Group, ScoredGroup


class ScriptedEngines:
    def __init__(self, finishes):
        """`finishes(row, self)` says whether a running request ends at this poll."""
        self.finishes = finishes
        self.running = []
        self.submitted = {}  # For each row, this is the weights' version at the time that it was submitted.
        self.version = 0
        self.deadline = time.monotonic() + 20

    def submit(self, requests, sampling):
        self.running += requests
        self.submitted |= {request.prompt.row: self.version for request in requests}

    def poll(self):
        assert time.monotonic() < self.deadline, f"stuck on {[request.prompt.row for request in self.running]}"
        time.sleep(0.001)
        done = [request for request in self.running if self.finishes(request.prompt.row, self)]
        self.running = [request for request in self.running if request not in done]
        return [Group(slot=request.slot, prompt=request.prompt, completions=()) for request in done]

    def abort(self):
        self.running = []

    def sync(self, version):
        self.version = version


def collecting(engines, config=None):
    def score(generated, _progress):
        scored = Future()
        scored.set_result(ScoredGroup(**vars(generated), outcomes=()))
        return scored

    return closing(Collector(config or make_config(), engines, None, {}, score))


def prompts(rows):
    return [group(outcome(0), row=row, images=(np.zeros((10, 10, 3), np.uint8),)).prompt for row in rows]


def batches(rows):
    return (prompts(range(start, start + 4)) for start in range(0, rows, 4))


def test_a_long_answer_does_not_hold_back_later_rows_of_an_evaluation():
    def first_row_waits_for_the_last(row, engines):
        return row != 0 or 39 in engines.submitted

    with collecting(ScriptedEngines(first_row_waits_for_the_last)) as rollouts:
        groups = list(rollouts.evaluate(batches(40), 0, range(40)))
    assert [scored.slot for scored in groups] == list(range(40))
    assert [scored.prompt.row for scored in groups] == list(range(40))


@pytest.mark.parametrize(
    ("bound", "value"),
    [("_EVAL_HELD_BYTES", 3000), ("_EVAL_SEQUENCES_PER_REPLICA", 10), ("_EVAL_HELD_ROWS_PER_REPLICA", 10)],
)
def test_an_evaluation_reads_only_so_far_ahead(monkeypatch, bound, value):
    monkeypatch.setattr(collector, bound, value)
    ahead = []  # This gets the number of rows that have been read, each time that the collector waits.
    engines = ScriptedEngines(lambda *_: bool(ahead))  # No request ends before the first wait.
    rows_read = 0

    def counted_batches():
        nonlocal rows_read
        for batch in batches(40):
            rows_read += len(batch)
            yield batch

    def noting_wait(*arguments):
        ahead.append(rows_read)
        return wait(*arguments)

    monkeypatch.setattr(collector, "wait", noting_wait)
    with collecting(engines) as rollouts:
        assert len(list(rollouts.evaluate(counted_batches(), 0, range(40)))) == 40
    assert ahead[0] == 12


def test_under_lag_the_next_step_joins_a_step_that_still_runs_and_no_step_starts_too_early():
    # Step s has rows 10s and 10s + 1. The second ends only once the next step has begun.
    engines = ScriptedEngines(lambda row, engines: row % 10 == 0 or row > 40 or row + 9 in engines.submitted)
    config = make_config(rollout={"prompts_per_step": 2, "max_lag_steps": 1, "colocate": False})
    with collecting(engines, config) as started:
        rollouts = Rollouts(config, started, lambda step, _: prompts([10 * step, 10 * step + 1]), total_steps=4)
        for step in range(1, 5):
            rollouts.publish(step - 1)
            groups = rollouts.take(step).groups
            assert [scored.slot for scored in groups] == [0, 1]
            assert [scored.prompt.row for scored in groups] == [10 * step, 10 * step + 1]
    assert [engines.submitted[10 * step] for step in range(1, 5)] == [0, 0, 1, 2]


def test_an_engines_failure_reaches_the_caller_and_aborts_the_rest():
    def fail(*_):
        raise RunError("it broke")

    engines = ScriptedEngines(fail)
    with collecting(engines) as rollouts, pytest.raises(RunError, match="it broke"):
        list(rollouts.evaluate(batches(8), 0, range(8)))
    assert not engines.running
