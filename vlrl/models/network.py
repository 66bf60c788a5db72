"""A transformers model that runs on packs."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from vlrl.models.attention import AttentionLayer, AttentionPlan, AttentionRule, attend
from vlrl.models.cpu_linear import CpuLinears
from vlrl.models.experts import ExpertLoad
from vlrl.models.family import Family, VisionFamily
from vlrl.models.features import FeatureCache, encode_media
from vlrl.models.files import StoredWeights
from vlrl.models.head import Head, TokenScores, capped
from vlrl.models.layers import LayerRunner, layer_stack
from vlrl.models.mixing import DecoderPass, Mixing, SlotFeatures
from vlrl.models.own_pass import OwnLayers, OwnPass
from vlrl.models.pack import Pack
from vlrl.models.probe import SharingRefused
from vlrl.models.recurrence import recur
from vlrl.models.recurrence_plan import RecurrencePlan
from vlrl.models.sharing_check import check_processor_arguments, check_sharing
from vlrl.models.stock_pass import StockPass

# These kinds of rotary embedding compare the highest position with a limit, which reads it back from the device.
_ROPE_THAT_READS_POSITIONS = ("dynamic", "longrope")


def materialise(module: nn.Module, device: torch.device) -> None:
    """Give memory to the weights of an empty module. Unlike `to_empty`, this keeps ties and buffers."""
    replacements: dict[nn.Parameter, nn.Parameter] = {}
    for part in module.modules():
        for name, empty in list(part.named_parameters(recurse=False)):
            if not empty.is_meta:
                continue
            if empty not in replacements:
                replacements[empty] = nn.Parameter(torch.empty_like(empty, device=device), empty.requires_grad)
            setattr(part, name, replacements[empty])
    module.to(device)


def stored_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that a model's files hold, such as Gemma 4's layer scales. The others follow from the config."""
    saved_names = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved_names}


def load_buffers(model: nn.Module, stored: StoredWeights) -> None:
    for name, buffer in stored_buffers(model).items():
        buffer.copy_(stored.read(name, buffer.shape, index=()))


class Network(nn.Module):
    """Wraps a transformers model, so that its passes share each prompt among its completions."""

    def __init__(self, family: Family, model: Any, runner: LayerRunner, device: torch.device) -> None:
        """Call `prepare` once the model's weights are loaded."""
        super().__init__()
        self.family = family
        self.model = model
        self.runner = runner
        self.device = device
        self.frozen_features: FeatureCache | None = None
        # Where ranks share the tower's collectives, a rank that has no image must still join in.
        self.always_run_tower = False
        self._pass: DecoderPass
        if isinstance(family, OwnLayers):
            self._pass = OwnPass(family, model, runner)
        else:
            self._pass = StockPass(family, model, runner)
        self.cpu_linears = CpuLinears()
        if device.type == "cpu" and not runner.compile:
            self.cpu_linears.take_over(model)
        self.expert_load = ExpertLoad(self.layers if isinstance(family, OwnLayers) else [], device)
        if isinstance(family, VisionFamily):
            family.tune_vision(model, runner)

    @classmethod
    def load(
        cls, family: Family, stored: StoredWeights, dtype: torch.dtype, runner: LayerRunner, device: torch.device
    ) -> "Network":
        """A whole copy of the model, for inference."""
        model = family.empty_model(dtype).requires_grad_(False)
        materialise(model, device)
        for name, weight in model.named_parameters():
            weight.copy_(stored.read(name, weight.shape))
        load_buffers(model, stored)
        network = cls(family, model, runner, device)
        network.prepare()
        return network

    @torch.no_grad()
    def prepare(self) -> None:
        """Find out how the layers attend, and refuse a model that would give wrong results with its prompts shared."""
        try:
            self._pass.prepare()
            if self.family.options.arguments and isinstance(self._pass, StockPass):
                check_processor_arguments(self.family, self._pack_logits, self.device)
            if not self.family.is_tested:
                assert isinstance(self._pass, StockPass)
                check_sharing(self.family, self.model, self._pass, self._pack_logits, self.device)
        except (AttributeError, IndexError, KeyError, TypeError, ValueError, RuntimeError) as error:
            if self.family.is_tested or isinstance(error, torch.OutOfMemoryError):
                raise
            raise SharingRefused(self.family, f"a trial pass failed ({type(error).__name__}: {error})") from error

    @property
    def decoder(self) -> Any:
        return self.model.get_submodule(self.family.decoder_name)

    @property
    def layers(self) -> list[nn.Module]:
        return layer_stack(self.decoder)

    @property
    def attention_layers(self) -> list[AttentionLayer]:
        return self._pass.attention_layers

    @property
    def dtype(self) -> torch.dtype:
        return self.model.lm_head.weight.dtype

    @property
    def can_capture_graphs(self) -> bool:
        """Whether a token step is known to read no value back to the host, so that it can be a CUDA graph."""
        family = self.family
        if self.device.type != "cuda" or not family.is_tested:
            return False
        if family.rope_settings.get("rope_type") in _ROPE_THAT_READS_POSITIONS:
            return False
        if not family.experts_per_token:
            return True
        # Torch's grouped product reads its groups' sizes back, except in bfloat16 on Hopper and Blackwell.
        return self.dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] in (9, 10)

    def forward(self, pack: Pack, head: Head, mixing: Mixing | None = None) -> TokenScores:
        """Score a pack's targets. Unless `mixing` says otherwise, its tokens see only what the pack holds."""
        states = self.packed_states(pack, mixing or self._mixing_within(pack))
        head_inputs = self._pass.head_inputs(states.index_select(0, pack.sources))
        head = replace(head, logit_cap=self._pass.logit_cap)
        return head(head_inputs, self.model.lm_head.weight, pack.targets)

    def packed_states(self, pack: Pack, mixing: Mixing) -> Tensor:
        """Return the last layer's states for every token of a pack."""
        images = None
        if len(pack.image_slots) or self.always_run_tower:
            encode = self.frozen_features.encode if self.frozen_features else encode_media
            images = SlotFeatures(pack.image_slots, encode(self.family, self.model, pack.media, self.device))
        return self._pass.states(pack.token_ids, pack.positions, mixing, images)

    def token_states(self, token_ids: Tensor, positions: Tensor, mixing: Mixing) -> Tensor:
        """Return the last layer's states for one text token of each sequence. `positions` is 3 x tokens."""
        return self._pass.states(token_ids, positions, mixing, None)

    def logits(self, states: Tensor) -> Tensor:
        return capped(self.model.lm_head(self._pass.head_inputs(states)), self._pass.logit_cap)

    def _pack_logits(self, pack: Pack) -> Tensor:
        states = self.packed_states(pack, self._mixing_within(pack))
        return self.logits(states.index_select(0, pack.sources))

    def _mixing_within(self, pack: Pack) -> Mixing:
        attention_plan = AttentionPlan.prefixed(pack.segments, self.device)
        recurrence_plan = RecurrencePlan(pack.segments, self.device)

        def attention(_: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
            return attend(query, key, value, attention_plan, rule)

        def recurrence(_: int, mixer: nn.Module, inputs: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
            output, _carry = recur(mixer, inputs, log_decay, beta, recurrence_plan, self.runner.fused)
            return output

        return Mixing(attention, recurrence)
