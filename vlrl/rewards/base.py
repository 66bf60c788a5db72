"""What the built-in rewards share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from vlrl.types import Sample, Score


class BuiltIn(ABC):
    """A dataclass whose fields are the reward's options. A wrong option raises ValueError("option: why")."""

    @abstractmethod
    def __call__(self, sample: Sample) -> float | Score: ...

    def check_truth(self, ground_truth: Any, columns: Mapping[str, Any], image_count: int) -> None:  # noqa: B027
        """Raise ValueError if no response to this row could be scored."""

    def warm_up(self) -> None:  # noqa: B027
        """Do the slow first-time work, before any call is timed."""


def require_bool(option: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{option}: should be true or false, not {value!r}")


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_fraction(value: Any) -> bool:
    return is_number(value) and 0 <= value <= 1
