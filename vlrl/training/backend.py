"""What every backend does the same way. A backend is one rank of the policy or of the reference."""

import pickle
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from vlrl.config.schema import BackendName, Config, Parallel
from vlrl.errors import UserError
from vlrl.models.files import write_weights
from vlrl.models.head import TokenScores
from vlrl.models.layers import LayerRunner
from vlrl.models.memory import Parking, free_bytes, peak_bytes
from vlrl.models.pack import Pack, build_pack
from vlrl.models.spec import ModelSpec
from vlrl.training.work import Logprobs, Response, Work, plan_packs
from vlrl.types import Completion, Prompt

Loss = Callable[[TokenScores, Sequence[Response]], tuple[Tensor, dict[str, Tensor]]]
Consumer = Callable[[TokenScores, Sequence[Work]], Tensor]  # takes a pack's scores and returns its loss

_CPU_PACK_TOKENS = 4096
_MAX_AUTO_PACK_TOKENS = 32768  # per device; far past the size at which matrix products reach full speed
_FILLER = Completion(token_ids=np.zeros(2, np.int32), logprobs=np.zeros(2, np.float32), finish_reason="stop")
# For a rank with fewer packs than the others, since every rank must run the same collectives.
FILLER_PACK = (
    Work(Prompt(file="", row=0, tag="", domain="", token_ids=_FILLER.token_ids), (Response((-1, 0), _FILLER),)),
)


def layer_runner(config: Config, device_type: str) -> LayerRunner:
    train = config.train
    return LayerRunner(train.recompute, device_type == "cuda" if train.compile == "auto" else train.compile)


@dataclass(frozen=True)
class BackendSpec:
    config: Config
    model: ModelSpec
    trains: bool  # the reference is a backend with no optimizer
    ranks: int = 1
    adapter: Path | None = None  # LoRA weights to resume from

    @property
    def backend(self) -> BackendName:
        return self.config.train.backend if self.trains else self.config.reference_backend

    @property
    def parallel(self) -> Parallel:
        return self.config.train.parallel if self.trains else self.config.reference_parallel

    @property
    def runner(self) -> LayerRunner:
        return layer_runner(self.config, self.model.device_type)


