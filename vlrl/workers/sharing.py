"""Domains that run the same code under the same limits share one pool, so that many domains cost few processes."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping

from vlrl.workers.pool import PoolSpec
from vlrl.workers.protocol import Function

Places = dict[str, list[int]]  # for each domain, where its functions are in the pool


def shared_pools(specs: Mapping[str, PoolSpec]) -> Iterator[tuple[PoolSpec, Places]]:
    """Merge the domains' pools where that is safe. Different user files stay apart, since one may be slow or large."""
    alike: dict[object, dict[str, PoolSpec]] = defaultdict(dict)
    for name, spec in specs.items():
        alike[_code(spec), spec.limits][name] = spec
    for members in alike.values():
        functions: list[Function] = []
        places: Places = {}
        for name, spec in members.items():
            earlier = list(functions)
            for function in spec.functions:
                # Two equal entries of one domain stay two, since each may keep a state.
                unused = (i for i, known in enumerate(earlier) if known == function and i not in places.get(name, []))
                if (place := next(unused, len(functions))) == len(functions):
                    functions.append(function)
                places.setdefault(name, []).append(place)
        first = next(iter(members.values()))
        most = first.limits.workers * len(members)
        if not _code(first):  # built-in functions only compute, so more workers than cores gain nothing
            most = min(most, max(first.limits.workers, os.cpu_count() or 1))
        yield first._replace(functions=functions, members=tuple(members.values()), max_workers=most), places


def _code(spec: PoolSpec) -> frozenset[str]:
    return frozenset(filter(None, (function.user_code for function in spec.functions)))
