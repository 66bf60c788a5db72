import functools
import gc
import os
import sys

import pytest
from filelock import FileLock

from tests.support.forks import HAS_CPU_VLLM, ForkedChild, start_server

gc.set_threshold(50_000)  # as the command line does


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """A temporary folder that is the same in all parallel test processes."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(shared_folder):
    os.environ["VLRL_CACHE_DIR"] = str(shared_folder / "cache")
    for name in ("MAX_PIXELS", "MIN_PIXELS"):
        os.environ.pop(name, None)


@pytest.fixture(autouse=True)
def isolated_imports(monkeypatch):
    """A user's file puts its folder on the path, where a later test would find a module of the same name."""
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A model type's tiny folder, written on first use."""
    from tests.support.tiny import write_model

    return functools.cache(lambda kind, **options: write_model(tmp_path_factory.mktemp(kind), kind, **options))


@pytest.fixture(scope="session")
def tiny_vl(tiny_model):
    return tiny_model("qwen2_5_vl")


@pytest.fixture(scope="session")
def tiny_text(tiny_model):
    return tiny_model("qwen3")


@pytest.fixture(scope="session")
def demo_config(shared_folder):
    """The quick start's config, with its scenes and its model that knows the answer format."""
    from vlrl.demo import prepare

    with FileLock(shared_folder / "demo.lock"):  # the first test process to need it builds it
        return prepare(shared_folder / "demo", 42)


@pytest.fixture
def forked_vllm(monkeypatch):
    """On a CPU, vLLM starts in a fork that has already imported it. This serves tests that are not about processes."""
    if HAS_CPU_VLLM:
        start_server()
        monkeypatch.setattr("vlrl.engines.vllm.engine.Child", ForkedChild)


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection would walk through all that the tests have imported.


def pytest_collection_modifyitems(items):
    """The longest files go first, so that parallel test processes end together."""
    longest = ["test_parallel.py", "test_resume.py", "test_recipes.py", "test_train.py", "test_ray.py"]
    longest += ["test_engine.py", "test_server.py", "test_engines.py"]
    items.sort(key=lambda item: longest.index(item.path.name) if item.path.name in longest else len(longest))
