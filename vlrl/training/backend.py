"""What every backend does the same way. A backend is one rank of the policy or of the reference."""

import logging
import sys
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from vlrl.config.roles import ModelRole
from vlrl.config.schema import Config
from vlrl.config.sections.training import Parallel
from vlrl.errors import RunError, UserError
from vlrl.memory.footprint import Footprint
from vlrl.models.family import VisionFamily
from vlrl.models.files import StoredWeights, write_weights
from vlrl.models.head import Head, TokenScores
from vlrl.models.layers import LayerRunner
from vlrl.models.pack import Pack, build_pack
from vlrl.processing.spec import ModelSpec
from vlrl.system.device_memory import Parking, free_bytes, peak_bytes
from vlrl.training.stored_pickles import require_only_data
from vlrl.training.work import Logprobs, PackPlan, Trajectory, Work, plan_packs, trajectories_of
from vlrl.types import Completion, Prompt

log = logging.getLogger("vlrl")
T = TypeVar("T")
Loss = Callable[[TokenScores, Sequence[Trajectory]], tuple[Tensor, dict[str, Tensor]]]
Consumer = Callable[[TokenScores, Sequence[Work]], Tensor]
"""Takes a pack's scores and returns its loss."""

_CPU_PACK_TOKENS = 4096
# On a CPU, a longer group stays whole if its activations take no more than this. The limit does not follow the free
# RAM, since a resumed run must pack, and so round, exactly as the first did.
_CPU_GROUP_BYTES = 4 << 30

_FILLER_IDS = np.zeros(2, np.int32)
_FILLER_PROMPT = Prompt(file="", row=0, tag="", domain="", token_ids=_FILLER_IDS)
_FILLER_COMPLETION = Completion(token_ids=_FILLER_IDS, logprobs=np.zeros(2, np.float32), finish_reason="stop")
FILLER_PACK = (Work(_FILLER_PROMPT, (Trajectory((-1, 0), _FILLER_COMPLETION),)),)
"""A rank with fewer packs than the others runs this, since every rank must run the same collectives."""


@dataclass(frozen=True)
class BackendSpec:
    """All that one rank needs to build its backend."""

    config: Config
    model: ModelSpec
    trains: bool
    """False for the reference, which is a backend with no optimizer."""
    ranks: int = 1
    adapter: Path | None = None
    """LoRA weights to resume from."""
    shares_device: bool = False
    """Whether another process of the trainer is on the device. It cannot use the memory that this one has cached."""

    @cached_property
    def role(self) -> ModelRole:
        return self.config.policy_role if self.trains else self.config.reference_role

    @property
    def parallel(self) -> Parallel:
        return self.role.parallel

    def head(self) -> Head:
        """Only the policy's log-probs are compared with an engine's, so only it works out top-k and top-p."""
        rollout = self.config.rollout
        head = Head(self.model.barred_flags(), rollout.temperature, self.runner.fused)
        return replace(head, top_k=rollout.top_k, top_p=rollout.top_p) if self.trains else head

    @property
    def runner(self) -> LayerRunner:
        train = self.config.train
        return LayerRunner(train.recompute, train.compiles_on(self.model.device_type))


@dataclass
class _Limits:
    """What a backend has learnt from running out of memory."""

    holds_prompts: bool = True
    max_pack_tokens: int = sys.maxsize


