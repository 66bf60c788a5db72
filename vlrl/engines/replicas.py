"""Engine replicas as one engine: requests are shared out, and the trainer's weights reach every replica."""

from collections.abc import Sequence
from typing import Any

from vlrl.protocols import Engine, EngineControl, Handle, WorkerGroup
from vlrl.types import Completion, Group, Request, Sampling
from vlrl.weights.sync import WeightSync


class Replica:
    """An engine whose results are cheap to send to another process."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def poll(self) -> dict[int, tuple[Completion, ...]]:
        """Return the newly finished completions by slot. The caller has the prompts, so no image travels back."""
        return {group.slot: group.completions for group in self.engine.poll()}

    def __getattr__(self, method: str) -> Any:
        """The calls of `EngineControl` return nothing, so they go straight to the engine."""
        return getattr(self.engine, method)


class Replicas:
    """The driver's view of all replicas: it routes each request to one of them, and syncs them together."""

    def __init__(self, workers: WorkerGroup[Replica], weights: WeightSync | None) -> None:
        """With no trainer there are no `weights` to sync."""
        self._workers = workers
        self._weights = weights
        # For each replica, these are its unfinished requests by slot, and its call of `poll` if one is under way.
        self._unfinished: list[dict[int, Request]] = [{} for _ in range(workers.size)]
        self._polls: dict[int, Handle[dict[int, tuple[Completion, ...]]]] = {}
        self._asleep = False

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> None:
        """Share the requests among the replicas, the longest prompts first."""
        shares: list[list[Request]] = [[] for _ in self._unfinished]
        for request in sorted(requests, key=lambda request: -len(request.prompt.token_ids)):
            rank = self._replica_for(request)
            shares[rank].append(request)
            self._unfinished[rank][request.slot] = request
        calls = []
        for rank, share in enumerate(shares):
            if share:
                calls.append(self._workers.submit(rank, EngineControl.submit, share, sampling))
        self._workers.wait(calls)

    def _replica_for(self, request: Request) -> int:
        if request.cache_key is not None:  # Later turns go where the earlier ones are cached.
            return request.cache_key % self._workers.size
        loads = [len(requests) for requests in self._unfinished]
        return loads.index(min(loads))

    def poll(self) -> list[Group]:
        """Keep every busy replica generating, and return the groups of the first one that answers."""
        for rank, requests in enumerate(self._unfinished):
            if requests and rank not in self._polls:
                self._polls[rank] = self._workers.submit(rank, Replica.poll)
        if not self._polls:
            return []
        ended_indices = self._workers.wait(list(self._polls.values()), count=1)
        rank = list(self._polls)[ended_indices[0]]
        (finished,) = self._workers.fetch([self._polls.pop(rank)])
        groups = []
        for slot, completions in finished.items():
            request = self._unfinished[rank].pop(slot)
            groups.append(Group(slot=slot, prompt=request.prompt, completions=completions))
        return groups

    def abort(self) -> None:
        self._polls.clear()
        for rank, requests in enumerate(self._unfinished):
            if requests:
                requests.clear()
                self._workers.submit(rank, EngineControl.abort)

    def release(self) -> None:
        self.abort()
        if not self._asleep:
            self._workers.call(EngineControl.sleep)
        self._asleep = True

    def sync(self, version: int) -> None:
        assert self._weights
        self._weights.push(self._workers, version)
        self._workers.call(EngineControl.wake)
        self._asleep = False
