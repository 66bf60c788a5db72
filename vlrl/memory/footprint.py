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

BUCKET_WEIGHTS = 1 << 26
"""One kernel updates this many weights. Compensated weights are widened to float32 a bucket at a time."""
PACK_MEMORY_SHARE = 0.8
"""A pack may take this share of the free memory. The allocator's fragments take the rest."""
MAX_AUTO_PACK_TOKENS = 32768
"""The limit for one device. It is far past the size at which matrix products reach full speed."""
_EFFICIENT_PACK_TOKENS = 8192


def usable_bytes(card_bytes: float) -> float:
    """What tensors can have of a card, after the driver, CUDA's context and NCCL's buffers."""
    return 0.96 * card_bytes - (1 << 30)


class PieceSize(NamedTuple):
    """The size of one prompt, with those of its completions that are in the same pack."""

    prompt_tokens: int
    completions: int
    completion_tokens: int  # This is the sum over the completions.
    pixels: int

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class WeightCounts(NamedTuple):
    """Numbers of parameters, by part of the model."""

    layers: int  # These are the decoder's layers, with its final norm.
    embedding: int
    head: int  # It is 0 if the head is tied to the embedding.
    tower: int
    adapters: int
    trains_tower: bool

    @property
    def total(self) -> int:
        return self.layers + self.embedding + self.head + self.tower


@lru_cache(maxsize=16)  # Building even an empty model takes a second, and advice tries dozens of configs.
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
        pixels_per_token = family.token_side**2
        full_prompt_pixels = data.max_prompt_tokens * pixels_per_token
        image_pixels = data.max_pixels or full_prompt_pixels
        prompt_pixels = min(full_prompt_pixels, data.max_images_per_prompt * image_pixels)
        reply_images = config.max_sequence_images - data.max_images_per_prompt
        reply_pixels = min(reply_images * image_pixels, config.rollout.max_completion_tokens * pixels_per_token)
        pixels = prompt_pixels + completions * reply_pixels
    return PieceSize(data.max_prompt_tokens, completions, completions * config.rollout.max_completion_tokens, pixels)


@dataclass(frozen=True)
class Footprint:
    """The memory of the policy's fullest rank or, without `trains`, of the reference's."""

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
        unsharded = 0 if counts.trains_tower else counts.tower  # Every rank holds all of a frozen tower.
        needed = size * (unsharded + self._shard(counts.total + counts.adapters - unsharded))
        if self._float32_shards(compensated):  # The shards of trained weights are then their own master copies.
            needed += (4 - size) * self._trained_weights
        return needed

    def gradient_bytes(self) -> float:
        return 4 * self._trained_weights

    def optimizer_bytes(self, compensated: bool) -> float:
        """Adam's two moments, and what it takes to know each weight exactly."""
        bytes_per_weight = 8
        if self._optimizer_has_master_weights(compensated):
            bytes_per_weight += 4
        needed = bytes_per_weight * self._trained_weights
        if self._on_megatron:  # Its optimizer is sharded over the ranks that hold the same slice of the model.
            return needed * self.parallel.tensor * self.parallel.pipeline / self.ranks
        return needed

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
        if self.compiles:
            needed = cells * 2 * size
        else:
            float32_copies = 3 if learning or size < 4 else 2
            needed = cells * (size + 4 * float32_copies)

        updates_all_weights = learning and not self.config.model.lora
        layer_weights = counts.layers / text.num_hidden_layers
        if updates_all_weights:
            embedding_gradient = size * counts.embedding / tensor
            needed = max(needed, embedding_gradient) + embedding_gradient
            # The gradient of one layer is larger still if it has many experts.
            needed = max(needed, size * layer_weights / tensor)
        if self.ranks > 1 and not self._on_megatron:
            gathered_weights = counts.embedding + counts.head + 2 * layer_weights
            bytes_per_weight = 2 * size
            if updates_all_weights:
                bytes_per_weight += 4  # Their gradients are reduced in float32.
            needed += gathered_weights * bytes_per_weight
        return needed

    def activation_bytes(self, piece: PieceSize, learning: bool) -> float:
        """The activations of one pass over `piece`. With `learning`, it keeps what its backward pass needs."""
        family = self.family
        text = self.family.text
        size = self.dtype.itemsize
        parallel = self.parallel
        tokens = piece.tokens / parallel.context
        width = text.hidden_size / self._sequence_parallel_ranks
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
        # A pipeline's first stage has a share of the layers, but it holds one pack for each stage, so that evens out.
        decoder = sizer.stack(tokens, width, mixers, mlp, learning)
        last_norm_bytes_per_value = (2 * size + 4) / self._sequence_parallel_ranks
        embeddings_and_last_norm = tokens * text.hidden_size * (2 * size + last_norm_bytes_per_value)
        return decoder + embeddings_and_last_norm + self._tower_bytes(piece.pixels, learning)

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
        """Whether the optimizer uses compensated weights in place of float32 master weights.

        `auto` keeps master weights if they leave room for a pack of a good size. On a CPU, `card_bytes` is None.
        """
        choice = self.config.train.master_weights
        config = self.config
        if self._on_megatron or self.dtype == torch.float32 or not self.trains:
            return False
        if choice != "auto" or card_bytes is None:
            return choice == "compensated"
        held = self.weight_bytes(compensated=False) + self.gradient_bytes() + self.optimizer_bytes(compensated=False)
        if config.has_reference_model and config.reference.colocate and not config.reference_role.offloads_weights:
            reference = Footprint(config, self.family, self.dtype, self.device_type, trains=False)
            held += reference.weight_bytes(compensated=False)
        if config.engine_role.in_trainer_process:
            held += KEPT_CACHE_SHARE * card_bytes
        room = self.pack_bytes(usable_bytes(card_bytes) - held, learning=True)

        fitting = (_EFFICIENT_PACK_TOKENS - config.data.max_prompt_tokens) // config.rollout.max_completion_tokens
        completions = max(1, min(fitting, config.rollout.completions_per_prompt))
        piece = longest_piece(config, self.family, completions)
        return self.activation_bytes(piece, learning=True) > room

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
        return MAX_AUTO_PACK_TOKENS * self.parallel.context * self._sequence_parallel_ranks

    @property
    def _sequence_parallel_ranks(self) -> int:
        return self.parallel.tensor if self.parallel.sequence else 1

    @property
    def _on_megatron(self) -> bool:
        return self.role.backend == "megatron"

    @property
    def _megatron_decoder_weights(self) -> float:
        counts = self.counts
        parallel = self.parallel
        first_stage = counts.layers / parallel.pipeline + counts.embedding
        if parallel.pipeline == 1:
            first_stage += counts.head
        return first_stage / parallel.tensor

    @property
    def _trained_weights(self) -> float:
        counts = self.counts
        if not self.trains:
            return 0
        trained_tower = counts.tower if counts.trains_tower else 0
        if self._on_megatron:
            return self._megatron_decoder_weights + trained_tower
        if counts.adapters:
            return self._shard(counts.adapters)
        return self._shard(counts.total - counts.tower + trained_tower)

    def _shard(self, weights: int) -> float:
        return weights / self.ranks

    def _float32_shards(self, compensated: bool) -> bool:
        return self.trains and self.ranks > 1 and not compensated

    def _optimizer_has_master_weights(self, compensated: bool) -> bool:
        if self.dtype == torch.float32:
            return False
        if self._on_megatron:
            return True
        return self.ranks == 1 and not compensated  # On several ranks, the shards themselves are float32.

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
