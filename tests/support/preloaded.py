"""What the fork server of forks.py loads once, so that none of its forks has to."""

import gc
import os
from importlib import import_module

from tests.support.forks import HAS_CPU_VLLM
from vlrl.grading import formulas
from vlrl.system.garbage import collect_less_often

collect_less_often()
if HAS_CPU_VLLM:
    # vlrl sets these for vLLM's process, and they are read on import.
    os.environ |= {"TORCH_COMPILE_DISABLE": "1", "OMP_NUM_THREADS": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
    import_module("vllm.entrypoints.llm")
    import_module("vllm.v1.worker.cpu_worker")
import_module("vlrl.cli")
import_module("vlrl.commands.train")
import_module("vlrl.workers.main")
import_module("pycocotools.cocoeval")
import_module("transformers.models.qwen2_5_vl.modeling_qwen2_5_vl")
formulas.warm_up()
gc.freeze()  # Otherwise each fork's first collection would copy all of this.
