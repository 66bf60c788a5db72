"""Runs in the tests' own process get forked workers, since a fresh one's imports take longer than a tiny run.

Workers start as they do for a user in tests/distributed, wherever `vlrl` has a process of its own, and in a test that
asks for `fresh_workers`.
"""

import pytest

from tests.support.forks import ForkedChild, workers_started_as
from vlrl.workers.child import Child


@pytest.fixture(scope="package", autouse=True)
def forked_workers():
    with workers_started_as(ForkedChild):
        yield


@pytest.fixture
def fresh_workers():
    with workers_started_as(Child):
        yield