class Backend(ABC):
    reports = True  # whether this rank speaks for its data-parallel share, which several ranks may hold

    def __init__(self, spec: BackendSpec) -> None:
        self.spec, self.family, self.device = spec, spec.model.family, spec.model.device
        self.rank = dist.get_rank() if spec.ranks > 1 else 0
        self._parked_weights, self._parked_optimizer = Parking(), Parking()

    def logprobs(self, work: Sequence[Work]) -> Logprobs:
        found: list[tuple[Sequence[Work], Tensor]] = []

        def keep(scores: TokenScores, pack: Sequence[Work]) -> Tensor:
            found.append((pack, torch.stack([scores.logprobs, scores.raw_logprobs])))
            return scores.logprobs.sum()

        self._parked_weights.restore()
        with torch.no_grad():
            self._run(self._plan(work), keep)
        if not self.spec.trains and self.spec.config.offloads_reference:
            self.offload_weights()
        result: Logprobs = {}
        for pack, values in found if self.reports else ():
            responses = _responses(pack)
            parts = values.cpu().split([response.token_count for response in responses], dim=1)
            result |= {response.key: part.numpy() for response, part in zip(responses, parts, strict=True)}
        return result

    def forward_backward(self, work: Sequence[Work], loss: Loss) -> dict[str, float]:
        """Leave the gradient of one update in place, and return the sums that `loss` reports."""
        sums: dict[str, Tensor | int] = defaultdict(int)

        def consume(scores: TokenScores, pack: Sequence[Work]) -> Tensor:
            if pack is FILLER_PACK:
                return 0 * scores.logprobs.sum()
            value, reported = loss(scores, _responses(pack))
            sums["packed_tokens"] += sum(group.token_count for group in pack)
            for name, amount in reported.items():
                sums[name] = sums[name] + amount
            return value

        self._restore()
        self._run(self._plan(work), consume)
        return {name: float(amount) for name, amount in sums.items()} if self.reports else {}

    def end_step(self) -> int:
        """Returns the peak memory so far, in bytes."""
        return peak_bytes(self.device)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors under transformers' names, one at a time. Every rank must exhaust it."""
        self._parked_weights.restore()
        return self._whole_weights()

    def save_weights(self, folder: Path) -> None:
        if self.rank == 0:
            write_weights(self.weights(), folder)
        else:
            deque(self.weights(), maxlen=0)

    def save_optimizer(self, folder: Path) -> None:
        from torch.distributed.checkpoint import CheckpointException

        self._restore()
        try:
            self._save_optimizer(folder)
        except CheckpointException as error:  # not an Exception, so nothing above would catch it
            raise OSError(str(next(iter(error.failures.values()))[0])) from None

    def load_optimizer(self, folder: Path) -> None:
        from torch.distributed.checkpoint import CheckpointException

        try:
            self._load_optimizer(folder)
        except (CheckpointException, EOFError, pickle.UnpicklingError, FileNotFoundError) as error:
            cause = next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
            raise UserError(
                f"{folder} cannot be read ({type(cause).__name__}: {cause}). If it is damaged, move that checkpoint "
                "away to resume from the one before, or remove this folder to go on without optimizer state"
            ) from None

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
    def _run(self, packs: Sequence[Sequence[Work]], consume: Consumer) -> None:
        """Pass each pack forward, and backward from what `consume` returns when gradients are enabled."""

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

    def _restore(self) -> None:
        self._parked_weights.restore()
        self._parked_optimizer.restore()

    def _build(self, pack: Sequence[Work], multiple: int = 1) -> Pack:
        groups = [(group.prompt, [response.completion.token_ids for response in group.responses]) for group in pack]
        return build_pack(self.family, groups, self.device, multiple)

    def _agree(self, value: int, operation: dist.ReduceOp.RedOpType) -> int:
        if self.spec.ranks == 1:
            return value
        shared = torch.tensor(value, device=self.device)
        dist.all_reduce(shared, operation)
        return int(shared)

    def _plan(self, work: Sequence[Work]) -> list[Sequence[Work]]:
        config = self.spec.config
        limit = (None if self.spec.trains else config.reference.max_tokens_per_pack) or config.train.max_tokens_per_pack
        if limit == "auto" and self.device.type == "cuda":
            limit = self._agree(self.tokens_that_fit(work, free_bytes(self.device)), dist.ReduceOp.MIN)
        return [*plan_packs(work, _CPU_PACK_TOKENS if limit == "auto" else limit)] or [FILLER_PACK]

    def tokens_that_fit(self, work: Sequence[Work], free: int) -> int:
        """A pack size for `free` bytes, from an estimate of the activations that each token leaves behind."""
        config, text = self.spec.config, self.family.text
        fused = self.spec.runner.compile and self.spec.backend == "torch"  # compiled layers keep less
        keeps_all = torch.is_grad_enabled() and config.train.recompute != "full"

        def values_per_token(width: int, inner_width: int, layers: int) -> int:
            layer = 7 * width + 3 * inner_width if fused else 12 * width + 4 * inner_width
            return layers * layer if keeps_all else 2 * layer + layers * width

        values = float(values_per_token(text.hidden_size, text.intermediate_size, text.num_hidden_layers))
        pixels = max((sum(w * h for w, h in g.prompt.resized_sizes) / g.token_count for g in work), default=0)
        if pixels:
            tower = self.family.config.vision_config
            depth = getattr(tower, "depth", None) or tower.num_hidden_layers
            layers = 0 if config.model.freeze_vision else depth
            per_patch = values_per_token(tower.hidden_size, tower.intermediate_size, max(1, layers))
            values += pixels * (per_patch / tower.patch_size**2 + 12)  # the pixels too: 3 channels, 2 frames, 2 copies
        head_bytes = 4 << 30  # a chunk of logits, and the head's gradient
        usable = 0.85 * (free - head_bytes - (self._pending_gradient_bytes() if torch.is_grad_enabled() else 0))
        per_device = min(_MAX_AUTO_PACK_TOKENS, usable / (values * self.spec.model.dtype.itemsize))
        parallel = self.spec.parallel
        return max(1, int(per_device * parallel.context * (parallel.tensor if parallel.sequence else 1)))


def _responses(pack: Sequence[Work]) -> list[Response]:
    return [response for group in pack for response in group.responses]
