"""Nearly every test of the data starts a worker, and a fresh one's imports would take most of the tests' time."""

import pytest

from tests.support.forks import ForkedChild, workers_started_as


@pytest.fixture(scope="package", autouse=True)
def forked_workers():
    with workers_started_as(ForkedChild):
        yield
