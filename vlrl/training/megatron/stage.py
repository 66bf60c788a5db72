"""One rank's part of the model: Megatron's GPT layers with prefix attention, and on the first stage the tower."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import TransformerLayer
from numpy.typing import NDArray
from torch import Tensor, nn

from vlrl.models.family import VisionFamily
from vlrl.models.features import FeatureCache, encode_media, media_digest
from vlrl.models.head import Head, TokenScores
from vlrl.models.network import materialise
from vlrl.models.own_pass import OwnLayers
from vlrl.models.pack import Pack
from vlrl.training.backend import BackendSpec
from vlrl.training.megatron.microbatches import ContextSplit, Microbatch


class _Norm(nn.RMSNorm):
    """Replaces Megatron's own norm, which refuses sequence parallelism without Apex."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


class _PrefixAttention(nn.Module):
    """Attention in which a group's completions share their prompt.

    The function for it arrives as `attention_bias`, which Megatron hands through untouched, also when it recomputes.
    """

    def __init__(self, pg_collection: Any, layer_number: int, **_: Any) -> None:
        super().__init__()
        self._layer_number = layer_number
        self._context_group = pg_collection.cp

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, attention_bias: Any, **__: Any) -> Tensor:
        if self._context_group.size() > 1:
            both = tensor_parallel.gather_from_sequence_parallel_region(
                torch.cat([key, value], 1), group=self._context_group
            )
            key, value = both.chunk(2, dim=1)
        # Megatron's second axis is the batch, and a pack is a batch of one.
        attended = attention_bias(self._layer_number, query[:, 0], key[:, 0], value[:, 0])
        return attended.flatten(1)[:, None]


class _Layer(TransformerLayer):
    """Image features that later layers add (DeepStack) ride behind the hidden states, on the batch axis.

    That way they pass through recomputation and between pipeline stages, and their gradients come back.
    """

    def forward(self, hidden_states: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, Any]:
        if hidden_states.shape[1] == 1:
            return super().forward(hidden_states, *arguments, **options)
        hidden, added, later = hidden_states.tensor_split([1, 2], dim=1)
        hidden, context = super().forward(hidden.contiguous(), *arguments, **options)
        return torch.cat([hidden + added, later], dim=1), context


