"""FSDP's collectives, counted, so that a rank can give up a pack halfway and stay in step with the others."""

from collections.abc import Callable
from typing import Any


class Collectives:
    """When a round of packs is run again, the collectives that it has already made are skipped."""

    def __init__(self) -> None:
        self._made = 0
        self._to_skip = 0

    def attach(self, unit: Any) -> None:
        from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

        unit.set_custom_all_gather(_Counted(DefaultAllGather(), self._make))
        unit.set_custom_reduce_scatter(_Counted(DefaultReduceScatter(), self._make))

    def begin_round(self, again: bool = False) -> None:
        self._to_skip = self._made if again else 0
        self._made = 0

    def _make(self, collective: Callable[[], Any]) -> Any:
        work = collective() if self._made >= self._to_skip else None
        self._made += 1
        return work


class _Counted:
    """One kind of collective, in the form that FSDP takes."""

    def __init__(self, default: Any, make: Callable[[Callable[[], Any]], Any]) -> None:
        self._default = default
        self._make = make
        self.allocate = default.allocate

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._make(lambda: self._default(*arguments, **options))
