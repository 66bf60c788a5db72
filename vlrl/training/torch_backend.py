"""The torch backend: transformers' modules on one device, or sharded by FSDP2 over several."""

from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from vlrl.errors import RunError
from vlrl.models.family import VisionFamily
from vlrl.models.features import FeatureCache
from vlrl.models.network import Network, load_buffers, materialise
from vlrl.system.device_memory import total_bytes
from vlrl.training.backend import FILLER_PACK, Backend, BackendSpec, Consumer
from vlrl.training.collectives import Collectives
from vlrl.training.held_prompt import HeldPrompt
from vlrl.training.optimizer import AdamW, local
from vlrl.training.work import Logprobs, PackPlan, Work


class _Round(NamedTuple):
    """Passes that make the same collectives on every rank: one pack, or several while a prompt is held."""

    packs: Sequence[Sequence[Work]]
    held_group: Work | None = None

    def as_fillers(self) -> "_Round":
        return _Round([FILLER_PACK] * len(self.packs), None if self.held_group is None else FILLER_PACK[0])


class TorchBackend(Backend):
    """One rank's model, LoRA adapters and AdamW state."""

    def __init__(self, spec: BackendSpec, frozen_features: FeatureCache | None = None) -> None:
        """`frozen_features` is the cache of another backend in this process that has the same frozen tower."""
        super().__init__(spec)
        config = spec.config
        family = self.family
        model = family.empty_model(spec.model.dtype).requires_grad_(spec.trains)
        self._remember_source(name for name, _ in model.named_parameters())
        self._lora = None
        if spec.trains and config.model.lora:
            from vlrl.training.lora import Lora

            self._lora = Lora(model, spec.model, config, spec.adapter)
        for name, weight in model.named_parameters():
            if config.model.freeze_vision and family.is_vision(name):
                weight.requires_grad_(False)
        trains_tower = any(w.requires_grad and family.is_vision(name) for name, w in model.named_parameters())
        compensated = self.footprint.compensates(total_bytes(self.device) if self.device.type == "cuda" else None)

        self.network = Network(family, model, spec.runner, self.device)
        if not trains_tower:
            self.network.frozen_features = frozen_features or FeatureCache(config.model.vision_cache_bytes)
        self._collectives = Collectives()
        if spec.ranks > 1:
            self._shard(trains_tower, float32=spec.trains and not compensated)
        else:
            materialise(model, self.device)
        self._load()
        self.network.prepare()
        self._head = spec.head()
        self._trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._optimizer = AdamW(self._trained, config.train, compensated, rounded=spec.model.dtype != torch.float32)

    def data_rank(self) -> int:
        return self.rank

    def base_logprobs(self, work: Sequence[Work]) -> Logprobs:
        assert self._lora
        with self._lora.off():
            return self.logprobs(work)

    def step(self, learning_rate: float) -> float:
        norm = self._optimizer.step(learning_rate)
        self.discard_gradient()
        return norm

    def discard_gradient(self) -> None:
        self._optimizer.zero_grad()

    def expert_load(self) -> NDArray[Any] | None:
        return self.network.expert_load.take()

    def save_adapter(self, folder: Path) -> None:
        assert self._lora
        self._parked_weights.restore()
        updates = self._lora.updates(self._whole)
        if self.rank == 0:
            self._lora.save(updates, folder)

    def _load_optimizer(self, folder: Path) -> None:
        self._optimizer.load(folder)

    def _save_optimizer(self, folder: Path) -> None:
        self._optimizer.save(folder)

    def _run(self, plan: PackPlan, consume: Consumer) -> None:
        """A rank that runs out of memory keeps joining the others' collectives, with fillers, until all can stop."""
        failure = ""
        for round_ in self._agree_on_rounds(plan):
            self._collectives.begin_round()
            if not failure:
                try:
                    self._run_round(round_, consume)
                    continue
                except torch.OutOfMemoryError as error:
                    if self.spec.ranks == 1:
                        raise
                    failure = f"Rank {self.rank}: {error}"
                if not hasattr(self.network, "reset_iter_state"):
                    raise RunError(f"memory ran out, and this torch's FSDP cannot go on; see vlrl plan. {failure}")
                self.network.reset_iter_state()  # type: ignore[operator]
                self._collectives.begin_round(again=True)
            self._run_round(round_.as_fillers(), consume)
        if self._agree(len(failure), dist.ReduceOp.MAX):
            raise torch.OutOfMemoryError(failure or "It ran out on another rank.")

    def _agree_on_rounds(self, plan: PackPlan) -> list[_Round]:
        """Give every rank rounds of the same shapes. The long groups come first, those with the most pieces leading."""
        long_groups = deque(sorted(plan.long_groups, key=lambda long_group: -len(long_group.pieces)))
        packs: deque[Sequence[Work]] = deque(plan.packs)

        def next_pack() -> Sequence[Work]:
            return packs.popleft() if packs else FILLER_PACK

        rounds = []
        for _ in range(self._agree(len(long_groups), dist.ReduceOp.MAX)):
            own_piece_count = len(long_groups[0].pieces) if long_groups else 0
            pack_count = self._agree(own_piece_count, dist.ReduceOp.MAX)
            if long_groups:
                long_group = long_groups.popleft()
                pieces: list[Sequence[Work]] = [[piece] for piece in long_group.pieces]
                rounds.append(_Round(pieces + [FILLER_PACK] * (pack_count - own_piece_count), long_group.group))
            else:
                # Holding the filler's prompt takes next to no memory, so this rank gets on with its ordinary packs.
                rounds.append(_Round([next_pack() for _ in range(pack_count)], FILLER_PACK[0]))
        pack_count = self._agree(len(packs), dist.ReduceOp.MAX)
        rounds += [_Round([next_pack()]) for _ in range(pack_count)]
        return rounds or [_Round([FILLER_PACK])]

    def _run_round(self, round_: _Round, consume: Consumer) -> None:
        if round_.held_group is None:
            self._run_pack(round_.packs[0], consume)
            return
        held_prompt = HeldPrompt(self.network, self._head, round_.held_group)
        holds_filler = round_.held_group is FILLER_PACK[0]
        try:
            held_prompt.forward()
            for pack in round_.packs:
                if holds_filler or pack is FILLER_PACK:
                    self._run_pack(pack, consume)
                else:
                    _backward_from(consume(held_prompt.scores(pack[0]), pack))
            if torch.is_grad_enabled():
                held_prompt.backward()
        finally:
            held_prompt.release()

    def _run_pack(self, pack: Sequence[Work], consume: Consumer) -> None:
        _backward_from(consume(self.network(self._build(pack), self._head), pack))

    def _whole(self, weight: Tensor) -> Tensor:
        weight = weight.detach().to(self.spec.model.dtype)
        return weight.full_tensor() if isinstance(weight, DTensor) else weight

    def _whole_weights(self) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self.network.model.named_parameters():
            if not self._lora:
                yield name, self._whole(weight)
            elif base_name := self._lora.base_name(name):
                yield base_name, self._lora.merged(base_name, self._whole(weight), self._whole)

    def _weight_tensors(self) -> list[Tensor]:
        return [local(weight) for weight in self.network.parameters()]

    def _optimizer_tensors(self) -> list[Tensor]:
        return self._optimizer.tensors()

    def _pending_gradient_bytes(self) -> int:
        return sum(4 * local(weight).numel() for weight in self._trained.values())

    def _shard(self, trains_tower: bool, float32: bool) -> None:
        """With `float32`, the shards are themselves the master weights, and are rounded as they are gathered."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

        network = self.network
        family = self.family
        units = network.layers
        kept_whole: set[nn.Parameter] = set()
        if trains_tower:
            assert isinstance(family, VisionFamily)
            units += family.vision_blocks(network.model)
        else:  # A tower that is kept whole needs no collectives, so ranks can skip it or cache its features.
            for name, module in network.model.named_modules():
                if name in family.vision_names:
                    materialise(module, self.device)
                    kept_whole |= set(module.parameters())
        network.always_run_tower = trains_tower
        for weight in network.parameters():
            if float32 and weight.requires_grad:  # A frozen weight, such as LoRA's base, needs no master copy.
                weight.data = weight.data.float()
        options: dict[str, Any] = {
            "mesh": init_device_mesh(self.device.type, (self.spec.ranks,)),
            "mp_policy": MixedPrecisionPolicy(self.spec.model.dtype, torch.float32, cast_forward_inputs=False),
            "reshard_after_forward": True,
        }
        for unit in [*units, network]:
            sharded: Any = fully_shard(unit, ignored_params=kept_whole, **options)
            # The loss already holds the whole update's denominators, so ranks add up instead of averaging.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
            self._collectives.attach(sharded)
        register_fsdp_forward_method(network, "prepare")  # It runs the model, so it needs the weights gathered.
        materialise(network, self.device)

    def _load(self) -> None:
        """Each rank reads only its own rows. Float32 shards are rounded too, so that all rank counts start alike."""
        stored = self.spec.model.stored_weights()
        dtype = self.spec.model.dtype
        load_buffers(self.network.model, stored)
        for name, weight in self.network.model.named_parameters():
            shard = local(weight)
            first = -(-len(weight) // self.spec.ranks) * self.rank if isinstance(weight, DTensor) else 0
            rows = slice(first, first + len(shard))
            base_name = self._lora.base_name(name) if self._lora else name
            if base_name and len(shard):
                shard.copy_(stored.read(base_name, weight.shape, (rows,)).to(dtype))
            elif self._lora and not base_name:
                shard.copy_(self._lora.initial(name, weight.shape)[rows].to(dtype))


def _backward_from(loss: Tensor) -> None:
    if loss.requires_grad:
        loss.backward()
