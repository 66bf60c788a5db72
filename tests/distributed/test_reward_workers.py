"""Reward workers: real processes, given rewards that misbehave."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest
from PIL import Image

from vlrl import RunError, Sample, UserError
from vlrl.config.schema import Config
from vlrl.config.sections.domains import DomainConfig
from vlrl.rewards import Router, check_rewards, score_group
from vlrl.types import Completion, Group, Media, Prompt

pytestmark = pytest.mark.timeout(120)

USER_CODE = """
import asyncio, functools, os, pathlib, subprocess, sys, time
from vlrl import Score

GO = pathlib.Path("go")

def run(sample):
    return eval(sample.response)  # each test writes the behaviour it needs as the response

async def run_async(sample):
    result = eval(sample.response)
    return await result if asyncio.iscoroutine(result) else result

def wrapped(sample):
    return run_async(sample)

def run_group(samples):
    return eval(samples[0].response)

def spin():
    return sum(range(10**18))  # in C, holding the GIL

def spin_with_child():
    child = subprocess.Popen(["sleep", "600"])
    pathlib.Path("pids.tmp").write_text(f"{os.getpid()} {child.pid}")
    os.rename("pids.tmp", "pids")
    spin()

def fail_first(times, name):
    with open(name, "a") as file:
        file.write("x")
    return 1 / (os.path.getsize(name) > times)

active = 0

async def count_active():
    global active
    active += 1
    await asyncio.sleep(0.3)
    seen, active = active, active - 1
    return seen

def length(sample, scale):
    return Score(scale * len(sample.response), {"words": len(sample.response.split())})

class Constant:
    def __init__(self, value):
        self.value = value

    def __call__(self, sample):
        return self.value
