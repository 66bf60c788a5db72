"""What every backend does the same way. A backend is one rank of the policy or of the reference."""

import logging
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
from vlrl.models.files import StoredWeights, write_weights
from vlrl.models.head import Head, TokenScores
from vlrl.models.layers import LayerRunner
from vlrl.models.pack import Pack, build_pack
from vlrl.processing.spec import ModelSpec
from vlrl.system.device_memory import Parking, free_bytes, peak_bytes
from vlrl.training.stored_pickles import require_only_data
from vlrl.training.work import Logprobs, Trajectory, Work, plan_packs
from vlrl.types import Completion, Prompt

log = logging.getLogger("vlrl")
T = TypeVar("T")
Packs = Sequence[Sequence[Work]]
Loss = Callable[[TokenScores, Sequence[Trajectory]], tuple[Tensor, dict[str, Tensor]]]
Consumer = Callable[[TokenScores, Sequence[Work]], Tensor]  # takes a pack's scores and returns its loss

_CPU_PACK_TOKENS = 4096
_FILLER = Completion(token_ids=np.zeros(2, np.int32), logprobs=np.zeros(2, np.float32), finish_reason="stop")
# For a rank with fewer packs than the others, since every rank must run the same collectives.
FILLER_PACK = (
    Work(Prompt(file="", row=0, tag="", domain="", token_ids=_FILLER.token_ids), (Trajectory((-1, 0), _FILLER),)),
)


@dataclass(frozen=True)
class BackendSpec:
    """All that one rank needs to build its backend."""

    config: Config
    model: ModelSpec
    trains: bool  # the reference is a backend with no optimizer
    ranks: int = 1
    adapter: Path | None = None  # LoRA weights to resume from
    shares_device: bool = False  # with another process of the trainer, which cannot use what this one has cached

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