class _SumOverRanks(torch.autograd.Function):
    """An all-reduce with a gradient, which gives every rank the image features of all."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: dist.ProcessGroup, copies: int) -> Tensor:
        """`copies` of the group's ranks get the same gradient; the others get their own tokens' part."""
        ctx.group = group
        ctx.copies = copies
        total = rows.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        total = gradient.contiguous() / ctx.copies
        dist.all_reduce(total, group=ctx.group)
        return total, None, None


def _recompute_settings(spec: BackendSpec) -> dict[str, Any]:
    recompute = spec.runner.recompute
    if not spec.trains or recompute == "none":
        return {}
    if recompute == "full":
        return {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return {"recompute_granularity": recompute}


def _transformer_config(spec: BackendSpec) -> Any:
    family = spec.model.family
    parallel = spec.parallel
    runner = spec.runner
    text = family.text
    return TransformerConfig(
        num_layers=text.num_hidden_layers,
        hidden_size=text.hidden_size,
        ffn_hidden_size=text.intermediate_size,
        num_attention_heads=text.num_attention_heads,
        num_query_groups=text.num_key_value_heads,
        kv_channels=family.head_size,
        normalization="RMSNorm",
        layernorm_epsilon=text.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=F.silu,
        bias_activation_fusion=runner.compile and spec.model.device_type == "cuda",
        add_bias_linear=False,
        add_qkv_bias=not family.normalises_heads,
        qk_layernorm=family.normalises_heads,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        perform_initialization=False,
        use_cpu_initialization=spec.model.device_type == "cpu",
        bf16=spec.model.dtype == torch.bfloat16,
        params_dtype=spec.model.dtype,
        pipeline_dtype=spec.model.dtype,
        tensor_model_parallel_size=parallel.tensor,
        pipeline_model_parallel_size=parallel.pipeline,
        context_parallel_size=parallel.context,
        sequence_parallel=parallel.sequence and parallel.tensor > 1,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # The default refuses variable lengths, even with no experts.
        calculate_per_token_loss=True,  # Megatron must average nothing, since the loss has its own denominators.
        **_recompute_settings(spec),
    )


def _layer_spec(config: Any) -> Any:
    """Megatron's description of a GPT layer, with this file's layer, attention and norms put in."""
    layer = get_gpt_layer_local_spec(qk_layernorm=config.qk_layernorm, normalization="RMSNorm")
    layer.module = _Layer
    layer.submodules.input_layernorm = _Norm
    layer.submodules.pre_mlp_layernorm = _Norm
    attention = layer.submodules.self_attention.submodules
    attention.core_attention = _PrefixAttention
    if config.qk_layernorm:
        attention.q_layernorm = _Norm
        attention.k_layernorm = _Norm
    return layer


class Stage(MegatronModule):
    """One pipeline stage, in the form that Megatron's schedules and DDP expect of a model."""

    def __init__(self, spec: BackendSpec, model: Any) -> None:
        """`model` is the empty transformers model, which lends its vision tower and rotary embedding."""
        config = _transformer_config(spec)
        super().__init__(config)
        self._spec = spec
        self._family = spec.model.family
        self._lender = [model]  # The list keeps torch from making it a submodule.
        layers = [_layer_spec(config)] * get_num_layers_to_build(config)
        tensor_ranks = spec.parallel.tensor
        padded_vocab_size = math.ceil(self._family.text.vocab_size / tensor_ranks) * tensor_ranks
        self.gpt = GPTModel(
            config,
            TransformerBlockSubmodules(layers, layer_norm=_Norm),
            vocab_size=padded_vocab_size,
            max_sequence_length=self._family.text.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=self._family.config.tie_word_embeddings,
            position_embedding_type="none",  # The rotary angles come from the family.
            scatter_embedding_sequence_parallel=False,  # `_embed` scatters, once the images are merged in.
        ).to(spec.model.device)
        for name in ("pre_process", "post_process", "model_type", "set_input_tensor"):
            setattr(self, name, getattr(self.gpt, name))
        self.share_embeddings_and_output_weights = self.gpt.share_embeddings_and_output_weights
        self.shared_embedding_or_output_weight = self.gpt.shared_embedding_or_output_weight
        self.rotary = model.get_submodule(self._family.decoder_name).rotary_emb.to(spec.model.device)
        self.towers = nn.ModuleList()
        if self.pre_process:
            self.towers.extend(model.get_submodule(name) for name in self._family.vision_names)
        materialise(self.towers, spec.model.device)
        if isinstance(self._family, VisionFamily):
            self._family.tune_vision(model, spec.runner)
        self.requires_grad_(spec.trains)
        self._trains_tower = bool(self.towers) and spec.trains and not spec.config.model.freeze_vision
        self.towers.requires_grad_(self._trains_tower)
        self._encode = encode_media if self._trains_tower else FeatureCache(spec.config.model.vision_cache_bytes).encode

    def forward(self, microbatch: Microbatch) -> Tensor:
        if microbatch.work is not None:
            return self._hidden_states(microbatch)
        with torch.no_grad():
            hidden = self._hidden_states(microbatch)
        # The schedule still goes backward from the result, and sends the stage before a gradient. This makes it zero.
        stage_input = hidden.new_zeros(0, requires_grad=True) if self.pre_process else self.gpt.decoder.input_tensor
        return hidden + stage_input[:0].sum()

    def _hidden_states(self, microbatch: Microbatch) -> Tensor:
        pack = microbatch.pack
        split = self._context_split(len(pack.token_ids))
        device = pack.token_ids.device
        local_tokens = torch.as_tensor(np.concatenate(split.local_ranges), device=device)
        hidden = None  # Megatron gives later stages their input through `set_input_tensor`.
        if self.pre_process:
            hidden = self._embed(pack, local_tokens)
        assert isinstance(self._family, OwnLayers)
        cos, sin = self._family.rotation(self.rotary, torch.empty(0, device=device), pack.positions[:, local_tokens])
        angles = torch.atan2(sin, cos)[:, None, None]
        return self.gpt.decoder(hidden, None, rotary_pos_emb=angles, attention_bias=microbatch.attention(pack, split))

    def _embed(self, pack: Pack, local_tokens: Tensor) -> Tensor:
        """Embed this rank's tokens, with the images' features in place of their placeholders."""
        hidden = self.gpt.embedding(pack.token_ids[None], None)
        if len(pack.image_slots) or self._trains_tower:
            features = self._features(pack)[:, : 1 + self.config.num_layers]
            deepstack_maps = features.shape[1] - 1
            hidden = F.pad(hidden, (0, 0, 0, deepstack_maps))
            hidden = hidden.index_copy(0, pack.image_slots, features)
        hidden = hidden.index_select(0, local_tokens)
        if self.config.sequence_parallel:
            hidden = tensor_parallel.scatter_to_sequence_parallel_region(hidden)
        return hidden

    def scores(self, hidden: Tensor, pack: Pack, head: Head) -> TokenScores:
        """Give every rank of the last stage the whole pack's scores. Only its own tokens' scores have a gradient."""
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        if self.share_embeddings_and_output_weights:
            weight = self.shared_embedding_or_output_weight()
        else:
            weight = self.gpt.output_layer.weight
        unpadded_weight = weight[: self._family.text.vocab_size - head.first_id]

        # Find the row of `hidden` that predicts each target. Other context-parallel ranks' rows fall outside it.
        split = self._context_split(len(pack.token_ids))
        rows = torch.as_tensor(split.row_of_token, device=hidden.device)[pack.sources]
        rows -= parallel_state.get_context_parallel_rank() * len(hidden)
        local_targets = torch.nonzero((rows >= 0) & (rows < len(hidden)))[:, 0]

        local_hidden = hidden[:, 0].index_select(0, rows[local_targets])
        local_scores = torch.stack(head(local_hidden, unpadded_weight, pack.targets[local_targets]))
        whole = local_scores.new_zeros(3, len(rows)).index_copy(1, local_targets, local_scores)
        if self.config.context_parallel_size > 1:
            total = whole.detach().clone()
            dist.all_reduce(total, group=parallel_state.get_context_parallel_group())
            whole = whole + (total - whole.detach())  # This adds the other ranks' values, and no gradient.
        return TokenScores(whole[0], whole[1], whole[2].detach())

    def sum_tower_gradients(self) -> None:
        """Sum over the tensor-parallel ranks, which ran different images. Megatron's DDP has summed over the rest."""
        if not self._trains_tower or self._spec.parallel.tensor == 1:
            return
        group = parallel_state.get_tensor_model_parallel_group()
        for weight in self.towers.parameters():
            dist.all_reduce(weight.main_grad, group=group)  # type: ignore[attr-defined]

    def _context_split(self, tokens: int) -> ContextSplit:
        """Each rank gets an early chunk of the tokens and a late one, which evens the work."""
        ranks = self.config.context_parallel_size
        size = tokens // (2 * ranks)
        chunks = [range(number * size, (number + 1) * size) for number in range(2 * ranks)]
        chunks_by_rank = [[chunks[rank], chunks[-1 - rank]] for rank in range(ranks)]
        token_of_row = np.array(chunks_by_rank).flatten()
        return ContextSplit(chunks_by_rank[parallel_state.get_context_parallel_rank()], np.argsort(token_of_row))

    def _features(self, pack: Pack) -> Tensor:
        """Each image is encoded by one of the ranks that share the pack."""
        group = parallel_state.get_tensor_and_context_parallel_group()
        media = pack.media
        assert isinstance(self._family, VisionFamily)
        counts = [self._family.slot_count(item.shape) for item in media]
        if self._trains_tower:
            owners = _balanced_owners(counts, group.size())
        else:
            # The content picks the rank, so that an image returns to the one that has it cached.
            owners = np.array([media_digest(item)[0] % group.size() for item in media])
        local_media = [item for item, owner in zip(media, owners, strict=True) if owner == group.rank()]
        if local_media or self._trains_tower:
            features = self._encode(self._family, self._lender[0], local_media, pack.token_ids.device)
        else:
            embedding = self.gpt.embedding.word_embeddings.weight
            features = embedding.new_empty(0, self._family.feature_depth, self.config.hidden_size)
        if group.size() == 1 or not media:
            return features
        row_owners = np.repeat(owners, counts)
        local_rows = torch.as_tensor(np.flatnonzero(row_owners == group.rank()), device=features.device)
        spread = features.new_zeros(sum(counts), *features.shape[1:]).index_copy(0, local_rows, features)
        return _SumOverRanks.apply(spread, group, self._spec.parallel.tensor)


def _balanced_owners(token_counts: Sequence[int], ranks: int) -> NDArray[Any]:
    """Give each image, largest first, to the rank that has the fewest tokens so far."""
    owners = np.zeros(len(token_counts), int)
    loads = np.zeros(ranks, int)
    for index in np.argsort(token_counts, kind="stable")[::-1]:
        owners[index] = loads.argmin()
        loads[owners[index]] += token_counts[index]
    return owners