"""


@pytest.fixture(autouse=True)
def user_folder(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(USER_CODE)
    monkeypatch.chdir(tmp_path)
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before, "a worker outlived its router"


def router(*rewards, **settings):
    return Router({"d": DomainConfig(rewards=list(rewards), **{"workers": 1, **settings})})


def submit(pool, *responses, **fields):
    return pool.submit("d", [Sample(response=response, **fields) for response in responses])


def rewards_of(outcomes):
    return [None if outcome.error else outcome.reward for outcome in outcomes]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_weighted_sum_with_every_part_under_its_name():
    length = {"type": "mine.py:length", "scale": 2, "weight": 0.5}
    constant = {"type": "mine:Constant", "name": "logged", "value": 7, "weight": 0}
    with router({"type": "gsm8k", "weight": 3}, length, constant) as pool:
        (outcome,) = submit(pool, "#### 4", ground_truth=4).result()
        assert pool.submit("d", []).result() == ()
        with pytest.raises(ValueError, match="no domain e"):
            pool.submit("e", [])
    assert (outcome.reward, outcome.error, outcome.true_boxes) == (3 + 6, None, None)
    assert outcome.parts == {"gsm8k": 1, "length": 12, "length/words": 2, "logged": 7}


def test_math_from_another_thread_and_a_reward_that_always_raises():
    domains = {"d": DomainConfig(rewards=["math"], workers=1), "e": DomainConfig(rewards=["mine.py:run"], workers=1)}
    with ThreadPoolExecutor(1) as thread:
        pool = thread.submit(Router, domains).result()
    with pool, ThreadPoolExecutor(4) as threads:  # the thread that made the router has ended
        futures = [threads.submit(submit, pool, r"\boxed{\frac{1}{2}}", ground_truth="0.5") for _ in range(8)]
        assert [rewards_of(future.result().result()) for future in futures] == [[1]] * 8
        failed = pool.submit("e", [Sample(response="1 / 0")] * 3).result()
    assert [(outcome.reward, outcome.masked) for outcome in failed] == [(0, True)] * 3
    assert all("Traceback" in outcome.error and "ZeroDivisionError" in outcome.error for outcome in failed)


def test_stuck_math_does_not_use_up_the_pool():
    with router("math", workers=2, timeout_seconds=2) as pool:
        stuck = [submit(pool, r"\boxed{9^{9^{9^9}}}", ground_truth="1") for _ in range(4)]
        good = [submit(pool, rf"\boxed{{{n}}}", ground_truth=n) for n in range(20)]
        assert [rewards_of(future.result()) for future in good] == [[1]] * 20
        assert all("timed out after 2 s" in future.result()[0].error for future in stuck)


def test_each_fault_costs_only_its_own_sample(capfd):
    faults = {
        "spin()": "timed out",
        "os._exit(3)": "crashed (exit status 3)",
        "os.kill(os.getpid(), 9)": "crashed (signal 9",
        "sys.exit()": "SystemExit",
        "float('nan')": "not finite",
        "Score(1, {'p': 1e999})": "part p",
        "'1'": "not a number",
        "None": "not a number",
        "1e308": "beyond",
    }
    with router({"type": "mine.py:run", "weight": 2}, timeout_seconds=1, on_error="mask") as pool:
        first = submit(pool, *(response for fault in faults for response in (fault, "print('chatter') or True")))
        assert rewards_of(submit(pool, "0.25").result()) == [0.5]
        outcomes = first.result()
    assert rewards_of(outcomes) == [None, 2] * len(faults)
    for outcome, why in zip(outcomes[::2], faults.values(), strict=True):
        assert why in outcome.error
        assert outcome.masked
        assert outcome.reward == 0
    out, err = capfd.readouterr()
    assert out == ""
    assert err.count("chatter") == len(faults)


def test_only_the_call_itself_is_timed(tmp_path):
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(1.2)\ndef nap(sample): return time.sleep(0.2) or 1")
    with router("slow.py:nap", timeout_seconds=1) as pool:
        futures = [submit(pool, *"abcdef"), submit(pool, "x" * 5_000_000)]
        assert [rewards_of(future.result()) for future in futures] == [[1] * 6, [1]]


def test_retries(tmp_path):
    with router("mine.py:run", retries=2) as pool:
        assert rewards_of(submit(pool, "fail_first(2, 'a')", "fail_first(3, 'b')").result()) == [1, None]
    assert (tmp_path / "b").read_text() == "xxx"


def test_async_calls_overlap_up_to_the_limit_and_late_ones_are_cancelled():
    with router("mine.py:run_async", {"type": "format", "weight": 0}, concurrency=4, timeout_seconds=1) as pool:
        futures = [submit(pool, *["count_active()"] * 3) for _ in range(3)]
        assert max(outcome.reward for future in futures for outcome in future.result()) == 4
        before, late = submit(pool, "os.getpid()", "asyncio.sleep(60)").result()
        assert "timed out after 1 s" in late.error
        assert rewards_of(submit(pool, "os.getpid()").result()) == [before.reward]


@pytest.mark.parametrize("fault", ["os._exit(1)", "time.sleep(60)"])
def test_an_async_call_that_takes_its_worker_down_is_the_only_error(fault):
    with router("mine.py:run_async", concurrency=4, timeout_seconds=0.5) as pool:
        good = "asyncio.sleep(0.05, 1)"
        assert rewards_of(submit(pool, good, fault, good, good, good).result()) == [1, None, 1, 1, 1]


def test_group_rewards():
    with router({"type": "mine.py:run_group", "per": "group"}) as pool:
        assert rewards_of(submit(pool, "[len(samples), 1e999, Score(1)]", "", "").result()) == [3, None, 1]
        assert all("not a list of 2 scores" in outcome.error for outcome in submit(pool, "[1]", "").result())
        assert rewards_of(submit(pool, "samples.clear() or 1 / 0", "").result()) == [None, None]


@pytest.mark.parametrize("failed_places", [{0}, {1}, {0, 1, 2}])
def test_a_failed_episode_costs_the_rest_of_its_group_nothing(tmp_path, failed_places):
    source = "def counts(completions, environments, **_):\n    return [game.count for game in environments]\n"
    (tmp_path / "counts.py").write_text(source)
    samples = []
    for place in range(3):
        if place in failed_places:
            samples.append(Sample(response="", _error="its reset failed"))
        else:
            samples.append(Sample(response="10", ending="done", _environment_state={"count": 1 + place}))

    with router({"type": "trl", "function": "counts.py:counts"}, {"type": "mine.py:run"}, workers=0) as pool:
        outcomes = pool.submit("d", samples).result()
    for place, outcome in enumerate(outcomes):
        if place in failed_places:
            assert outcome.masked
            assert outcome.error == "its reset failed"
        else:
            assert outcome.reward == 11 + place


def install_plugin(tmp_path, monkeypatch, name):
    info = tmp_path / "site" / "plugin-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[vlrl.rewards]\n{name} = plugin:wrapped\n")
    (info.parent / "plugin.py").write_text(USER_CODE)
    monkeypatch.syspath_prepend(info.parent)
    return Config(model={"path": "m"}, domains={"d": {"rewards": [name]}})


def test_an_entry_point_on_the_callers_import_path(tmp_path, monkeypatch):
    check_rewards(install_plugin(tmp_path, monkeypatch, "plugged"))
    with router("plugged") as pool:
        assert submit(pool, "0.5").result()[0].parts == {"plugged": 0.5}


@pytest.mark.parametrize("name", ["choice", "verl"])
def test_an_entry_point_with_a_built_in_name_is_refused(tmp_path, monkeypatch, name):
    with pytest.raises(UserError, match="write type: plugin:wrapped"):
        check_rewards(install_plugin(tmp_path, monkeypatch, name))


def test_no_workers_means_this_process_and_thread():
    with router("mine.py:run", "mine.py:run_async", workers=0, retries=1) as pool:
        here = submit(pool, "os.getpid()", "1 / 0", "fail_first(1, 'tries')").result()
    assert rewards_of(here) == [2 * os.getpid(), None, 2]
    with router("mine.py:run", workers=0) as pool:
        assert rewards_of(submit(pool, "__import__('threading').get_ident()").result()) == [threading.get_ident()]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_reward_that_changes_its_sample_affects_no_other_call(workers):
    row = {"seen": []}
    truth = [1]
    changes = "sample.row['seen'].append(1) or sample.ground_truth.pop() * len(sample.row['seen'])"
    with router("mine.py:run", {"type": "mine.py:run", "name": "again"}, workers=workers) as pool:
        outcomes = submit(pool, changes, changes, row=row, ground_truth=truth).result()
    assert [outcome.parts for outcome in outcomes] == [{"run": 1, "again": 1}] * 2
    assert (row, truth) == ({"seen": []}, [1])


@pytest.mark.parametrize(
    ("source", "options", "why"),
    [
        ("import no_such_library", {}, "No module named 'no_such_library'"),
        ("import os; os._exit(7)", {}, "exit status 7"),
        ("def f(sample, scale=1): ...", {"scael": 2}, "scael"),
    ],
)
def test_a_reward_that_cannot_load(tmp_path, source, options, why):
    (tmp_path / "bad.py").write_text(source)
    with router({"type": "bad.py:f", **options}, workers=2) as pool:
        early = submit(pool, "x")
        with pytest.raises(UserError, match=f"(?s)^domains.d.rewards: .*{why}"):
            pool.wait_ready()
        assert why in early.result()[0].error


def test_a_failed_sample_keeps_its_true_boxes_and_workers_stay_light():
    truth = [{"bbox_2d": [1, 2, 3, 4], "label": "cat"}]
    sizes = ((10, 10),)
    with router({"type": "detection", "truth_frame": "pixels"}, "accuracy", "mine.py:run") as pool:
        fields = {"ground_truth": str(truth), "original_sizes": sizes, "resized_sizes": sizes}
        failed, heavy = submit(pool, "1 / 0", "len({'torch', 'transformers'} & {*sys.modules})", **fields).result()
    assert (failed.true_boxes[0].corners, failed.predicted_boxes) == ((100, 200, 300, 400), ())
    assert heavy.parts["run"] == 0


def group_of(*texts, **fields):
    """Tokens are code points, and 0 is the end of the turn."""
    prompt = Prompt(file="f", row=0, tag="t", domain="d", token_ids=np.zeros(1), **fields)
    ids = [np.array([*map(ord, text)]) for text in texts]
    completions = [Completion(token_ids=i, logprobs=0 * i, finish_reason="length" if i[-1] else "stop") for i in ids]
    return Group(slot=5, prompt=prompt, completions=tuple(completions))


def score(pool, group, *rest):
    texts = ["".join(map(chr, completion.token_ids)).removesuffix("\0") for completion in group.completions]
    return score_group(pool, group, texts, *rest)


def test_format_over_several_lines_with_and_without_the_end_of_turn():
    text = "<think>a\nb</think>\n<answer>9</answer>"
    group = group_of(text + "\0", text, text.removesuffix("</answer>"))
    with router("format") as pool:
        scored = score(pool, group, "pixels", 0).result()
    assert (rewards_of(scored.outcomes), scored.slot, scored.completions) == ([1, 1, 0], 5, group.completions)


def test_a_reward_sees_the_whole_sample():
    expected = ["sample.images[0].size == sample.original_sizes[0] == (9, 5)", "sample.resized_sizes == ((4, 2),)"]
    expected += ["(sample.ground_truth, sample.row, sample.tag) == (3, {'level': 2}, 't')"]
    expected += ["(sample.progress, sample.box_frame, sample.finish_reason) == (0.5, 'grid_1000', 'length')"]
    expected += ["sample.token_count == len(sample.response) and sample.messages[0]['content'] == 'hi'"]
    images = {"media": (Media.of_image(np.zeros((2, 4, 3)), (9, 5)),)}
    images["load_images"] = partial(list, [Image.new("RGB", (9, 5))])
    messages = ({"role": "user", "content": "hi"},)
    group = group_of(*expected, ground_truth=3, columns={"level": 2}, messages=messages, **images)
    with router("mine.py:run") as pool:
        assert rewards_of(score(pool, group, "grid_1000", 0.5).result().outcomes) == [1] * 5


def test_closing_fails_unfinished_groups_and_ends_a_rewards_children(tmp_path):
    with router("mine.py:run", timeout_seconds=600) as pool:
        future = score(pool, group_of("spin_with_child()"), "pixels", 0)
        wait_until((tmp_path / "pids").exists)
    assert isinstance(future.exception(), RunError)
    with pytest.raises(RunError):
        submit(pool, "1")
    wait_until(lambda: all(gone(int(pid)) for pid in (tmp_path / "pids").read_text().split()))


DAEMON = "int(subprocess.check_output('setsid env -i sleep 600 >&- 2>&- & echo $!', shell=True))"


@pytest.mark.parametrize("ending", ["1", "os._exit(3)", "spin()"])
def test_a_rewards_daemon_ends_with_its_worker(ending):
    with router("mine.py:run", timeout_seconds=2) as pool:
        daemon = int(submit(pool, DAEMON).result()[0].reward)
        assert not gone(daemon)
        submit(pool, ending).result()
        assert gone(daemon) == (ending != "1")
    assert gone(daemon)


def test_domains_share_workers_which_multiply_only_while_calls_wait(monkeypatch):
    def workers():
        return len(set(psutil.Process().children()) - before)

    before = set(psutil.Process().children())
    monkeypatch.setattr("vlrl.workers.pool.SHRINK_AFTER_SECONDS", 0.5)
    rewards = {f"d{n}": [{"type": "mine.py:Constant", "value": n}, "mine.py:run"] for n in range(30)}
    rewards |= {f"built in {n}": [{"type": "format", "weight": n}] for n in range(30)}
    with Router({name: DomainConfig(rewards=listed, workers=1) for name, listed in rewards.items()}) as pool:
        found = [pool.submit(f"d{n}", [Sample(response="100")]).result()[0].reward for n in range(30)]
        assert (found, workers()) == (list(range(100, 130)), 2)
        blocked = pool.submit("d0", [Sample(response="[time.sleep(0.05) for _ in iter(GO.exists, True)] and 1")])
        assert pool.submit("d1", [Sample(response="GO.touch() or 1")]).result()[0].reward == 2
        assert blocked.result()[0].reward == 1
        wait_until(lambda: workers() == 2)


def test_a_shared_pool_names_the_domain_whose_reward_cannot_load():
    domains = {"good": DomainConfig(rewards=["mine.py:run"]), "bad": DomainConfig(rewards=["mine.py:Constant"])}
    with Router(domains) as pool, pytest.raises(UserError, match=r"^domains\.bad\.rewards: cannot load"):
        pool.wait_ready()


UNGUARDED_SCRIPT = """
import os, signal, time
from vlrl import Sample
from vlrl.config.sections.domains import DomainConfig
from vlrl.rewards import Router

signal.signal(signal.SIGINT, lambda *_: None)
router = Router({"d": DomainConfig(rewards=["mine.py:run"], workers=1, timeout_seconds=600)})
worker = lambda: router.submit("d", [Sample(response="os.getpid()")]).result()[0].reward
before = worker()
os.killpg(0, signal.SIGINT)  # as a terminal's Ctrl-C does
assert worker() == before > 0
if os.fork() == 0:  # a forked helper that lingers must not keep workers alive
    input()
    os._exit(0)
router.submit("d", [Sample(response="spin_with_child()")]).result()
"""


def test_workers_ignore_ctrl_c_and_die_with_a_killed_parent(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    with subprocess.Popen([sys.executable, "script.py"], stdin=subprocess.PIPE, start_new_session=True) as parent:
        try:
            wait_until(lambda: (tmp_path / "pids").exists() or parent.poll() is not None)
            pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
            assert not any(map(gone, pids))
            os.kill(parent.pid, signal.SIGKILL)
            wait_until(lambda: all(map(gone, pids)))
        finally:
            os.killpg(parent.pid, signal.SIGKILL)
