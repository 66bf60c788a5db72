"""Whether this machine's GPU and compiler can run a config. Each fault here would otherwise show late, or never."""

import os
import shutil
import sysconfig
from pathlib import Path

import torch

from vlrl.config.schema import Config
from vlrl.errors import UserError

_DEVICE_FILES = Path("/dev")


def has_gpu() -> bool:
    """Whether there is a GPU, even one that torch cannot use: `auto` must not then quietly choose the CPU."""
    if torch.cuda.is_available() or torch.cuda.device_count():
        return True
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and any(_DEVICE_FILES.glob("nvidia[0-9]*"))


def check_gpu(config: Config) -> None:
    if not torch.cuda.is_available():
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPUs only"
        raise UserError(
            f"this machine has a GPU, and torch {torch.__version__}, built for {build}, cannot use it. Update the "
            "NVIDIA driver (CUDA 13 needs 580 or later), install a torch for the CUDA version that nvidia-smi shows, "
            "or set placement.device: cpu"
        )
    major, minor = torch.cuda.get_device_capability()
    lacks_bfloat16 = major < 8 and config.model.dtype != "float32"
    lacks_triton = major < 7 and config.train.compiles_on("cuda")
    if lacks_bfloat16 or lacks_triton:
        raise UserError(
            f"{torch.cuda.get_device_name()} has compute capability {major}.{minor}, and bfloat16 with flash attention "
            "needs 8.0 (Ampere) or later; set model.dtype: float32 and train.compile: false"
        )


def check_compiler(config: Config, device_type: str) -> None:
    """Require a compiler and Python's headers where torch.compile or the engine will build an extension."""
    on_gpu = device_type == "cuda"
    if on_gpu and config.engine_role.kind.needs_compiler:
        needed_by = f"rollout.engine: {config.rollout.engine}"
        other_fix = ""
    elif config.train.compiles_on(device_type):
        needed_by = "torch.compile"
        other_fix = ", or set train.compile: false"
    else:
        return
    variable = "CC" if on_gpu else "CXX"
    defaults = ["gcc", "clang"] if on_gpu else ["g++", "clang++"]
    names = os.environ.get(variable, "").split()[:1] or defaults
    if not any(map(shutil.which, names)):
        raise UserError(
            f"{needed_by} needs a compiler, and there is no {names[0]}; install it or set ${variable}{other_fix}"
        )
    header = Path(sysconfig.get_path("include"), "Python.h")
    if not header.is_file():
        raise UserError(f"{needed_by} needs {header}; install Python's headers (python3-dev){other_fix}")
