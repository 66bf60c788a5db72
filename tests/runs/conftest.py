"""Runs in the tests' own process get forked workers, since a fresh one's imports take longer than a tiny run.

Workers start as they do for a user in tests/unit and tests/distributed, wherever `vlrl` has a process of its own, and
in a test that asks for `fresh_workers`.
"""

import pytest

from tests.support.forks import ForkedChild, start_server
from vlrl.workers import jobs, process
from vlrl.workers.child import Child


def start_workers_with(kind, monkeypatch):
    monkeypatch.setattr(jobs, "Child", kind)
    monkeypatch.setattr(process, "Child", kind)


@pytest.fixture(scope="package", autouse=True)
def forked_workers():
    start_server()
    with pytest.MonkeyPatch.context() as monkeypatch:
        start_workers_with(ForkedChild, monkeypatch)
        yield


@pytest.fixture
def fresh_workers(monkeypatch):
    start_workers_with(Child, monkeypatch)