class Backend(ABC):
    """Cuts work into packs (micro-batches) and runs them. A subclass holds the model and its optimizer."""

    reports = True  # whether this rank speaks for its data-parallel share, which several ranks may hold

    def __init__(self, spec: BackendSpec) -> None:
        self.spec = spec
        self.family = spec.model.family
        self.device = spec.model.device
        self.rank = dist.get_rank() if spec.ranks > 1 else 0
        self.footprint = Footprint(spec.config, self.family, spec.model.dtype, spec.model.device_type, spec.trains)
        self._parked_weights = Parking()
        self._parked_optimizer = Parking()
        self._pack_ceilings: dict[bool, int] = {}  # in tokens, since memory ran out; by whether gradients were on

    def logprobs(self, work: Sequence[Work]) -> Logprobs:
        def attempt(packs: Packs) -> list[tuple[Sequence[Work], Tensor]]:
            found = []

            def keep(scores: TokenScores, pack: Sequence[Work]) -> Tensor:
                found.append((pack, torch.stack([scores.logprobs, scores.sampling_logprobs])))
                return scores.logprobs.sum()

            self._run(packs, keep)
            return found

        self._parked_weights.restore()
        with torch.no_grad():
            found = self._in_packs_that_fit(work, attempt)
        if not self.spec.trains and self.spec.role.offloads_weights:
            self.offload_weights()
        elif not self.spec.trains and self.spec.shares_device:
            torch.cuda.empty_cache()
        result: Logprobs = {}
        for pack, values in found if self.reports else ():
            trajectories = _trajectories(pack)
            parts = values.cpu().split([trajectory.token_count for trajectory in trajectories], dim=1)
            result |= {trajectory.key: part.numpy() for trajectory, part in zip(trajectories, parts, strict=True)}
        return result

    def forward_backward(self, work: Sequence[Work], loss: Loss) -> dict[str, float]:
        """Leave the gradient of one update in place, and return the sums that `loss` reports."""

        def attempt(packs: Packs) -> dict[str, Tensor | int]:
            sums: dict[str, Tensor | int] = defaultdict(int)

            def consume(scores: TokenScores, pack: Sequence[Work]) -> Tensor:
                if pack is FILLER_PACK:
                    return 0 * scores.logprobs.sum()
                value, reported = loss(scores, _trajectories(pack))
                sums["packed_tokens"] += sum(group.token_count for group in pack)
                for name, amount in reported.items():
                    sums[name] = sums[name] + amount
                return value

            self._run(packs, consume)
            return sums

        self._restore()
        sums = self._in_packs_that_fit(work, attempt)
        return {name: float(amount) for name, amount in sums.items()} if self.reports else {}

    def end_step(self) -> int:
        """Returns the peak memory so far, in bytes."""
        if self.spec.shares_device:
            torch.cuda.empty_cache()
        return peak_bytes(self.device)

    def expert_load(self) -> NDArray[Any] | None:
        """Tokens by layer and expert, since the last call."""
        return None

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors under transformers' names, one at a time. Every rank must exhaust it."""
        self._parked_weights.restore()
        return self._whole_weights()

    def save_weights(self, folder: Path) -> None:
        if self.rank == 0:
            write_weights(self._source.in_this_layout(self.weights(), self.family.transposes_experts), folder)
        else:
            deque(self.weights(), maxlen=0)

    def base_logprobs(self, work: Sequence[Work]) -> Logprobs:
        """With the LoRA adapters off."""
        raise RunError("only the torch backend has LoRA")

    def save_adapter(self, folder: Path) -> None:
        raise RunError("only the torch backend has LoRA")

    def save_optimizer(self, folder: Path) -> None:
        from torch.distributed.checkpoint import CheckpointException

        self._restore()
        try:
            self._save_optimizer(folder)
        except CheckpointException as error:  # not an Exception, so nothing above would catch it
            raise OSError(str(next(iter(error.failures.values()))[0])) from error

    def load_optimizer(self, folder: Path) -> None:
        from torch.distributed.checkpoint import CheckpointException

        try:
            require_only_data(folder)
            self._load_optimizer(folder)
        except torch.OutOfMemoryError:
            raise
        except (CheckpointException, Exception) as error:  # a damaged pickle can raise nearly anything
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
    def _run(self, packs: Packs, consume: Consumer) -> None:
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
        """Memory that the first backward pass will take for gradients."""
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

    def _in_packs_that_fit(self, work: Sequence[Work], attempt: Callable[[Packs], T]) -> T:
        """If memory runs out, start again with packs half as large: the failed one left part of its gradient."""
        learning = torch.is_grad_enabled()
        while True:
            packs = self._plan(work)
            try:
                return attempt(packs)
            except torch.OutOfMemoryError as error:
                reason = str(error)  # and no more, since its traceback holds the activations
            if learning:
                self.discard_gradient()
            torch.cuda.empty_cache()
            divisible = [sum(piece.token_count for piece in pack) for pack in packs if len(_trajectories(pack)) > 1]
            if not (ceiling := self._agree(max(divisible, default=0), dist.ReduceOp.MAX) // 2):
                raise RunError(
                    "memory ran out with one sequence in each pack; vlrl plan shows where it goes, and which settings "
                    f"to change. {reason}"
                )
            self._pack_ceilings[learning] = ceiling
            if self.rank == 0:
                log.warning("a pack ran out of memory; going on with packs of up to %d tokens", ceiling)

    def _plan(self, work: Sequence[Work]) -> Packs:
        limit = self.spec.role.max_tokens_per_pack
        if limit == "auto" and self.device.type == "cuda":
            limit = self.tokens_that_fit(work, self._agree(free_bytes(self.device), dist.ReduceOp.MIN))
        elif limit == "auto":
            limit = _CPU_PACK_TOKENS
        limit = min(limit, self._pack_ceilings.get(torch.is_grad_enabled(), limit))
        return [*plan_packs(work, limit)] or [FILLER_PACK]

    def tokens_that_fit(self, work: Sequence[Work], free: int) -> int:
        """A size at which each of the work's packs fits into `free` bytes, by the model of memory."""
        footprint = self.footprint
        learning = torch.is_grad_enabled()
        budget = footprint.pack_bytes(free - learning * self._pending_gradient_bytes(), learning)
        limit = footprint.max_auto_pack_tokens
        while budget > 0:
            loads = []  # Each is the bytes and the tokens of a pack that could be made smaller.
            for pack in plan_packs(work, limit):
                if len(_trajectories(pack)) > 1:
                    pack_bytes = sum(footprint.activation_bytes(piece.size, learning) for piece in pack)
                    loads.append((pack_bytes, sum(piece.size.tokens for piece in pack)))
            needed, tokens = max(loads, default=(0, 0))
            if needed <= budget:
                return limit
            limit = max(1, int(tokens * budget / needed))
        return 1


def _trajectories(pack: Sequence[Work]) -> list[Trajectory]:
    return [trajectory for group in pack for trajectory in group.trajectories]
