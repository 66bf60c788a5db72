"""Nearly every test of the data starts a worker, and a fresh one's imports would take most of the tests' time."""

import pytest

from tests.support.forks import ForkedChild, start_server
from vlrl.workers import jobs, process


@pytest.fixture(scope="package", autouse=True)
def forked_workers():
    start_server()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(jobs, "Child", ForkedChild)
        monkeypatch.setattr(process, "Child", ForkedChild)
        yield
