"""A transformers model that runs on packs."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn

from vlrl.models.attention import AttentionLayer, AttentionPlan, AttentionRule, attend
from vlrl.models.cpu_linear import CpuLinears
from vlrl.models.experts import ExpertLoad
from vlrl.models.family import Family, VisionFamily
from vlrl.models.features import FeatureCache, encode_media
from vlrl.models.files import StoredWeights
from vlrl.models.head import Head, TokenScores
from vlrl.models.layers import LayerRunner
from vlrl.models.pack import Pack
from vlrl.models.recurrence import recur
from vlrl.models.recurrence_plan import RecurrencePlan


class Mixing(NamedTuple):
    """How tokens see one another in one pass. Each function first gets its layer's number among those of its kind."""

    attention: Callable[[int, Tensor, Tensor, Tensor, AttentionRule], Tensor]
    recurrence: Callable[[int, nn.Module, Tensor, Tensor, Tensor], Tensor]  # and then the layer's DeltaNet


def _plain_attention(mixing: Mixing, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return mixing.attention(layer, query, key, value, AttentionRule())


def empty_model(family: Family, dtype: torch.dtype) -> Any:
    """The family's transformers model with real buffers and weights that take no memory yet."""
    with init_empty_weights(include_buffers=False):
        grouped = {"experts_implementation": "grouped_mm"} if family.experts_per_token else {}
        model = getattr(transformers, family.auto_class).from_config(family.config, dtype=dtype, **grouped)
    model.tie_weights()
    return model.eval()


def materialise(module: nn.Module, device: torch.device) -> None:
    """Give memory to the weights of an empty module. Unlike `to_empty`, this keeps ties and buffers."""
    made: dict[nn.Parameter, nn.Parameter] = {}
    for part in module.modules():
        for name, old in list(part.named_parameters(recurse=False)):
            if old.is_meta:
                if old not in made:
                    made[old] = nn.Parameter(torch.empty_like(old, device=device), old.requires_grad)
                setattr(part, name, made[old])
    module.to(device)


class Network(nn.Module):
    """Wraps a transformers model, and replaces its layers' forward passes with ones that share the prompt."""

    def __init__(self, family: Family, model: Any, runner: LayerRunner, device: torch.device) -> None:
        super().__init__()
        self.family = family
        self.model = model
        self.runner = runner
        self.device = device
        self.frozen_features: FeatureCache | None = None
        self.always_run_tower = False  # where ranks share the tower's collectives, one with no image must join in
        for layer in self.decoder.layers:
            # Called as a module, so that FSDP's hooks fire.
            layer.forward = runner.decoder_forward(layer, family.mixer(layer), family.mlp(layer))
        self.cpu_linears = CpuLinears()
        if device.type == "cpu" and not runner.compile:
            self.cpu_linears.take_over(model)
        self.expert_load = ExpertLoad(self.decoder.layers, device)
        if isinstance(family, VisionFamily):
            family.tune_vision(model, runner)

    @classmethod
    def load(
        cls, family: Family, stored: StoredWeights, dtype: torch.dtype, runner: LayerRunner, device: torch.device
    ) -> "Network":
        """A whole copy of the model, for inference."""
        model = empty_model(family, dtype).requires_grad_(False)
        materialise(model, device)
        for name, weight in model.named_parameters():
            weight.copy_(stored.read(name, weight.shape))
        return cls(family, model, runner, device)

    @property
    def decoder(self) -> Any:
        return self.model.get_submodule(self.family.decoder_name)

    @property
    def attention_layers(self) -> list[AttentionLayer]:
        return self.family.attention_layers

    @property
    def dtype(self) -> torch.dtype:
        return self.model.lm_head.weight.dtype

    @property
    def can_capture_graphs(self) -> bool:
        """Whether a token step reads no value back to the host, so that it can be a CUDA graph."""
        if self.device.type != "cuda":
            return False
        if not self.family.experts_per_token:
            return True
        # Torch's grouped product reads its groups' sizes back, except in bfloat16 on Hopper and Blackwell.
        return self.dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] in (9, 10)

    def forward(self, pack: Pack, head: Head, mixing: Mixing | None = None) -> TokenScores:
        """Score a pack's targets. Unless `mixing` says otherwise, its tokens see only what the pack holds."""
        mixing = mixing or self._mixing_within(pack)
        hidden = self.packed_states(pack, mixing)
        return head(self.decoder.norm(hidden.index_select(0, pack.sources)), self.model.lm_head.weight, pack.targets)

    def packed_states(self, pack: Pack, mixing: Mixing) -> Tensor:
        hidden = self.decoder.embed_tokens(pack.token_ids)
        if not len(pack.image_slots) and not self.always_run_tower:
            return self.run_layers(hidden, pack.positions, mixing)
        first, *deeper = self._features(pack).unbind(1)
        hidden = hidden.index_copy(0, pack.image_slots, first)
        return self.run_layers(hidden, pack.positions, mixing, [(pack.image_slots, rows) for rows in deeper])

    def token_states(self, token_ids: Tensor, positions: Tensor, mixing: Mixing) -> Tensor:
        """Return the last layer's states for one text token of each sequence. `positions` is 3 x tokens."""
        return self.run_layers(self.decoder.embed_tokens(token_ids), positions, mixing)

    def logits(self, states: Tensor) -> Tensor:
        return self.model.lm_head(self.decoder.norm(states))

    def run_layers(
        self,
        hidden: Tensor,
        positions: Tensor,
        mixing: Mixing,
        additions: Sequence[tuple[Tensor, Tensor]] = (),
    ) -> Tensor:
        decoder = self.decoder
        rotation = self.family.rotation(decoder.rotary_emb, hidden, positions)
        recurrent = self.family.recurrent_layers
        for index, layer in enumerate(decoder.layers):
            earlier = bisect_left(recurrent, index)
            if index in recurrent:
                hidden = layer(hidden, rotation, partial(mixing.recurrence, earlier, layer.linear_attn))
            else:
                hidden = layer(hidden, rotation, partial(_plain_attention, mixing, index - earlier))
            if index < len(additions):
                hidden = hidden.index_add(0, *additions[index])
        return hidden

    def _mixing_within(self, pack: Pack) -> Mixing:
        plan = AttentionPlan.prefixed(pack.segments, self.device)
        runs = RecurrencePlan(pack.segments, self.device)
        return Mixing(
            lambda _, query, key, value, rule: attend(query, key, value, plan, rule),
            lambda _, mixer, inputs, log_decay, beta: recur(mixer, inputs, log_decay, beta, runs, self.runner.fused)[0],
        )

    def _features(self, pack: Pack) -> Tensor:
        encode = self.frozen_features.encode if self.frozen_features else encode_media
        return encode(self.family, self.model, pack.media, self.device)
