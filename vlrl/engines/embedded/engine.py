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
from vlrl.models.features import FeatureCache
from vlrl.models.layers import LayerRunner
from vlrl.models.network import Network
from vlrl.processing.spec import ModelSpec
from vlrl.protocols import POLL_SECONDS, BucketHandle, Parts
from vlrl.system.device_memory import KEPT_CACHE_SHARE, Parking, free_bytes, total_bytes
from vlrl.types import Group, Request, Sampling
from vlrl.weights.checksums import checksum
from vlrl.weights.routes import Route

CPU_CACHE_BYTES = 1 << 30
_ADMISSION_SHARE = 1 / 8  # of the rows must be free: a prefill stalls all sequences, so it should serve several
_WORTHWHILE_GROWTH = 1.5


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
        self._token_bytes = cache_bytes_per_token(spec.family, spec.dtype)
        self._on_gpu = spec.device_type == "cuda"
        self._state_tokens = state_tokens(spec.family, spec.dtype)
        self._waiting: deque[Job] = deque()
        self._batch: Batch | None = None
        self._sized = False  # whether the cache has been sized for all that is waiting
        self._parking = Parking()
        self._paused = PausedCache()
        self._version = 0
        self.cache_bytes = None if self._on_gpu else CPU_CACHE_BYTES  # None: from free memory

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> None:
        for request in requests:  # an episode that goes on comes first, so that few are paused at once
            (self._waiting.appendleft if request.history else self._waiting.append)(Job(request, sampling))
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
        self._parking.restore()

    @torch.no_grad()
    def receive(self, bucket_handles: Sequence[BucketHandle]) -> None:
        bucket_handle = bucket_handles[0]
        features = self._network.frozen_features
        for name, tensor in (
            bucket_handle["tensors"] if "tensors" in bucket_handle else load_file(bucket_handle["path"])
        ).items():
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
        """Handed back whole. Left to torch, one small lasting tensor inside it would keep all of it from the next."""
        self._batch = None
        self._network.cpu_linears.drop_copies()
        torch.cuda.empty_cache()

    def _work(self) -> list[Group]:
        """Prefill one pack, start what has been prefilled, or decode one token: the first of these that can be done."""
        if self._waiting and not (self._sized and self._batch and self._batch.jobs and self._fits(self._waiting[0])):
            self._size_cache()
        batch = self._batch
        assert batch
        if unfilled := self._admit(batch):
            batch.prefill(unfilled)
            return []
        return batch.start() if batch.free_rows and batch.unstarted else batch.advance()

    def _fits(self, job: Job) -> bool:
        needed = CacheShape(1, job.prompt_tokens, 1, job.completion_tokens)
        return self._batch is not None and self._batch.cache.shape.holds(needed)

    def _admit(self, batch: Batch) -> list[Job]:
        """Returns the admitted jobs whose prompts must be prefilled."""
        if not self._waiting or (batch.sequences and batch.free_rows < _ADMISSION_SHARE * batch.cache.shape.sequences):
            return []
        unfilled: list[Job] = []
        rows = batch.free_rows - batch.unstarted
        tokens = 0
        while self._waiting and rows > 0:
            job = self._waiting[0]
            has_row = len(batch.prompts) < batch.cache.shape.prompts or batch.resident(job, self._version)
            if not (has_row and self._fits(job)) or (unfilled and tokens + job.prompt_tokens > PREFILL_TOKENS):
                break
            rows -= job.unstarted
            if batch.admit(self._waiting.popleft(), self._version):
                unfilled.append(job)
                tokens += job.prompt_tokens
        return unfilled

    def _size_cache(self) -> None:
        """Make room for what is waiting, if the memory allows. A new cache costs a copy and new CUDA graphs."""
        batch = self._batch
        self._sized = True
        budget_bytes = self.cache_bytes or FREE_MEMORY_SHARE * (free_bytes(self._network.device) + self._held_bytes)
        shape = self._wanted_shape(budget_bytes / self._token_bytes)
        if batch and batch.jobs:
            old = batch.cache
            gain = max(shape.sequences / old.shape.sequences, shape.prompts / old.shape.prompts)
            helps = gain >= _WORTHWHILE_GROWTH or not self._fits(self._waiting[0])
            both_fit = (old.shape.tokens + shape.tokens) * self._token_bytes <= 1.5 * budget_bytes
            if not (
                helps and both_fit and len(batch.prompts) <= shape.prompts and len(batch.sequences) <= shape.sequences
            ):
                return
            batch.cache = KVCache(self._network, shape)
            batch.cache.copy_from(old)
        elif not (batch and batch.cache.shape.holds(shape)):
            del batch
            self._drop_cache()
            self._batch = Batch(self._decoder, KVCache(self._network, shape), self._stop_ids, self._paused)
        if self._decoder.graphs and self._batch:
            self._decoder.graphs.bind([*self._batch.cache.tensors, *self._network.parameters()])

    def _wanted_shape(self, budget_tokens: float) -> CacheShape:
        jobs = [*(self._batch.jobs if self._batch else ()), *self._waiting]
        step = TOKEN_STEP if self._decoder.pads else 1  # so that the next step's prompts are likely to fit too
        prompts = {job if job.request.cache_key is None else job.request.cache_key for job in jobs}
        longest_prompt = max(job.prompt_tokens for job in jobs)
        return CacheShape(
            prompts=len(prompts),
            prompt_tokens=rounded_up(longest_prompt, step),
            sequences=sum(job.sampling.completions_per_prompt - len(job.finished) for job in jobs),
            completion_tokens=max(job.completion_tokens for job in jobs),
            state_tokens=self._state_tokens,
        ).within(budget_tokens)


def check(config: Config) -> None:
    """The embedded engine needs nothing beyond what the registry's rules check."""


def start(parts: Parts, config: Config, model: ModelSpec, route: Route | None) -> EmbeddedEngine:
    runner = LayerRunner(config.train.recompute, config.train.compiles_on(model.device_type))
    shared = parts["policy"].network if route == "shared" else None
    return EmbeddedEngine(model, runner, shared, config.model.vision_cache_bytes)
