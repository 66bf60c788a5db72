"""A disk that fills up, output that nobody reads, and a Slurm job that is preempted."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.commands import BRIEF, VLRL, read_metrics
from tests.support.recipes import ROOT

# The reward fills the disk during step 2, but for ROOM bytes.
FILLING = """
import os, shutil
def fill(sample):
    if sample.progress > 0 and not os.path.exists("disk/filler"):
        with open("disk/filler", "wb") as file:
            file.write(bytes(shutil.disk_usage("disk").free - int(os.environ["ROOM"])))
    return len(sample.response)
"""
ON_SMALL_DISK = 'mount -t tmpfs -o size=200m small disk && { "$@"; echo "status $?"; ls -A disk/run/checkpoints; }'


@pytest.mark.parametrize(("room", "named"), [(0, "disk/run/"), (4_000_000, "disk/run/checkpoints/step-000002")])
def test_a_full_disk_is_named_and_the_last_checkpoint_stays(demo_config, tmp_path, room, named):
    (tmp_path / "disk").mkdir()
    (tmp_path / "filling.py").write_text(FILLING)
    private = ["unshare", "-rm", "sh", "-c", ON_SMALL_DISK, "sh"]
    if b"status 0" not in subprocess.run([*private, "true"], cwd=tmp_path, capture_output=True).stdout:
        pytest.skip("cannot mount a small disk in a namespace")
    options = [*BRIEF, "output_dir=disk/run", "checkpoint.every_steps=1", "checkpoint.keep=1"]
    options += ["domains.math.rewards=[filling.py:fill]", "domains.math.workers=1"]
    command = [*private, *VLRL, "train", demo_config, *options]
    env = os.environ | {"ROOM": str(room)}
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    message = result.stderr.rpartition("vlrl: ")[2]
    assert result.stdout.split() == ["status", "1", ".lock", "step-000001"], result.stderr
    assert "No space left" in message
    assert named in message
    assert "Traceback" not in result.stderr


def test_a_closed_pipe_changes_no_score_and_ends_no_run(demo_config, tmp_path):
    source = "import subprocess\ndef chatty(sample):\n    print('scoring', flush=True)\n"
    (tmp_path / "chatty.py").write_text(source + "    return 1 + subprocess.call(['echo', 'scored'])\n")
    reader, writer = os.pipe()
    os.close(reader)
    command = [*VLRL, "train", demo_config, *BRIEF, "output_dir=run", "domains.math.rewards=[chatty.py:chatty]"]
    with os.fdopen(writer) as pipe:
        assert subprocess.run(command, cwd=tmp_path, stdout=pipe, stderr=pipe).returncode == 0
    assert [line["reward/math"] for line in read_metrics(tmp_path / "run")] == [1, 1, 1]


# These stand for Slurm's commands and for the launcher, which takes a moment to save when it is told to stop.
STAND_INS = {
    "scontrol": 'case $1$2 in showhostnames) echo node;; showjob) echo "PreemptTime=$PREEMPTED";; *) echo "$@";; esac',
    "srun": "true",
    "pipelines/ray_cluster.sh": "trap 'sleep 0.2; echo saved; exit 1' TERM; sleep 0.2; echo started; "
    "while :; do sleep 0.05; done",
}


@pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")
@pytest.mark.parametrize(
    ("number", "preempted", "restarts", "requeued"),
    [
        (signal.SIGUSR1, "None", 0, True),
        (signal.SIGTERM, "2026-01-01T00:00:00", 3, True),
        (signal.SIGTERM, "None", 0, False),
        (signal.SIGUSR1, "None", 20, False),
    ],
)
def test_the_slurm_job_saves_and_requeues_unless_it_was_cancelled(tmp_path, number, preempted, restarts, requeued):
    (tmp_path / "pipelines").mkdir()
    for name, script in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"JOB_NODELIST": "node", "JOB_ID": "7", "CPUS_ON_NODE": "1", "RESTART_COUNT": str(restarts)}
    env = {f"SLURM_{name}": value for name, value in slurm.items()}
    env |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PREEMPTED": preempted, "HEAD_IP": "127.0.0.1"}
    command = [ROOT / "pipelines" / "slurm.sh", "config.yaml"]
    with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline() == "started\n"
        job.send_signal(number)
        assert job.stdout.read() == "saved\n" + "requeue 7\n" * requeued
    assert job.returncode == 1
