"""A run's memory: what each kind of GPU holds in each phase of a step, and what its machine holds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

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
_PROCESS_BYTES = 3 << 30  # torch, transformers and CUDA's libraries
_WORKER_BYTES = 200 << 20  # a reward's process
_VLLM_WORKSPACE_BYTES = 1 << 30  # its CUDA graphs and sampler; activations are counted besides
_ASLEEP_VLLM_BYTES = 1 << 30  # its CUDA context and graphs stay
BytesByPart = dict[str, float]  # bytes by name


@dataclass(frozen=True)
class Phase:
    """What one GPU holds during one part of a step."""

    role: str  # whose GPU it is
    name: str
    parts: BytesByPart  # at the size that the run would choose on this card
    spare_bytes: float  # with automatic sizes at their smallest; negative if even that does not fit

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
        self._usable = usable_bytes(card_bytes)
        self._family = family
        self._dtype = torch.float32 if config.model.dtype == "float32" else torch.bfloat16
        self._layout = plan_layout(config, trains(config))
        self._trains = trains(config)
        self._policy = Footprint(config, family, self._dtype, "cuda")
        frozen = [Footprint(config, each, self._dtype, "cuda", trains=False) for each in frozen_families or [family]]
        self._reference = max(frozen, key=lambda footprint: footprint.weight_bytes(False))  # a teacher, if larger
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
    def vllm_share_bytes(self) -> float:
        """vLLM fills its whole share with KV cache, whatever it needs."""
        if not self.config.engine_role.kind.reserves_memory:
            return 0
        return self.config.rollout.vllm.gpu_memory_utilization * self.card_bytes

    def _phase(self, role: str, name: str, parts: BytesByPart, shrinks_by: float = 0) -> Phase:
        spare = self._usable - sum(parts.values()) + shrinks_by
        return Phase(role, name, {part: size for part, size in parts.items() if size}, spare)

    def _trainer_parts(self, generating: bool) -> BytesByPart:
        """What the policy and the reference keep on the policy's GPU."""
        config = self.config
        policy = self._policy
        offload = config.policy_role.offload if generating else "none"
        keeps_gradients = not generating or (config.train.backend == "megatron" and offload == "none")
        beside = config.has_reference_model and config.reference.colocate and not config.reference_role.offloads_weights
        return {
            "weights": policy.weight_bytes(self.compensated) * (offload != "all" or self._shares_weights),
            "gradients": policy.gradient_bytes() * keeps_gradients,
            "optimizer": policy.optimizer_bytes(self.compensated) * (offload == "none"),
            "reference": self._frozen_bytes * beside,
        }

    def _training_phases(self) -> Iterator[Phase]:
        if not self._trains:
            return
        config = self.config
        held = self._trainer_parts(generating=False)
        if config.engine_role.takes_turns:
            held["engine_workspace"] = _ASLEEP_VLLM_BYTES
        elif config.engine_role.on_trainer_devices:
            engine = self._rollout_phase().parts
            held["kv_cache"] = engine["kv_cache"] * (engine["kv_cache"] <= KEPT_CACHE_SHARE * self.card_bytes)
            held["engine_workspace"] = self._logit_bytes()
        groups = config.rollout.prompts_per_step // config.train.updates_per_step
        yield self._pass("policy", "update", self._policy, held, groups)
        yield self._phase("policy", "optimizer step", held | {"workspace": self._policy.step_bytes(self.compensated)})
        if config.has_reference_model:
            beside = held | ({} if config.train.backend == "megatron" else {"gradients": 0})
            parts = (beside if config.reference.colocate else {}) | {"reference": self._frozen_bytes}
            role = "policy" if config.reference.colocate else "reference"
            yield self._pass(role, "reference pass", self._reference, parts, config.rollout.prompts_per_step)

    def _pass(self, role: str, name: str, footprint: Footprint, held: BytesByPart, groups: int) -> Phase:
        config = self.config
        learning = footprint.trains
        limit = footprint.role.max_tokens_per_pack
        sequence, group = (longest_piece(config, self._family, n) for n in (1, config.rollout.completions_per_prompt))
        groups = -(-groups * footprint.parallel.ranks_per_model // footprint.ranks)  # on one rank
        tokens = max(
            sequence.tokens, min(groups * group.tokens, footprint.max_auto_pack_tokens if limit == "auto" else limit)
        )
        fitting = min(group.completions, (tokens - group.prompt_tokens) // sequence.completion_tokens)
        piece = longest_piece(config, self._family, fitting)
        activations = least = footprint.activation_bytes(piece, learning) * tokens / piece.tokens
        if limit == "auto":
            least = footprint.activation_bytes(sequence, learning)
            activations = max(
                least, min(activations, footprint.pack_bytes(self._usable - sum(held.values()), learning))
            )
        parts = held | {"activations": activations, "workspace": footprint.workspace_bytes(learning, tokens)}
        return self._phase(role, name, parts, activations - least)

    def _rollout_phase(self) -> Phase:
        config = self.config
        rollout = self.config.rollout
        tensor = self.config.rollout.parallel.tensor
        shared_gpu = self._trains and config.engine_role.on_trainer_devices
        role, trainer = ("policy", self._trainer_parts(generating=True)) if shared_gpu else ("engine", {})
        prompt = longest_piece(config, self._family, 0)
        prefill = self._inference.activation_bytes(prompt, False) * max(1, PREFILL_TOKENS / prompt.tokens) / tensor
        weights = 0 if self._shares_weights else self._inference.weight_bytes(False) / tensor
        token_bytes = cache_bytes_per_token(self._family, self._dtype) / min(
            tensor, self._family.attention_layers[0].key_heads
        )
        least_tokens = (rollout.vllm.max_model_len or config.max_sequence_tokens) + 2 * self._cache_shape().state_tokens
        least_cache = token_bytes * least_tokens
        if config.engine_role.kind.reserves_memory:
            engine = {
                "engine_weights": weights,
                "engine_workspace": prefill + _VLLM_WORKSPACE_BYTES,
                "kv_cache": least_cache,
            }
            in_share = self.vllm_share_bytes - sum(engine.values())
            # vLLM's own context is within its share. The trainer's needs the same allowance as anywhere.
            beside = self._usable + _ASLEEP_VLLM_BYTES - self.vllm_share_bytes - sum(trainer.values())
            parts = self._phase(role, "rollout", trainer | engine).parts
            return Phase(role, "rollout", parts, min(in_share, beside) if shared_gpu else in_share)
        budget = FREE_MEMORY_SHARE * (self._usable - sum(trainer.values()) - weights)
        cache = max(least_cache, token_bytes * self._cache_shape().within(max(0, budget) / token_bytes).tokens)
        engine = {"engine_weights": weights, "engine_workspace": prefill + self._logit_bytes(), "kv_cache": cache}
        return self._phase(role, "rollout", trainer | engine, cache - least_cache)

    @property
    def _inference(self) -> Footprint:
        """A whole model that only runs forward."""
        config = self.config
        alone = config.reference.model_copy(update={"backend": "torch", "ranks": 1, "parallel": None})
        return Footprint(config.model_copy(update={"reference": alone}), self._family, self._dtype, "cuda", False)

    @property
    def _shares_weights(self) -> bool:
        return self._trains and shares_weights(self.config)

    def _cache_shape(self) -> CacheShape:
        config = self.config
        rollout = self.config.rollout
        states = state_tokens(self._family, self._dtype)
        if not self._trains:
            return CacheShape(
                MAX_SEQUENCES, config.data.max_prompt_tokens, MAX_SEQUENCES, config.eval_completion_tokens, states
            )
        prompts = -(-rollout.prompts_per_step // config.engine_role.replicas) * (1 + rollout.max_lag_steps)
        sequences = prompts * rollout.completions_per_prompt
        return CacheShape(prompts, config.data.max_prompt_tokens, sequences, rollout.max_completion_tokens, states)

    def _logit_bytes(self) -> float:
        """Logits and the sampler's copies of them, which the CUDA graphs keep."""
        rollout = self.config.rollout
        per_logit = 32 if rollout.top_k or rollout.top_p < 1 else 12
        return min(MAX_SEQUENCES, self._cache_shape().sequences) * self._family.text.vocab_size * per_logit

    def _host_parts(self) -> BytesByPart:
        """Of the first machine, which also has the driver."""
        config = self.config
        rollout = self.config.rollout
        policy = self._policy
        here = {
            role: sum(span.start < GPUS_PER_MACHINE for span in spans) for role, spans in self._layout.hosts.items()
        }
        here |= {role: here[host] for role, host in self._layout.guests.items()}
        ranks, references, engines = (here.get(role, 0) for role in ("policy", "reference", "engine"))
        references *= config.has_reference_model
        on_vllm = config.engine_role.kind.runs_in == "child"
        model_bytes = self._inference.weight_bytes(False)
        processes = sum(here[role] for role in self._layout.hosts) + self._layout.uses_ray
        processes += on_vllm * engines * (2 + (rollout.parallel.tensor > 1) * rollout.parallel.tensor)
        optimizer = policy.optimizer_bytes(self.compensated)
        offloaded = ranks * optimizer * (config.policy_role.offload != "none")
        offloaded += (
            ranks
            * policy.weight_bytes(self.compensated)
            * (config.policy_role.offload == "all" and not self._shares_weights)
        )
        offloaded += references * self._frozen_bytes * config.reference_role.offloads_weights
        if (
            self._trains
            and rollout.colocate
            and not self._shares_weights
            and (not on_vllm or rollout.vllm.sleep_level == 1)
        ):
            offloaded += engines * model_bytes
        one_cache = (
            self._layout.guests.get("reference") and not config.reference.path and not policy.counts.trains_tower
        )
        caches = ranks * (not policy.counts.trains_tower) + references * (not one_cache)
        caches += engines * (config.engine_role.kind.runs_in == "trainer" and not self._shares_weights)
        steps = (rollout.max_lag_steps + 2) * config.grpo.dynamic_sampling_attempts  # one more is loaded ahead
        saves_state = config.checkpoint.every_steps != 0 and config.checkpoint.optimizer
        return {
            "processes": _PROCESS_BYTES * max(1, processes)
            + _WORKER_BYTES * sum(d.workers for d in config.domains.values()),
            "offloaded": offloaded,
            "vision_cache": caches * config.model.vision_cache_bytes * bool(policy.counts.tower),
            "images": steps * rollout.prompts_per_step * 3 * longest_piece(config, self._family).pixels,
            "saving": bool(ranks) * max(min(SHARD_BYTES + BUCKET_BYTES, model_bytes), saves_state * ranks * optimizer),
        }


def trains(config: Config) -> bool:
    """A config with only evaluation data is for `vlrl eval`."""
    return bool(config.data.train or not config.data.eval)