class Backend(ABC):
    """Cuts work into packs (micro-batches) and runs them. A subclass holds the model and its optimizer."""

    reports = True
    """Whether this rank speaks for its data-parallel share, which several ranks may hold."""

    def __init__(self, spec: BackendSpec) -> None:
        self.spec = spec
        self.family = spec.model.family
        self.device = spec.model.device
        self.rank = dist.get_rank() if spec.ranks > 1 else 0
        self.footprint = Footprint(spec.config, self.family, spec.model.dtype, spec.model.device_type, spec.trains)
        self._parked_weights = Parking()
        self._parked_optimizer = Parking()
        self._learning_limits = _Limits()
        self._forward_limits = _Limits()

    def logprobs(self, work: Sequence[Work]) -> Logprobs:
        def attempt(plan: PackPlan) -> list[tuple[Sequence[Work], Tensor]]:
            scored_packs = []

            def keep(scores: TokenScores, pack: Sequence[Work]) -> Tensor:
                if pack is not FILLER_PACK:
                    scored_packs.append((pack, torch.stack([scores.logprobs, scores.sampling_logprobs])))
                return scores.logprobs.sum()

            self._run(plan, keep)
            return scored_packs

        self._parked_weights.restore()
        with torch.no_grad():
            scored_packs = self._in_packs_that_fit(work, attempt)
        if not self.spec.trains and self.spec.role.offloads_weights:
            self.offload_weights()
        elif not self.spec.trains and self.spec.shares_device:
            torch.cuda.empty_cache()
        if not self.reports:
            return {}
        result: Logprobs = {}
        for pack, values in scored_packs:
            trajectories = trajectories_of(pack)
            parts = values.cpu().split([trajectory.token_count for trajectory in trajectories], dim=1)
            result |= {trajectory.key: part.numpy() for trajectory, part in zip(trajectories, parts, strict=True)}
        return result

    def forward_backward(self, work: Sequence[Work], loss: Loss) -> dict[str, float]:
        """Leave the gradient of one update in place, and return the sums that `loss` reports."""

        def attempt(plan: PackPlan) -> dict[str, Tensor | int]:
            sums: dict[str, Tensor | int] = defaultdict(int, packed_tokens=plan.token_count)

            def consume(scores: TokenScores, pack: Sequence[Work]) -> Tensor:
                if pack is FILLER_PACK:
                    return 0 * scores.logprobs.sum()
                value, reported = loss(scores, trajectories_of(pack))
                for name, amount in reported.items():
                    sums[name] = sums[name] + amount
                return value

            self._run(plan, consume)
            return sums

        self._restore()
        sums = self._in_packs_that_fit(work, attempt)
        if not self.reports:
            return {}
        return {name: float(amount) for name, amount in sums.items()}

    def end_step(self) -> int:
        """Return the peak memory so far, in bytes."""
        if self.spec.shares_device:
            torch.cuda.empty_cache()
        return peak_bytes(self.device)

    def expert_load(self) -> NDArray[Any] | None:
        """Return how many tokens each layer's experts have had since the last call."""
        return None

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield whole tensors under transformers' names, one at a time. Every rank must exhaust it."""
        self._parked_weights.restore()
        return self._whole_weights()

    def save_weights(self, folder: Path) -> None:
        if self.rank == 0:
            write_weights(self._source.in_this_layout(self.weights(), self.family.transposes_experts), folder)
        else:
            deque(self.weights(), maxlen=0)

    def base_logprobs(self, work: Sequence[Work]) -> Logprobs:
        """Return the log-probs with the LoRA adapters off."""
        raise RunError("only the torch backend has LoRA")

    def save_adapter(self, folder: Path) -> None:
        raise RunError("only the torch backend has LoRA")

    def save_optimizer(self, folder: Path) -> None:
        from torch.distributed.checkpoint import CheckpointException

        self._restore()
        try:
            self._save_optimizer(folder)
        except CheckpointException as error:  # It is not an Exception, so nothing above would catch it.
            raise OSError(str(next(iter(error.failures.values()))[0])) from error

    def load_optimizer(self, folder: Path) -> None:
        from torch.distributed.checkpoint import CheckpointException

        try:
            require_only_data(folder)
            self._load_optimizer(folder)
        except torch.OutOfMemoryError:
            raise
        except (CheckpointException, Exception) as error:  # A damaged pickle can raise nearly anything.
            cause = next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
            raise UserError(
                f"{folder} cannot be read ({type(cause).__name__}: {cause}). If it is damaged, move that checkpoint "
                "away to resume from the one before, or remove this folder to go on without optimizer state"
            ) from error

    def offload_optimizer(self) -> None:
        self._parked_optimizer.park(self._optimizer_tensors())

    def offload_weights(self) -> None:
        self._parked_weights.park(self._weight_tensors())

    @abstractmethod
    def data_rank(self) -> int: ...

    @abstractmethod
    def step(self, learning_rate: float) -> float:
        """Clip and apply the gradient unless its norm, which is returned, is not finite. Then discard it."""

    @abstractmethod
    def discard_gradient(self) -> None: ...

    @abstractmethod
    def _load_optimizer(self, folder: Path) -> None: ...

    @abstractmethod
    def _run(self, plan: PackPlan, consume: Consumer) -> None:
        """Pass each pack forward, and backward from what `consume` returns when gradients are enabled.

        Raises `torch.OutOfMemoryError` on every rank or on none.
        """

    @abstractmethod
    def _whole_weights(self) -> Iterator[tuple[str, Tensor]]: ...

    @abstractmethod
    def _save_optimizer(self, folder: Path) -> None: ...

    @abstractmethod
    def _weight_tensors(self) -> list[Tensor]: ...

    @abstractmethod
    def _optimizer_tensors(self) -> list[Tensor]: ...

    def _pending_gradient_bytes(self) -> int:
        """Return the memory that the first backward pass will take for gradients."""
        return 0

    def _remember_source(self, weight_names: Iterable[str]) -> None:
        """Keep what saving needs of `model.path`, whose folder may be gone by then, as a pruned checkpoint is."""
        if self.spec.trains and self.rank == 0:
            self._source = StoredWeights(self.family.folder, self.family.module_name)
            self._source.hold_unused(weight_names)

    def _restore(self) -> None:
        self._parked_weights.restore()
        self._parked_optimizer.restore()

    def _build(self, pack: Sequence[Work], multiple: int = 1) -> Pack:
        groups = [(group.prompt, [trajectory.completion for trajectory in group.trajectories]) for group in pack]
        return build_pack(self.family, groups, self.device, multiple)

    def _agree(self, value: int, operation: dist.ReduceOp.RedOpType) -> int:
        if self.spec.ranks == 1:
            return value
        shared = torch.tensor(value, device=self.device)
        dist.all_reduce(shared, operation)
        return int(shared)

    @property
    def _limits(self) -> _Limits:
        return self._learning_limits if torch.is_grad_enabled() else self._forward_limits

    def _in_packs_that_fit(self, work: Sequence[Work], attempt: Callable[[PackPlan], T]) -> T:
        """If memory runs out, start again with smaller packs, since the failed one left part of its gradient."""
        while True:
            max_tokens = min(self._wanted_pack_tokens(work), self._limits.max_pack_tokens)
            plan = plan_packs(work, max_tokens, self._limits.holds_prompts)
            try:
                return attempt(plan)
            except torch.OutOfMemoryError as error:
                reason = str(error)  # The error itself is dropped, since its traceback holds the activations.
            if torch.is_grad_enabled():
                self.discard_gradient()
            torch.cuda.empty_cache()
            self._tighten_limits(plan, reason)

    def _tighten_limits(self, failed_plan: PackPlan, reason: str) -> None:
        half_tokens = self._agree(failed_plan.largest_divisible_tokens, dist.ReduceOp.MAX) // 2
        if half_tokens:
            self._limits.max_pack_tokens = half_tokens
            remedy = f"packs of up to {half_tokens} tokens"
        elif self._agree(len(failed_plan.long_groups), dist.ReduceOp.MAX):
            self._limits.holds_prompts = False
            remedy = "a long prompt repeated for each completion, which is slower"
        else:
            raise RunError(
                "memory ran out with one sequence in each pack; vlrl plan shows where it goes, and which settings "
                f"to change. {reason}"
            )
        if self.rank == 0:
            log.warning("a pack ran out of memory; going on with %s", remedy)

    def _wanted_pack_tokens(self, work: Sequence[Work]) -> int:
        configured = self.spec.role.max_tokens_per_pack
        if configured != "auto":
            return configured
        if self.device.type == "cuda":
            return self.tokens_that_fit(work, self._agree(free_bytes(self.device), dist.ReduceOp.MIN))
        return self._cpu_pack_tokens(work)

    def _cpu_pack_tokens(self, work: Sequence[Work]) -> int:
        """A CPU is slower on large packs, so they grow only for a group whose prompt is too long to repeat."""
        long_groups = plan_packs(work, _CPU_PACK_TOKENS, holds_prompts=True).long_groups
        if not long_groups:
            return _CPU_PACK_TOKENS
        whole_tokens = max(long_group.group.token_count for long_group in long_groups)
        return max(_CPU_PACK_TOKENS, self._tokens_within(work, _CPU_GROUP_BYTES, whole_tokens))

    def tokens_that_fit(self, work: Sequence[Work], free: int) -> int:
        """Return a size at which each of the work's packs fits into `free` bytes, by the model of memory."""
        learning = torch.is_grad_enabled()
        if learning:
            free -= self._pending_gradient_bytes()
        # Larger packs are no faster, except for keeping a group whole.
        longest_group_tokens = max((group.token_count for group in work), default=0)
        most_tokens = max(self.footprint.max_auto_pack_tokens, longest_group_tokens)
        return self._tokens_within(work, self.footprint.pack_bytes(free, learning), most_tokens)

    def _tokens_within(self, work: Sequence[Work], budget_bytes: float, most_tokens: int) -> int:
        if budget_bytes <= 0:
            return 1
        tokens = most_tokens
        while True:
            plan = plan_packs(work, tokens, self._limits.holds_prompts)
            needed_bytes, pack_tokens = max(self._divisible_loads(plan), default=(0, 0))
            if needed_bytes <= budget_bytes:
                return tokens
            tokens = max(1, int(pack_tokens * budget_bytes / needed_bytes))

    def _divisible_loads(self, plan: PackPlan) -> Iterator[tuple[float, int]]:
        """Yield the bytes and the tokens of each pack that could be made smaller."""
        learning = torch.is_grad_enabled()
        for pack in plan.packs:
            if len(trajectories_of(pack)) > 1:
                pack_bytes = sum(self._activation_bytes(piece, learning) for piece in pack)
                yield pack_bytes, sum(piece.token_count for piece in pack)
        for long_group in plan.long_groups:
            held_bytes = self.footprint.held_prompt_bytes(len(long_group.group.prompt.token_ids), learning)
            for piece in long_group.pieces:
                if len(piece.trajectories) > 1:
                    yield held_bytes + self._activation_bytes(piece, learning), piece.token_count

    def _activation_bytes(self, piece: Work, learning: bool) -> float:
        size = piece.size
        if isinstance(self.family, VisionFamily):  # A processor that cuts tiles gives the tower other pixels.
            size = size._replace(pixels=sum(map(self.family.tower_pixels, piece.media)))
        return self.footprint.activation_bytes(size, learning)
