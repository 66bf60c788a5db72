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
        """Newly finished completions by slot. The caller has the prompts, so no image travels back."""
        return {group.slot: group.completions for group in self.engine.poll()}

    def __getattr__(self, method: str) -> Any:
        return getattr(self.engine, method)


class Replicas:
    """The driver's view of all replicas: it routes each request to one of them, and syncs them together."""

    def __init__(self, workers: WorkerGroup[Replica], weights: WeightSync | None) -> None:
        """With no trainer there are no `weights` to sync."""
        self._workers = workers
        self._weights = weights
        self._owed: list[dict[int, Request]] = [{} for _ in range(workers.size)]  # by rank, then by slot
        self._polls: dict[int, Handle[dict[int, tuple[Completion, ...]]]] = {}  # the calls that are under way, by rank
        self._asleep = False

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> None:
        """Each request goes to the replica that owes the fewest, the longest prompts first."""
        shares: list[list[Request]] = [[] for _ in self._owed]
        for request in sorted(requests, key=lambda request: -len(request.prompt.token_ids)):
            rank = min(range(len(shares)), key=lambda rank: len(self._owed[rank]))
            if request.cache_key is not None:  # later turns go where the earlier ones are cached
                rank = request.cache_key % len(shares)
            shares[rank].append(request)
            self._owed[rank][request.slot] = request
        workers = self._workers
        workers.wait(
            [workers.submit(rank, EngineControl.submit, share, sampling) for rank, share in enumerate(shares) if share]
        )

    def poll(self) -> list[Group]:
        workers = self._workers
        polls = self._polls
        polls |= {
            rank: workers.submit(rank, Replica.poll)
            for rank, owed in enumerate(self._owed)
            if owed and rank not in polls
        }
        if not polls:
            return []
        rank = list(polls)[workers.wait(list(polls.values()), 1)[0]]
        (finished,) = workers.fetch([polls.pop(rank)])
        owed = self._owed[rank]
        return [Group(slot=slot, prompt=owed.pop(slot).prompt, completions=found) for slot, found in finished.items()]

    def abort(self) -> None:
        self._polls.clear()
        for rank, owed in enumerate(self._owed):
            if owed:
                owed.clear()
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
