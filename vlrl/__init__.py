"""GRPO for vision-language models. The names in `__all__` are the public API; every submodule is private."""

from vlrl.errors import RunError, UserError
from vlrl.types import Sample, Score

__all__ = ["RunError", "Sample", "Score", "UserError"]
