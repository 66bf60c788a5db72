"""Prefix attention, in which the completions of a prompt share its keys and values.

Every backend and vision tower calls `attend`. Read `plan.py` for who sees whom, and then `merging.py`.
"""

from vlrl.models.attention.kernels import has_flash_kernel
from vlrl.models.attention.merging import attend
from vlrl.models.attention.plan import AttentionLayer, AttentionPlan, AttentionRule, Segment

__all__ = ["AttentionLayer", "AttentionPlan", "AttentionRule", "Segment", "attend", "has_flash_kernel"]
