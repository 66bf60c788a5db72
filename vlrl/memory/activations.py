"""How many bytes of activations a stack of layers takes, from a count of the tensors that each part keeps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from vlrl.models.family import ExpertShape
from vlrl.models.fla_kernels import uses_fla
from vlrl.models.recurrence_plan import CHUNK_TOKENS


class PartBytes(NamedTuple):
    """The memory of one layer's MLP, or of its token mixer, which is attention or a recurrence."""

    kept: float
    """What it keeps for the backward pass."""
    recomputable: float
    """How much of that selective recomputation drops."""
    backward: float
    """What it takes in addition while its backward pass runs."""
    forward: float
    """What it takes while it runs with no gradients."""


@dataclass(frozen=True)
class ActivationSizer:
    """The settings that decide which tensors a layer keeps. Each method sizes one kind of layer."""

    device_type: str
    dtype: torch.dtype
    compiles: bool
    """Compiled layers keep only the inputs of norms and activation functions."""
    on_megatron: bool
    recompute: str

    def stack(self, tokens: float, width: float, mixers: Sequence[PartBytes], mlp: PartBytes, learning: bool) -> float:
        """Add up what the layers, one for each mixer, keep for the backward pass, and what the running one takes."""
        states = tokens * width * self.dtype.itemsize
        if not learning:
            return 4 * states + mlp.forward + max(mixer.forward for mixer in mixers)
        state_copies = 3 if self._layers_compile else 2
        kept_besides_mixer = 2 * self._norm(tokens * width) + state_copies * states + mlp.kept
        if self.recompute == "full":
            running = max(mixer.kept + max(mlp.backward, mixer.backward) for mixer in mixers)
            return (len(mixers) + 2) * states + kept_besides_mixer + running
        kept = 2 * states
        running = mlp.backward
        for mixer in mixers:
            dropped = mixer.recomputable if self.recompute == "selective" else 0
            kept += kept_besides_mixer + mixer.kept - dropped
            running = max(running, dropped + mixer.backward)
        return kept + running

    def attention(
        self,
        tokens: float,
        query_width: float,
        key_width: float,
        key_tokens: float | None = None,
        normed: bool = False,
        gated: bool = False,
    ) -> PartBytes:
        """Under context parallelism a rank has queries for `tokens`, and gathers the keys of all `key_tokens`."""
        size = self.dtype.itemsize
        key_tokens = key_tokens or tokens
        queries = tokens * query_width * size
        keys_and_values = 2 * tokens * key_width * size
        gathered = 2 * key_tokens * key_width * size if key_tokens > tokens else 0

        kept = 2 * queries + keys_and_values + gathered  # The output is as large as the queries.
        if self.on_megatron:
            kept += queries  # It keeps the output of its fused projection too.
        if gated:
            kept += 3 * queries
        if normed:
            kept += self._norm(tokens * (query_width + key_width))

        # The backward pass holds the gradients of the output, of the inputs, and of one part's inputs.
        backward = 3 * queries + 2 * max(keys_and_values, gathered)
        if self.device_type == "cuda":
            # Its kernels add up the queries' gradient in float32, and give each query head its own for keys and values.
            backward += 4 * tokens * query_width + 2 * key_tokens * query_width * size
        return PartBytes(kept, recomputable=gathered, backward=backward, forward=gathered)

    def recurrence(self, tokens: float, sequences: int, text: Any) -> PartBytes:
        """Size a Gated DeltaNet layer: its convolution, its delta rule and its gate. `text` is the text config."""
        size = self.dtype.itemsize
        heads = text.linear_num_value_heads
        keys = text.linear_num_key_heads * text.linear_key_head_dim
        values = heads * text.linear_value_head_dim
        scores = heads * CHUNK_TOKENS
        state = values * text.linear_key_head_dim
        convolution = tokens * size * 3 * (2 * keys + values)
        gate = tokens * values * (3 * size if self.compiles else 3 * size + 12)
        if uses_fla(self.device_type, self.dtype):
            rule = tokens * size * (2 * keys + values + scores) + 4 * sequences * state
            running = tokens * size * (2 * state / CHUNK_TOKENS + 6 * values)
        else:
            # The plain rule works in float32, and each sequence's last chunk is half padding.
            per_token = 2 * heads * text.linear_key_head_dim + 5 * values + 8 * scores + state / CHUNK_TOKENS
            rule = 4 * (tokens + sequences * CHUNK_TOKENS / 2) * per_token
            running = rule / 2
        before_gate = convolution + rule
        return PartBytes(before_gate + gate, recomputable=before_gate, backward=running, forward=before_gate)

    def mlp(self, tokens: float, columns: float) -> PartBytes:
        inner_bytes = tokens * columns * self.dtype.itemsize
        kept_copies = 4
        if self.compiles:
            kept_copies = 3
        elif self.on_megatron:
            kept_copies = 5
        return PartBytes(kept_copies * inner_bytes, recomputable=0, backward=2 * inner_bytes, forward=3 * inner_bytes)

    def experts(self, tokens: float, width: int, experts: ExpertShape) -> PartBytes:
        """Each token is copied for each of its experts, on the way in and on the way out."""
        inner = self.mlp(tokens, experts.per_token * experts.mlp_width + experts.shared_mlp_width)
        copies_per_token = 2 * experts.per_token
        if experts.shared_mlp_width:
            copies_per_token += 1
        copies = copies_per_token * tokens * width * self.dtype.itemsize
        router = 4 * tokens * experts.total
        kept = inner.kept + copies + router
        return PartBytes(kept, recomputable=0, backward=inner.backward + copies, forward=inner.forward + 2 * copies)

    @property
    def _layers_compile(self) -> bool:
        return self.compiles and not self.on_megatron

    def _norm(self, values: float) -> float:
        """Unless it is one kernel, a norm keeps its input in float32, and its output before the scale."""
        fused = self.device_type == "cuda" if self.on_megatron else self.compiles
        float32_bytes = 0 if fused else 4
        return values * (self.dtype.itemsize + float32_bytes)
