"""A run's memory: what each kind of GPU holds in each phase of a step, and what its machine holds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from vlrl.config import Config
from vlrl.engines.embedded.batch import PREFILL_TOKENS
from vlrl.engines.embedded.cache import (
    FREE_MEMORY_SHARE,
    MAX_SEQUENCES,
    CacheShape,
    cache_bytes_per_token,
    state_tokens,
)
from vlrl.memory.footprint import Footprint, longest_piece, usable_bytes
from vlrl.models.family import Family
from vlrl.models.files import SHARD_BYTES
from vlrl.placement.layout import plan_layout
from vlrl.system.device_memory import KEPT_CACHE_SHARE
from vlrl.weights.routes import shares_weights
from vlrl.weights.sender import BUCKET_BYTES

GPUS_PER_MACHINE = 8
_PROCESS_BYTES = 3 << 30  # A process that has loaded torch, transformers and CUDA's libraries takes this much.
_REWARD_WORKER_BYTES = 200 << 20
BytesByPart = dict[str, float]


@dataclass(frozen=True)
class Phase:
    """What one GPU holds during one phase of a step."""

    role: str
    """The role whose GPU this is."""
    name: str
    parts: BytesByPart
    """What it holds, with automatic sizes as the run would choose them on this card."""
    spare_bytes: float
    """What is left with automatic sizes at their smallest. It is negative if even that does not fit."""

    @property
    def total_bytes(self) -> float:
        return sum(self.parts.values())


class Estimate:
    """Every length is taken at its limit, so a run on shorter data may need less."""

    def __init__(
        self, config: Config, family: Family, card_bytes: float, frozen_families: Sequence[Family] = ()
    ) -> None:
        self.config = config
        self.card_bytes = card_bytes
        self._usable_bytes = usable_bytes(card_bytes)
        self._family = family
        self._dtype = torch.float32 if config.model.dtype == "float32" else torch.bfloat16
        self._layout = plan_layout(config, trains(config))
        self._trains = trains(config)
        self._reservation = config.engine_role.reservation
        self._policy = Footprint(config, family, self._dtype, "cuda")
        frozen = [Footprint(config, each, self._dtype, "cuda", trains=False) for each in frozen_families or [family]]
        self._reference = max(frozen, key=lambda footprint: footprint.weight_bytes(False))  # It may be a teacher.
        self._frozen_bytes = sum(footprint.weight_bytes(False) for footprint in frozen)
        self.compensated = self._policy.compensates(card_bytes)
        self.phases = [*self._training_phases(), self._rollout_phase()]
        self.host_parts = {name: size for name, size in self._host_parts().items() if size}

    @property
    def fits(self) -> bool:
        return all(phase.spare_bytes >= 0 for phase in self.phases)

    @property
    def fullest(self) -> Phase:
        return max(self.phases, key=lambda phase: (phase.spare_bytes < 0, phase.total_bytes))

    @property
    def shortfall_bytes(self) -> float:
        return sum(max(0, -phase.spare_bytes) for phase in self.phases)

    @property
    def reserved_bytes(self) -> float:
        """The engine's fixed share of a card, if it has one. It fills that share with KV cache, whatever it needs."""
        if not self._reservation:
            return 0
        return self._reservation.share_of_gpu * self.card_bytes

    def _phase(self, role: str, name: str, parts: BytesByPart, optional_bytes: float = 0) -> Phase:
        """`optional_bytes` is how much of the parts an automatic size could give up."""
        spare_bytes = self._usable_bytes - sum(parts.values()) + optional_bytes
        return Phase(role, name, {part: size for part, size in parts.items() if size}, spare_bytes)

    def _trainer_parts(self, generating: bool) -> BytesByPart:
        """What the policy and the reference keep on the policy's GPU."""
        config = self.config
        policy = self._policy
        offload = config.policy_role.offload if generating else "none"
        parts: BytesByPart = {"weights": 0, "gradients": 0, "optimizer": 0, "reference": 0}
        if offload != "all" or self._shares_weights:
            parts["weights"] = policy.weight_bytes(self.compensated)
        if not generating or (self._keeps_gradient_buffers and offload == "none"):
            parts["gradients"] = policy.gradient_bytes()
        if offload == "none":
            parts["optimizer"] = policy.optimizer_bytes(self.compensated)
        if config.has_reference_model and config.reference.colocate and not config.reference_role.offloads_weights:
            parts["reference"] = self._frozen_bytes
        return parts

    def _training_phases(self) -> Iterator[Phase]:
        if not self._trains:
            return
        config = self.config
        held = self._trainer_parts(generating=False)
        if config.engine_role.on_trainer_devices and self._reservation:
            held["engine_workspace"] = self._reservation.asleep_bytes
        elif config.engine_role.on_trainer_devices:
            cache_bytes = self._rollout_phase().parts["kv_cache"]
            if cache_bytes <= KEPT_CACHE_SHARE * self.card_bytes:
                held["kv_cache"] = cache_bytes
            held["engine_workspace"] = self._logit_bytes()
        groups_per_update = config.rollout.prompts_per_step // config.train.updates_per_step
        yield self._pass("policy", "update", self._policy, held, groups_per_update)
        yield self._phase("policy", "optimizer step", held | {"workspace": self._policy.step_bytes(self.compensated)})
        if config.has_reference_model:
            yield self._reference_pass(held)

    def _reference_pass(self, held_in_update: BytesByPart) -> Phase:
        role = "reference"
        held: BytesByPart = {}
        if self.config.reference.colocate:
            role = "policy"
            held = dict(held_in_update)
            if not self._keeps_gradient_buffers:
                held["gradients"] = 0
        held["reference"] = self._frozen_bytes
        return self._pass(role, "reference pass", self._reference, held, self.config.rollout.prompts_per_step)

    def _pass(self, role: str, name: str, footprint: Footprint, held: BytesByPart, group_count: int) -> Phase:
        """A pass over `group_count` groups, which all ranks share, while the GPU also holds `held`."""
        config = self.config
        learning = footprint.trains
        is_automatic = footprint.role.max_tokens_per_pack == "auto"
        sequence = longest_piece(config, self._family, 1)
        group = longest_piece(config, self._family, config.rollout.completions_per_prompt)

        groups_per_rank = math.ceil(group_count * footprint.parallel.ranks_per_model / footprint.ranks)
        limit = footprint.max_auto_pack_tokens if is_automatic else int(footprint.role.max_tokens_per_pack)
        pack_tokens = max(sequence.tokens, min(groups_per_rank * group.tokens, limit))
        fitting_completions = (pack_tokens - group.prompt_tokens) // sequence.completion_tokens
        piece = longest_piece(config, self._family, min(group.completions, fitting_completions))
        activation_bytes = footprint.activation_bytes(piece, learning) * pack_tokens / piece.tokens

        least_bytes = activation_bytes
        if is_automatic:
            least_bytes = footprint.activation_bytes(sequence, learning)
            budget_bytes = footprint.pack_bytes(self._usable_bytes - sum(held.values()), learning)
            activation_bytes = max(least_bytes, min(activation_bytes, budget_bytes))
        parts = held | {"activations": activation_bytes, "workspace": footprint.workspace_bytes(learning, pack_tokens)}
        return self._phase(role, name, parts, optional_bytes=activation_bytes - least_bytes)

    def _rollout_phase(self) -> Phase:
        config = self.config
        tensor = config.rollout.parallel.tensor
        shares_gpu = self._trains and config.engine_role.on_trainer_devices
        role = "policy" if shares_gpu else "engine"
        trainer = self._trainer_parts(generating=True) if shares_gpu else {}

        prompt = longest_piece(config, self._family, 0)
        prompts_at_once = max(1, PREFILL_TOKENS / prompt.tokens)
        prefill_bytes = self._inference.activation_bytes(prompt, False) * prompts_at_once / tensor
        weight_bytes = 0 if self._shares_weights else self._inference.weight_bytes(False) / tensor
        cache_shards = min(tensor, self._family.attention_layers[0].key_heads)
        token_bytes = cache_bytes_per_token(self._family, self._dtype) / cache_shards
        reservation = self._reservation
        longest_tokens = config.max_sequence_tokens
        if reservation and reservation.longest_tokens:
            longest_tokens = reservation.longest_tokens
        least_cache_bytes = token_bytes * (longest_tokens + 2 * self._cache_shape().state_tokens)

        if reservation:
            workspace_bytes = prefill_bytes + reservation.workspace_bytes
            engine = {
                "engine_weights": weight_bytes,
                "engine_workspace": workspace_bytes,
                "kv_cache": least_cache_bytes,
            }
            spare_bytes = self.reserved_bytes - sum(engine.values())
            if shares_gpu:
                # The engine's own context is within its share. The trainer's needs the same allowance as anywhere.
                trainers_share_bytes = self._usable_bytes + reservation.asleep_bytes - self.reserved_bytes
                spare_bytes = min(spare_bytes, trainers_share_bytes - sum(trainer.values()))
            return replace(self._phase(role, "rollout", trainer | engine), spare_bytes=spare_bytes)

        budget_bytes = max(0, FREE_MEMORY_SHARE * (self._usable_bytes - sum(trainer.values()) - weight_bytes))
        cache_tokens = self._cache_shape().within(budget_bytes / token_bytes).tokens
        cache_bytes = max(least_cache_bytes, token_bytes * cache_tokens)
        workspace_bytes = prefill_bytes + self._logit_bytes()
        engine = {"engine_weights": weight_bytes, "engine_workspace": workspace_bytes, "kv_cache": cache_bytes}
        return self._phase(role, "rollout", trainer | engine, optional_bytes=cache_bytes - least_cache_bytes)

    @property
    def _inference(self) -> Footprint:
        """A whole model that only runs forward."""
        config = self.config
        alone = config.reference.model_copy(update={"backend": "torch", "ranks": 1, "parallel": None})
        on_one_rank = config.model_copy(update={"reference": alone})
        return Footprint(on_one_rank, self._family, self._dtype, "cuda", trains=False)

    @property
    def _shares_weights(self) -> bool:
        return self._trains and shares_weights(self.config)

    @property
    def _keeps_gradient_buffers(self) -> bool:
        """Megatron allocates its gradients once. The torch backend frees them after each update."""
        return self.config.train.backend == "megatron"

    def _cache_shape(self) -> CacheShape:
        config = self.config
        rollout = config.rollout
        states = state_tokens(self._family, self._dtype)
        prompt_tokens = config.data.max_prompt_tokens
        if not self._trains:
            return CacheShape(MAX_SEQUENCES, prompt_tokens, MAX_SEQUENCES, config.eval_completion_tokens, states)
        prompts = math.ceil(rollout.prompts_per_step / config.engine_role.replicas) * (1 + rollout.max_lag_steps)
        sequences = prompts * rollout.completions_per_prompt
        return CacheShape(prompts, prompt_tokens, sequences, rollout.max_completion_tokens, states)

    def _logit_bytes(self) -> float:
        """Logits and the sampler's copies of them, which the CUDA graphs keep."""
        rollout = self.config.rollout
        per_logit = 32 if rollout.top_k or rollout.top_p < 1 else 12
        return min(MAX_SEQUENCES, self._cache_shape().sequences) * self._family.text.vocab_size * per_logit

    def _host_parts(self) -> BytesByPart:
        """What the first machine holds in its RAM. It also has the driver."""
        config = self.config
        steps_in_memory = config.rollout.max_lag_steps + 2  # One more step is loaded ahead.
        prompts_in_memory = steps_in_memory * config.grpo.dynamic_sampling_attempts * config.rollout.prompts_per_step
        return {
            "processes": self._process_bytes(),
            "offloaded": self._offloaded_bytes(),
            "vision_cache": self._vision_cache_count() * config.model.vision_cache_bytes,
            "images": prompts_in_memory * 3 * longest_piece(config, self._family).pixels,
            "saving": self._saving_bytes(),
        }

    def _copies_here(self, role: str) -> int:
        """How many ranks or replicas of a role the first machine has."""
        if role == "reference" and not self.config.has_reference_model:
            return 0
        return self._processes_here(self._layout.guests.get(role, role))

    def _processes_here(self, role: str) -> int:
        return len([span for span in self._layout.hosts.get(role, ()) if span.start < GPUS_PER_MACHINE])

    def _process_bytes(self) -> float:
        config = self.config
        process_count = sum(self._processes_here(role) for role in self._layout.hosts)
        if self._layout.uses_ray:
            process_count += 1  # The driver is then a process of its own.
        if self._reservation:
            process_count += self._copies_here("engine") * self._reservation.process_count
        reward_worker_count = sum(domain.workers for domain in config.domains.values())
        return _PROCESS_BYTES * max(1, process_count) + _REWARD_WORKER_BYTES * reward_worker_count

    def _offloaded_bytes(self) -> float:
        config = self.config
        ranks = self._copies_here("policy")
        offloaded = 0.0
        if config.policy_role.offload != "none":
            offloaded += ranks * self._policy.optimizer_bytes(self.compensated)
        if config.policy_role.offload == "all" and not self._shares_weights:
            offloaded += ranks * self._policy.weight_bytes(self.compensated)
        if config.reference_role.offloads_weights:
            offloaded += self._copies_here("reference") * self._frozen_bytes
        engine_sleeps = self._trains and config.rollout.colocate and not self._shares_weights
        parks_its_weights = self._reservation is None or self._reservation.parks_weights
        if engine_sleeps and parks_its_weights:
            offloaded += self._copies_here("engine") * self._inference.weight_bytes(False)
        return offloaded

    def _vision_cache_count(self) -> int:
        """Each frozen tower caches its features. A reference in the policy's process may use the policy's cache."""
        config = self.config
        weight_counts = self._policy.counts
        if not weight_counts.tower:
            return 0
        count = 0
        if not weight_counts.trains_tower:
            count += self._copies_here("policy")
        has_policys_tower = not config.reference.path and not weight_counts.trains_tower
        if not (has_policys_tower and "reference" in self._layout.guests):
            count += self._copies_here("reference")
        if config.engine_role.kind.runs_in == "trainer" and not self._shares_weights:
            count += self._copies_here("engine")
        return count

    def _saving_bytes(self) -> float:
        """Saving holds one file of the weights at a time, and then all of the optimizer's state."""
        ranks = self._copies_here("policy")
        if not ranks:
            return 0
        weight_bytes = min(SHARD_BYTES + BUCKET_BYTES, self._inference.weight_bytes(False))
        if self.config.checkpoint.every_steps == 0 or not self.config.checkpoint.optimizer:
            return weight_bytes
        return max(weight_bytes, ranks * self._policy.optimizer_bytes(self.compensated))


def trains(config: Config) -> bool:
    """A config with only evaluation data is for `vlrl eval`."""
    return bool(config.data.train or not config.data.eval)
