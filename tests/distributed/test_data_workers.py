"""Workers fail loudly, stay light and never outlive the run."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.support.data import all_prompts, check, encoded, questions, write_parquet
from vlrl.errors import RunError
from vlrl.workers.jobs import WorkerPool

# It has no __main__ guard, and its worker is busy when the parent dies.
SCRIPT = """
import os, time
from vlrl.workers.jobs import WorkerPool
pool = WorkerPool(1)
while True:
    try:
        print(pool.submit(os.getpid).result(), flush=True)
        time.sleep(60)
    except KeyboardInterrupt:
        worker = pool.submit(os.getpid).result()
        pool.submit(time.sleep, 60)
        time.sleep(0.1)
        print(worker, flush=True)
        time.sleep(60)
"""


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_crash_is_an_error_and_the_pool_goes_on():
    pool = WorkerPool(1)
    try:
        with pytest.raises(RunError, match="exit status 3"):
            pool.submit(os._exit, 3).result()
        with pytest.raises(RunError, match="ZeroDivisionError"):
            pool.submit(divmod, 1, 0).result()
        worker = pool.submit(os.getpid).result()
        pool.submit(time.sleep, 600)
    finally:
        pool.close()
    assert not psutil.pid_exists(worker)


SLOW_BUT_MOVING = "import time, vlrl.workers.jobs as w\nfor _ in w.reporting(range(10)): time.sleep(0.3)"


def test_a_worker_that_hangs_is_replaced_then_reported_and_a_slow_one_is_left(caplog):
    pool = WorkerPool(1, timeout_seconds=2)
    try:
        os.kill(first := pool.submit(os.getpid).result(), signal.SIGSTOP)
        assert pool.submit(len, bytes(1 << 24)).result() == 1 << 24  # more than the socket takes at once
        assert "hung for 2 s" in caplog.text
        assert not psutil.pid_exists(first)
        with pytest.raises(RunError, match=r"hung for 2 s \(data.timeout_seconds\) loading row 7"):
            pool.submit(time.sleep, 600, about="loading row 7").result()
        assert pool.submit(exec, SLOW_BUT_MOVING, {}).result() is None
    finally:
        pool.close()


def test_a_worker_ignores_ctrl_c_and_dies_with_a_killed_parent(tmp_path):
    (script := tmp_path / "run.py").write_text("import signal; signal.signal(2, signal.default_int_handler)" + SCRIPT)
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, start_new_session=True) as parent:
        try:
            worker = int(parent.stdout.readline())
            os.killpg(parent.pid, signal.SIGINT)  # as a terminal does
            assert int(parent.stdout.readline()) == worker
        finally:
            parent.kill()
    deadline = time.monotonic() + 20
    while is_running(worker) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running(worker)


def test_workers_load_no_torch(tmp_path, tiny_vl):
    before = set(psutil.Process().children())
    path = write_parquet(tmp_path / "a.parquet", questions(2, image=encoded()))
    with check(tiny_vl, path, {"main": {"rewards": ["math"]}}) as result:
        assert len(all_prompts(result)) == 2
        (guard,) = set(psutil.Process().children()) - before
        (worker,) = guard.children()
        libraries = " ".join(mapped.path for mapped in worker.memory_maps())
    assert "_imaging" in libraries
    assert "libtorch" not in libraries
    assert "/tokenizers/" not in libraries
    assert not worker.is_running()
