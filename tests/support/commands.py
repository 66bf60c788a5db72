"""Running vlrl as a user does, and reading what it wrote."""

import json
import re
import socket
import subprocess
import sys
from pathlib import Path

VLRL = [sys.executable, "-m", "vlrl"]
# This script runs a command in a network that has only loopback, which Ray and vLLM are kept to.
OFFLINE = str(Path(__file__).parents[2] / "scripts" / "offline.sh")
# Overrides that make the quick start's config a run of a few seconds.
THREE_STEPS = ["train.steps=3", "rollout.prompts_per_step=8", "eval.every_steps=0", "tracking.tensorboard=false"]
# math-verify takes two seconds to load in each worker. Where rewards are not the subject, detection gives the gradient.
QUICK_REWARDS = ["domains.counting.rewards=[format]", "domains.math.rewards=[format]"]
BRIEF = THREE_STEPS + QUICK_REWARDS


def run_cli(*arguments, offline=False, **options):
    command = [*VLRL, *map(str, arguments)]
    if offline:
        command.insert(0, OFFLINE)
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def read_metrics(run_dir):
    return read_lines(Path(run_dir) / "metrics.jsonl")


def read_summary(run_dir, step=0):
    return json.loads((Path(run_dir) / "eval" / f"step-{step:06d}" / "summary.json").read_text())


def read_tensors(folder):
    from safetensors.torch import load_file

    tensors = {}
    for path in Path(folder).glob("*.safetensors"):
        tensors |= load_file(path)
    return tensors


def read_weights(folder):
    """Read the tensors under the names of transformers' modules, which Qwen2.5-VL's published layout does not use."""
    tensors = read_tensors(folder)
    if not any(name.startswith("visual.") for name in tensors):
        return tensors
    weights = {}
    for published_name, tensor in tensors.items():
        name = re.sub(r"^model\.", "model.language_model.", published_name)
        name = re.sub(r"^visual\.", "model.visual.", name)
        weights[name] = tensor
    return weights
