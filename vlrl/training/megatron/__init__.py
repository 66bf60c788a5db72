"""The Megatron backend, on megatron-core's GPT model, schedules, DDP and distributed optimizer."""

import os
import warnings

import torch

from vlrl.training.megatron import cpu

os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron's overlap relies on kernels starting in order
if not torch.cuda.is_available():
    cpu.patch_torch()

# About Megatron's own defaults and calls, which no user can change.
warnings.filterwarnings("ignore", module=r"megatron\.")
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated|Please use DTensor")

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # a page of advice to install Transformer Engine and Apex, which are not needed
    from vlrl.training.megatron.backend import MegatronBackend

__all__ = ["MegatronBackend"]
