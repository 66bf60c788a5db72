"""The engine that needs nothing but torch. It batches continuously: prompts are admitted as sequences finish."""

import time
from collections import deque
from collections.abc import Mapping, Sequence

import torch
from safetensors.torch import load_file

from vlrl.config import Config
from vlrl.engines.embedded.batch import PREFILL_TOKENS, Batch, Job
from vlrl.engines.embedded.cache import FREE_MEMORY_SHARE, CacheShape, KVCache, cache_bytes_per_token, state_tokens
from vlrl.engines.embedded.decoding import TOKEN_STEP, Decoder, rounded_up
from vlrl.engines.embedded.paused import PausedCache
from vlrl.errors import RunError
from vlrl.models.family import Family
from vlrl.models.features import FeatureCache
from vlrl.models.layers import LayerRunner
from vlrl.models.network import Network
from vlrl.processing.spec import ModelSpec
from vlrl.protocols import POLL_SECONDS, BucketHandle, Components
from vlrl.system.allocator import AddressRange
from vlrl.system.device_memory import KEPT_CACHE_SHARE, Parking, free_bytes, total_bytes
from vlrl.types import Group, Request, Sampling
from vlrl.weights.checksums import checksum
from vlrl.weights.routes import Route

CPU_CACHE_BYTES = 1 << 30
# A prefill stalls all sequences, so prompts are admitted only once this share of the rows is free.
_ADMISSION_SHARE = 1 / 8
# A cache in use is replaced only by one with this many times the rows, or by one that a waiting job needs.
_WORTHWHILE_GROWTH = 1.5
# While the old cache is copied into the new one, the two may together take this many times the budget.
_COPYING_ALLOWANCE = 1.5


