"""Domains that run the same code under the same limits share one pool, so that many domains cost few processes."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from vlrl.workers.pool import PoolSpec
from vlrl.workers.protocol import Function

Places = dict[str, list[int]]  # For each domain, these are the indices of its functions in the pool.


def shared_pools(specs: Mapping[str, PoolSpec]) -> Iterator[tuple[PoolSpec, Places]]:
    """Merge the domains' pools where that is safe. Different user files stay apart, since one may be slow or large."""
    alike: dict[object, dict[str, PoolSpec]] = defaultdict(dict)
    for name, spec in specs.items():
        alike[_user_code(spec), spec.limits][name] = spec
    for members in alike.values():
        functions: list[Function] = []
        places = {name: _add_functions(functions, spec.functions) for name, spec in members.items()}
        first = next(iter(members.values()))
        max_workers = first.limits.workers * len(members)
        if not _user_code(first):  # Built-in functions only compute, so more workers than cores gain nothing.
            max_workers = min(max_workers, max(first.limits.workers, os.cpu_count() or 1))
        yield first._replace(functions=functions, members=tuple(members.values()), max_workers=max_workers), places


def _add_functions(pool: list[Function], functions: Sequence[Function]) -> list[int]:
    """Add one domain's functions to the pool, unless an earlier domain has the same, and return their indices."""
    indices: list[int] = []
    for function in functions:
        # Two equal entries of one domain stay two, since each may keep a state.
        reusable = [index for index, known in enumerate(pool) if known == function and index not in indices]
        if reusable:
            indices.append(reusable[0])
        else:
            indices.append(len(pool))
            pool.append(function)
    return indices


def _user_code(spec: PoolSpec) -> frozenset[str]:
    return frozenset(function.user_code for function in spec.functions if function.user_code)
