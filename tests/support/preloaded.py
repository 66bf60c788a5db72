"""What the fork server of forks.py loads once, so that none of its forks has to."""

import gc
import importlib

from vlrl.grading import formulas
from vlrl.system.garbage import collect_less_often

collect_less_often()
for module in (
    "vlrl.cli",
    "vlrl.commands.train",
    "vlrl.workers.main",
    "pycocotools.cocoeval",
    "transformers.models.qwen2_5_vl.modeling_qwen2_5_vl",
):
    importlib.import_module(module)
formulas.warm_up()
gc.freeze()  # Otherwise each fork's first collection would copy all of this.