class EmbeddedEngine:
    """The scheduler: it queues requests, sizes the KV cache, and chooses between prefill and decoding."""

    def __init__(
        self, spec: ModelSpec, runner: LayerRunner, shared: Network | None = None, vision_cache_bytes: float = 0
    ) -> None:
        """Generates with `shared`, the trainer's own network, or else with a copy that is synced."""
        self._network = shared or Network.load(spec.family, spec.stored_weights(), spec.dtype, runner, spec.device)
        self._owns_weights = shared is None
        if self._owns_weights:
            self._network.frozen_features = FeatureCache(vision_cache_bytes)
        self._decoder = Decoder(self._network, spec.barred_flags())
        self._stop_ids = frozenset(spec.prompt_format.stop_ids)
        self._token_bytes = cache_bytes_per_token(self._network, spec.dtype)
        self._on_gpu = spec.device_type == "cuda"
        self._state_tokens = state_tokens(spec.family, spec.dtype)
        self._waiting: deque[Job] = deque()
        self._batch: Batch | None = None
        self._sized = False  # This says whether the cache has been sized for all that is waiting.
        self._parking = Parking()
        # The CUDA graphs last from step to step if the weights and the cache come back where they were.
        self._weight_addresses = AddressRange(self._network.device)
        self._cache_addresses = AddressRange(self._network.device)
        self._last_shape: CacheShape | None = None
        self._paused = PausedCache()
        self._version = 0
        self.cache_bytes = None if self._on_gpu else CPU_CACHE_BYTES  # With None, it follows the free memory.

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> None:
        for request in requests:
            if request.history:  # An episode that goes on comes first, so that few are paused at once.
                self._waiting.appendleft(Job(request, sampling))
            else:
                self._waiting.append(Job(request, sampling))
        self._sized = False

    @torch.no_grad()
    def poll(self) -> list[Group]:
        deadline = time.monotonic() + POLL_SECONDS
        groups: list[Group] = []
        while not groups and self._busy and time.monotonic() < deadline:
            groups = self._work()
        if not (self._busy or self._on_gpu or self._paused):
            self._drop_cache()
        return groups

    def abort(self) -> None:
        self._waiting.clear()
        self._paused.clear()
        self._drop_cache()

    def sleep(self) -> None:
        self._paused.clear()
        if not self._on_gpu or self._held_bytes > KEPT_CACHE_SHARE * total_bytes(self._network.device):
            self._drop_cache()
        if self._on_gpu and self._owns_weights:
            self._parking.park(self._network.parameters())

    def begin_update(self) -> None:
        self.wake()

    @torch.no_grad()
    def receive(self, bucket_handles: Sequence[BucketHandle]) -> None:
        bucket_handle = bucket_handles[0]
        tensors = bucket_handle["tensors"] if "tensors" in bucket_handle else load_file(bucket_handle["path"])
        features = self._network.frozen_features
        for name, tensor in tensors.items():
            weight = self._network.model.get_parameter(name)
            tensor = tensor.to(weight)
            if features and features.held_bytes and self._network.family.is_vision(name) and not weight.equal(tensor):
                features.clear()
            weight.copy_(tensor)

    def finish_update(self, version: int, checksums: Mapping[str, int]) -> None:
        for name, expected in checksums.items():
            if checksum(self._network.model.get_parameter(name)) != expected:
                raise RunError(f"after the sync of version {version}, the engine's {name} is not the trainer's")
        self._version = version
        self._network.cpu_linears.drop_copies()
        self._paused.clear()

    def wake(self) -> None:
        if self._owns_weights:
            with self._weight_addresses.allocating():
                self._parking.restore()

    def close(self) -> None:
        if self._decoder.graphs:
            self._decoder.graphs.bind([])
        self.abort()

    @property
    def _busy(self) -> bool:
        return bool(self._waiting or (self._batch and self._batch.jobs))

    @property
    def _held_bytes(self) -> int:
        return self._batch.cache.nbytes if self._batch else 0

    def _drop_cache(self) -> None:
        """Hand its memory back whole. Left to torch, one small lasting tensor inside would keep it from the next."""
        self._cache_addresses.wait_before_freeing()
        self._batch = None
        self._network.cpu_linears.drop_copies()
        torch.cuda.empty_cache()

    def _work(self) -> list[Group]:
        """Prefill one pack, start what has been prefilled, or decode one token: the first of these that can be done."""
        if self._waiting and not self._cache_is_settled():
            self._size_cache()
        batch = self._batch
        assert batch
        unfilled = self._admit(batch)
        if unfilled:
            batch.prefill(unfilled)
            return []
        if batch.free_rows and batch.unstarted:
            return batch.start()
        return batch.advance()

    def _cache_is_settled(self) -> bool:
        """Whether the cache is in use, was sized for what is waiting, and can take the next job."""
        is_in_use = self._batch is not None and bool(self._batch.jobs)
        return self._sized and is_in_use and self._fits(self._waiting[0])

    def _fits(self, job: Job) -> bool:
        needed = CacheShape(1, job.prompt_tokens, 1, job.completion_tokens)
        return self._batch is not None and self._batch.cache.shape.holds(needed)

    def _admit(self, batch: Batch) -> list[Job]:
        """Admit waiting jobs while there is room. Returns those whose prompts must be prefilled."""
        if batch.sequences and batch.free_rows < _ADMISSION_SHARE * batch.cache.shape.sequences:
            return []
        unfilled: list[Job] = []
        spare_rows = batch.free_rows - batch.unstarted
        prefill_tokens = 0
        while self._waiting and spare_rows > 0:
            job = self._waiting[0]
            has_prompt_row = len(batch.prompts) < batch.cache.shape.prompts or batch.resident_prompt(job, self._version)
            if not has_prompt_row or not self._fits(job):
                break
            if unfilled and prefill_tokens + job.prompt_tokens > PREFILL_TOKENS:
                break
            spare_rows -= job.unstarted
            needs_prefill = batch.admit(self._waiting.popleft(), self._version)
            if needs_prefill:
                unfilled.append(job)
                prefill_tokens += job.prompt_tokens
        return unfilled

    def _size_cache(self) -> None:
        """Make room for what is waiting, if the memory allows. A new cache costs a copy and new CUDA graphs."""
        self._sized = True
        budget_bytes = self.cache_bytes or FREE_MEMORY_SHARE * (free_bytes(self._network.device) + self._held_bytes)
        budget_tokens = budget_bytes / self._token_bytes
        shape = self._wanted_shape().within(budget_tokens)
        if self._batch and self._batch.jobs:
            if not self._should_grow(self._batch, shape, budget_tokens):
                return
            self._grow_cache(self._batch, shape)
        elif not (self._batch and self._batch.cache.shape.holds(shape)):
            self._drop_cache()
            if self._decoder.graphs and self._last_shape and self._last_shape.will_do_for(shape, budget_tokens):
                shape = self._last_shape
            self._batch = Batch(self._decoder, self._new_cache(shape), self._stop_ids, self._paused)
        if self._decoder.graphs:
            self._decoder.graphs.bind([*self._batch.cache.tensors, *self._network.parameters()])

    def _new_cache(self, shape: CacheShape) -> KVCache:
        self._last_shape = shape
        with self._cache_addresses.allocating():
            return KVCache(self._network, shape)

    def _grow_cache(self, batch: Batch, shape: CacheShape) -> None:
        cache = self._new_cache(shape)
        cache.copy_from(batch.cache)
        self._cache_addresses.wait_before_freeing()
        batch.cache = cache

    def _should_grow(self, batch: Batch, shape: CacheShape, budget_tokens: float) -> bool:
        """Whether to move the running sequences into a cache of this shape."""
        old_shape = batch.cache.shape
        growth = max(shape.sequences / old_shape.sequences, shape.prompts / old_shape.prompts)
        helps = growth >= _WORTHWHILE_GROWTH or not self._fits(self._waiting[0])
        both_fit = old_shape.tokens + shape.tokens <= _COPYING_ALLOWANCE * budget_tokens
        holds_running = len(batch.prompts) <= shape.prompts and len(batch.sequences) <= shape.sequences
        return helps and both_fit and holds_running

    def _wanted_shape(self) -> CacheShape:
        """Return the shape that would hold all running and waiting jobs at once."""
        jobs = list(self._waiting)
        if self._batch:
            jobs += self._batch.jobs
        # The episodes of a group have one cache key, and share a prompt row.
        prompts = {job if job.request.cache_key is None else job.request.cache_key for job in jobs}
        prompt_tokens = max(job.prompt_tokens for job in jobs)
        if self._decoder.pads:  # With some slack, the next step's prompts are likely to fit too.
            prompt_tokens = rounded_up(prompt_tokens, TOKEN_STEP)
        return CacheShape(
            prompts=len(prompts),
            prompt_tokens=prompt_tokens,
            sequences=sum(job.sampling.completions_per_prompt - len(job.finished) for job in jobs),
            completion_tokens=max(job.completion_tokens for job in jobs),
            state_tokens=self._state_tokens,
        )


def check(config: Config) -> None:
    """The embedded engine needs nothing beyond what the registry's rules check."""


def check_model(config: Config, family: Family) -> None:
    """The embedded engine runs the trainer's own forward pass, so it takes every model that loads."""


def start(components: Components, config: Config, model: ModelSpec, route: Route | None) -> EmbeddedEngine:
    runner = LayerRunner(config.train.recompute, config.train.compiles_on(model.device_type))
    shared = components["policy"].network if route == "shared" else None
    return EmbeddedEngine(model, runner, shared, config.model.vision_cache_bytes)
