"""The model of one rank's memory, in bytes. It sizes packs, chooses the master weights, and answers `vlrl plan`.

tests/parity/test_footprint.py holds it against real allocations.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch

from vlrl.config.roles import ModelRole
from vlrl.config.schema import Config
from vlrl.config.sections.model import LoraConfig
from vlrl.config.sections.training import Parallel
from vlrl.memory.activations import ActivationSizer
from vlrl.models.family import Family, VisionFamily
from vlrl.models.head import CHUNK_CELLS
from vlrl.models.lora_targets import adapter_weight_count, target_layers
from vlrl.models.own_pass import OwnLayers
from vlrl.system.device_memory import KEPT_CACHE_SHARE

BUCKET_WEIGHTS = 1 << 26  # updated by one kernel; compensated weights are widened to float32 a bucket at a time
PACK_MEMORY_SHARE = 0.8  # of what is free; the allocator's fragments take the rest
MAX_AUTO_PACK_TOKENS = 32768  # per device; far past the size at which matrix products reach full speed
_EFFICIENT_PACK_TOKENS = 8192


def usable_bytes(card_bytes: float) -> float:
    """What tensors can have of a card, after the driver, CUDA's context and NCCL's buffers."""
    return 0.96 * card_bytes - (1 << 30)


class PieceSize(NamedTuple):
    """Of one prompt, and those of its completions that are in the same pack."""

    prompt_tokens: int
    completions: int
    completion_tokens: int  # of all of them
    pixels: int

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class WeightCounts(NamedTuple):
    """Numbers of parameters, by part of the model."""

    layers: int  # the decoder's, with its final norm
    embedding: int
    head: int  # 0 when tied
    tower: int
    adapters: int
    trains_tower: bool

    @property
    def total(self) -> int:
        return self.layers + self.embedding + self.head + self.tower


@lru_cache(maxsize=16)  # building even an empty model takes a second, and advice tries dozens of configs
def _count_weights(family: Family, frozen_tower: bool, lora_json: str | None) -> WeightCounts:
    model = family.empty_model(torch.bfloat16)
    sizes = {name: weight.numel() for name, weight in model.named_parameters()}
    tower = sum(size for name, size in sizes.items() if family.is_vision(name))
    embedding = sizes[f"{family.decoder_name}.{family.embedding_name}.weight"]
    head = sizes.get("lm_head.weight", 0)
    adapters = 0
    trains_tower = bool(tower and not frozen_tower)
    if lora_json:
        lora = LoraConfig.model_validate_json(lora_json)
        targets = target_layers(model, family, lora, frozen_tower)
        adapters = sum(adapter_weight_count(model, name, lora.rank) for name in targets)
        trains_tower = any(map(family.is_vision, targets))
    layers = sum(sizes.values()) - tower - embedding - head
    return WeightCounts(layers, embedding, head, tower, adapters, trains_tower)


def left_out(family: Family) -> list[str]:
    """What the model of memory knows that it misses for this family."""
    if isinstance(family, OwnLayers):
        return []
    parts = ["what this model's layers keep beyond those of a Llama of the same sizes, such as Gemma's extra norms"]
    if isinstance(family, VisionFamily) and not family.tower_shape:
        parts.append("the vision tower's activations, since its config gives its sizes under unusual names")
    return parts


def longest_piece(config: Config, family: Family, completions: int = 1) -> PieceSize:
    """The most that the config allows: every length at its limit, and a prompt that is all image."""
    data = config.data
    pixels = 0
    if isinstance(family, VisionFamily):
        per_image = data.max_pixels or data.max_prompt_tokens * family.token_side**2
        pixels = min(data.max_prompt_tokens * family.token_side**2, data.max_images_per_prompt * per_image)
        crops = (config.max_sequence_images - data.max_images_per_prompt) * per_image
        pixels += completions * min(crops, config.rollout.max_completion_tokens * family.token_side**2)
    return PieceSize(data.max_prompt_tokens, completions, completions * config.rollout.max_completion_tokens, pixels)


@dataclass(frozen=True)
class Footprint:
    """The fullest rank of the policy or, without `trains`, of the reference."""

    config: Config
    family: Family
    dtype: torch.dtype
    device_type: str
    trains: bool = True

    @cached_property
    def counts(self) -> WeightCounts:
        model = self.config.model
        lora = model.lora.model_dump_json() if model.lora and self.trains else None
        return _count_weights(self.family, model.freeze_vision or not self.trains, lora)

    def weight_bytes(self, compensated: bool) -> float:
        counts = self.counts
        size = self.dtype.itemsize
        if self._on_megatron:
            return size * (self._megatron_decoder_weights + counts.tower)
        whole = 0 if counts.trains_tower else counts.tower
        needed = size * (whole + self._shard(counts.total + counts.adapters - whole))
        if self._float32_shards(compensated):  # The shards of trained weights are then their own master copies.
            needed += (4 - size) * self._trained_weights
        return needed

    def gradient_bytes(self) -> float:
        return 4 * self._trained_weights

    def optimizer_bytes(self, compensated: bool) -> float:
        """Adam's two moments, and what it takes to know each weight exactly."""
        rounded = self.dtype != torch.float32
        if self._on_megatron:
            return (
                (8 + 4 * rounded) * self._trained_weights * self.parallel.tensor * self.parallel.pipeline / self.ranks
            )
        return (12 if rounded and not compensated and self.ranks == 1 else 8) * self._trained_weights

    def step_bytes(self, compensated: bool) -> float:
        """The optimizer's temporary tensors."""
        return 12 * min(BUCKET_WEIGHTS, self._trained_weights) if compensated else 0

    def workspace_bytes(self, learning: bool, pack_tokens: int) -> float:
        """What a pass takes besides its activations: logits, one pack's new gradients, and FSDP's gathered weights."""
        counts = self.counts
        text = self.family.text
        size = self.dtype.itemsize
        tensor = self.parallel.tensor
        cells = min(CHUNK_CELLS[self.device_type], pack_tokens * text.vocab_size / tensor / self.parallel.context)
        # Compiled, a chunk has its logits and their gradient. Otherwise it also has float32 copies of them.
        copies = 3 if learning or size < 4 else 2
        needed = cells * (2 * size if self.compiles else size + 4 * copies)
        if learning and not self.config.model.lora:
            needed = max(needed, size * counts.embedding / tensor) + size * counts.embedding / tensor
            needed = max(needed, size * counts.layers / text.num_hidden_layers / tensor)  # a layer of many experts
        if self.ranks > 1 and not self._on_megatron:
            layer = counts.layers / text.num_hidden_layers
            gathered = counts.embedding + counts.head + 2 * layer
            needed += gathered * (2 * size + 4 * (learning and not self.config.model.lora))
        return needed

    def activation_bytes(self, piece: PieceSize, learning: bool) -> float:
        """With `learning`, for a pass that keeps what its backward pass needs."""
        family = self.family
        text = self.family.text
        size = self.dtype.itemsize
        parallel = self.parallel
        tokens, width = (
            piece.tokens / parallel.context,
            text.hidden_size / (parallel.tensor if parallel.sequence else 1),
        )
        sizer = self._sizer
        mixers = [
            sizer.attention(
                tokens,
                layer.query_heads * layer.head_size / parallel.tensor,
                layer.key_heads * layer.head_size / parallel.tensor,
                key_tokens=piece.tokens,
                normed=family.normalises_heads,
                gated=bool(family.recurrent_layers),
            )
            for layer in family.attention_layers
        ]
        if family.recurrent_layers:
            mixers += [sizer.recurrence(tokens, 1 + piece.completions, text)] * len(family.recurrent_layers)
        if family.expert_shape:
            mlp = sizer.experts(tokens, text.hidden_size, family.expert_shape)
        else:
            mlp = sizer.mlp(tokens, family.mlp_width / parallel.tensor)
        # A pipeline's first stage holds fewer layers, but of as many more packs.
        decoder = sizer.stack(tokens, width, mixers, mlp, learning)
        last_norm = (2 * size + 4) / (parallel.tensor if parallel.sequence else 1)
        ends = piece.tokens * text.hidden_size * (2 * size + last_norm) / parallel.context  # with the embeddings
        return decoder + ends + self._tower_bytes(piece.pixels, learning)

    def held_prompt_bytes(self, prompt_tokens: int, learning: bool) -> float:
        """What a prompt that is held for several packs takes, beyond the activations of one such pack."""
        key_width = sum(layer.key_heads * layer.head_size for layer in self.family.attention_layers)
        keys_and_values = 2 * prompt_tokens * key_width * self.dtype.itemsize
        # An update also has their gradient, and either a piece's copy of them or, if it recomputes, the originals.
        return 2 * keys_and_values if learning else keys_and_values

    def pack_bytes(self, free: float, learning: bool) -> float:
        """What an automatic pack's activations may take of `free`, the memory that is left after the gradients."""
        return PACK_MEMORY_SHARE * (free - self.workspace_bytes(learning, self.max_auto_pack_tokens))

    def compensates(self, card_bytes: float | None) -> bool:
        """`auto` keeps float32 master weights if they leave room for a pack of a good size. A CPU has no card."""
        choice = self.config.train.master_weights
        config = self.config
        if self._on_megatron or self.dtype == torch.float32 or not self.trains:
            return False
        if choice != "auto" or card_bytes is None:
            return choice == "compensated"
        held = self.weight_bytes(False) + self.gradient_bytes() + self.optimizer_bytes(False)
        if config.has_reference_model and config.reference.colocate and not config.reference_role.offloads_weights:
            held += Footprint(config, self.family, self.dtype, self.device_type, trains=False).weight_bytes(False)
        if config.engine_role.in_trainer_process:
            held += KEPT_CACHE_SHARE * card_bytes
        fitting = (_EFFICIENT_PACK_TOKENS - config.data.max_prompt_tokens) // config.rollout.max_completion_tokens
        piece = longest_piece(config, self.family, max(1, min(fitting, config.rollout.completions_per_prompt)))
        return self.activation_bytes(piece, True) > self.pack_bytes(usable_bytes(card_bytes) - held, True)

    @cached_property
    def role(self) -> ModelRole:
        return self.config.policy_role if self.trains else self.config.reference_role

    @property
    def ranks(self) -> int:
        return self.role.ranks

    @property
    def parallel(self) -> Parallel:
        return self.role.parallel

    @property
    def compiles(self) -> bool:
        return self.config.train.compiles_on(self.device_type)

    @property
    def max_auto_pack_tokens(self) -> int:
        parallel = self.parallel
        return MAX_AUTO_PACK_TOKENS * parallel.context * (parallel.tensor if parallel.sequence else 1)

    @property
    def _on_megatron(self) -> bool:
        return self.role.backend == "megatron"

    @property
    def _megatron_decoder_weights(self) -> float:
        counts = self.counts
        parallel = self.parallel
        return (
            counts.layers / parallel.pipeline + counts.embedding + counts.head * (parallel.pipeline == 1)
        ) / parallel.tensor

    @property
    def _trained_weights(self) -> float:
        counts = self.counts
        if not self.trains:
            return 0
        if self._on_megatron:
            return self._megatron_decoder_weights + counts.tower * counts.trains_tower
        return self._shard(counts.adapters or counts.total - counts.tower * (not counts.trains_tower))

    def _shard(self, weights: int) -> float:
        return weights / self.ranks

    def _float32_shards(self, compensated: bool) -> bool:
        return self.trains and self.ranks > 1 and not compensated

    def _tower_bytes(self, pixels: int, learning: bool) -> float:
        tower = self.family.tower_shape if isinstance(self.family, VisionFamily) else None
        if not (pixels and tower):
            return 0
        if learning and not self.counts.trains_tower:
            return 0  # A frozen tower's tensors are gone before the decoder's peak.
        parallel = self.parallel
        sizer = self._sizer
        pixels_here = pixels / (parallel.tensor * parallel.context)
        patches = pixels_here / tower.patch_side**2
        mixers = [sizer.attention(patches, tower.width, tower.width)] * tower.depth * parallel.pipeline
        blocks = sizer.stack(patches, tower.width, mixers, sizer.mlp(patches, tower.mlp_width), learning)
        return blocks + pixels_here * 6 * self.dtype.itemsize  # A patch has 3 colours and up to 2 frames.

    @property
    def _sizer(self) -> ActivationSizer:
        recompute = self.config.train.recompute
        return ActivationSizer(self.device_type, self.dtype, self.compiles, self._on_megatron, recompute)
