"""Running a prompt once for a group that is too long for one pack.

The prompt's forward pass comes first, and its activations are held. Each piece of the group then runs forward and
backward against the prompt's keys, values and recurrent states, whose gradients add up. Last, one backward pass takes
those sums through the prompt. The memory is about that of the prompt and one piece together.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from vlrl.models.attention import AttentionPlan, AttentionRule, attend
from vlrl.models.head import Head, TokenScores
from vlrl.models.mixing import Mixing
from vlrl.models.network import Network
from vlrl.models.pack import Pack, build_pack, without_prompt
from vlrl.models.recurrence import Carry, fork, recur
from vlrl.models.recurrence_plan import RecurrencePlan
from vlrl.training.work import Work


class HeldPrompt:
    """One group's prompt. Call `forward`, then `scores` for each piece, then `backward`, and always `release`."""

    def __init__(self, network: Network, head: Head, group: Work) -> None:
        self._network = network
        self._head = head
        self._group = group
        self._prompt_tokens = len(group.prompt.token_ids)
        # The pieces see copies that are cut off from the prompt's graph, so that their backward passes stop there.
        self._originals_and_copies: list[tuple[Tensor, Tensor]] = []
        self._keys_and_values: dict[int, tuple[Tensor, Tensor]] = {}
        self._carries: dict[int, Carry] = {}
        self._first_scores: list[Tensor] = []

    def forward(self) -> None:
        """Run the prompt. Its last state also scores the first token of every completion."""
        network = self._network
        pack = build_pack(network.family, [(self._group.prompt, [])], network.device)
        first_tokens = [int(trajectory.completion.token_ids[0]) for trajectory in self._group.trajectories]
        targets = torch.tensor(first_tokens, device=network.device)
        pack = replace(pack, sources=torch.full_like(targets, self._prompt_tokens - 1), targets=targets)
        scores = network(pack, self._head, self._recording_mixing(pack))
        self._first_scores = [self._cut_off(values) for values in scores]

    def scores(self, piece: Work) -> TokenScores:
        """Return what a pack of the prompt and these completions would."""
        network = self._network
        completions = [trajectory.completion for trajectory in piece.trajectories]
        # A completion's last token is only a target. If that leaves nothing to run, one token of padding stands in.
        has_inputs = any(len(completion.token_ids) > 1 for completion in completions)
        multiple = 1 if has_inputs else self._prompt_tokens + 1
        whole = build_pack(network.family, [(piece.prompt, completions)], network.device, multiple)
        pack = without_prompt(whole, self._prompt_tokens, len(piece.prompt.media))
        later_scores = network(pack, self._head, self._continuing_mixing(whole, pack))

        keys = [trajectory.key for trajectory in self._group.trajectories]
        rows = [keys.index(trajectory.key) for trajectory in piece.trajectories if trajectory.completion.sampled[0]]
        is_first = whole.sources < self._prompt_tokens
        merged = []
        for first, later in zip(self._first_scores, later_scores, strict=True):
            values = later.new_zeros(len(is_first)).masked_scatter(is_first, first[rows])
            merged.append(values.masked_scatter(~is_first, later))
        return TokenScores(*merged)

    def backward(self) -> None:
        """Take the gradients that the pieces have left through the prompt."""
        originals = []
        gradients = []
        for original, copy in self._originals_and_copies:
            if original.requires_grad:
                originals.append(original)
                gradients.append(torch.zeros_like(copy) if copy.grad is None else copy.grad)
        torch.autograd.backward(originals, gradients)

    def release(self) -> None:
        """Under recomputation the prompt's graph refers back to this object, a cycle that Python cannot collect."""
        self._originals_and_copies.clear()
        self._keys_and_values.clear()
        self._carries.clear()

    def _cut_off(self, original: Tensor) -> Tensor:
        copy = original.detach().requires_grad_(original.requires_grad)
        self._originals_and_copies.append((original, copy))
        return copy

    def _recording_mixing(self, pack: Pack) -> Mixing:
        """Mix the prompt's tokens, and keep what completions need. A layer that is recomputed keeps nothing more."""
        plan = AttentionPlan.prefixed(pack.segments, self._network.device)
        runs = RecurrencePlan(pack.segments, self._network.device)

        def attention(layer: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
            if layer not in self._keys_and_values:
                self._keys_and_values[layer] = self._cut_off(key), self._cut_off(value)
            return attend(query, key, value, plan, rule)

        def recurrence(layer: int, mixer: nn.Module, inputs: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
            output, end = recur(mixer, inputs, log_decay, beta, runs, self._network.runner.fused)
            if layer not in self._carries:
                self._carries[layer] = Carry(*map(self._cut_off, end))
            return output

        return Mixing(attention, recurrence)

    def _continuing_mixing(self, whole: Pack, pack: Pack) -> Mixing:
        """Mix the tokens of `pack` as if they stood behind the prompt, as they do in `whole`."""
        device = self._network.device
        own_tokens = range(self._prompt_tokens, len(whole.token_ids))
        plan = AttentionPlan.prefixed(whole.segments, device, query_ranges=[own_tokens])
        runs = RecurrencePlan(pack.segments, device)

        def attention(layer: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
            prompt_key, prompt_value = self._keys_and_values[layer]
            return attend(query, torch.cat([prompt_key, key]), torch.cat([prompt_value, value]), plan, rule)

        def recurrence(layer: int, mixer: nn.Module, inputs: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
            start = fork(self._carries[layer], torch.zeros(runs.root_count, dtype=torch.long, device=device))
            output, _ = recur(mixer, inputs, log_decay, beta, runs, self._network.runner.fused, start)
            return output

        return Mixing(attention, recurrence)
