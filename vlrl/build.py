"""Config -> parts. The only file that knows every implementation, and imports each only when it is chosen."""

import logging
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from vlrl.config import Config
from vlrl.data.read.cache import cache_folder
from vlrl.engines.replicas import Replica, Replicas
from vlrl.engines.vllm.http import server_token, server_url
from vlrl.errors import UserError, missing_extra
from vlrl.models.files import model_folder
from vlrl.models.lora_targets import target_layers
from vlrl.models.network import empty_model
from vlrl.models.tensor_check import check_tensors
from vlrl.objective.advantages import estimator
from vlrl.objective.policy_loss import loss_function
from vlrl.placement.layout import Layout, check_devices, check_frozen_model_fits, check_model_fits, plan_layout
from vlrl.placement.local import EmptyTeam, LocalPlacement
from vlrl.processing.prompts import PromptFormat
from vlrl.processing.spec import ModelSpec
from vlrl.protocols import Parts, Placement, Team
from vlrl.rewards import Router, check_rewards, score_group
from vlrl.rollout.collector import Collector
from vlrl.rollout.tools.toolbox import Toolbox
from vlrl.runs.checkpoint import Checkpoint, checkpoints_folder
from vlrl.system.device_memory import release_device_memory
from vlrl.training.backend import Backend, BackendSpec, layer_runner
from vlrl.types import Group, ScoredGroup
from vlrl.weights.routes import Route, choose_route
from vlrl.weights.sender import WeightSender
from vlrl.weights.sync import WeightSync


@dataclass(frozen=True)
class Plan:
    """All that is settled before any weights are read."""

    config: Config
    prompt_format: PromptFormat
    layout: Layout

    @classmethod
    def make(cls, config: Config, trains: bool) -> "Plan":
        check_rewards(config)
        layout = plan_layout(config, trains)
        prompt_format = PromptFormat.load(config.model.path, config.data.min_pixels, config.data.max_pixels)
        check_model_fits(config, prompt_format.family, trains)
        if trains:
            choose_route(config, layout.device_type)
            loss_function(config.grpo)
            estimator(config.grpo.advantage)
        if trains and config.model.lora:
            family = prompt_format.family
            target_layers(empty_model(family, torch.float32), family, config.model.lora, config.model.freeze_vision)
        if config.rollout.engine == "vllm_server":
            server_url(config)
            server_token(config)
        return cls(config, prompt_format, layout)

    def missing_extras(self) -> dict[str, str]:
        """The optional packages that the run needs and lacks, each with a message that says how to install it."""
        config, layout, trains = self.config, self.layout, "policy" in self.layout.hosts
        backends = {config.train.backend, *[config.reference_backend] * config.has_reference_model}
        over_nccl = trains and choose_route(config, layout.device_type) == "nccl"
        needs = [
            (over_nccl, "vllm", "vllm", "sending weights over NCCL (rollout.weight_transfer: files does not)"),
            (config.rollout.engine == "vllm", "vllm", "vllm", "rollout.engine: vllm"),
            (trains and "megatron" in backends, "megatron", "megatron", "backend: megatron"),
            (layout.uses_ray, "ray", "ray", "a run of several processes"),
            (trains and config.model.lora, "peft", "lora", "model.lora"),
            (config.tracking.wandb, "wandb", "wandb", "tracking.wandb"),
        ]
        return {
            extra: message
            for needed, module, extra, needed_by in needs
            if needed and (message := missing_extra(module, extra, needed_by))
        }

    def require_devices(self) -> None:
        """Refuse a missing device or package now, before the slow data check and download."""
        if missing := self.missing_extras():
            raise UserError("\n".join(missing.values()))
        check_devices(self.config, self.layout)
        if self.layout.uses_ray and self.config.placement.ray_address:
            from vlrl.placement.cluster import check_cluster

            check_cluster(self.config, self.layout)

    def model(self) -> ModelSpec:
        """Downloads the weights, once, before any worker starts."""
        dtype, device_type = self.config.model.dtype, self.layout.device_type
        dtype_name = dtype if dtype != "auto" else "bfloat16" if device_type == "cuda" else "float32"
        return _with_its_tensors(
            ModelSpec(model_folder(self.config.model.path), self.prompt_format, device_type, dtype_name)
        )

    def frozen_models(self, model: ModelSpec) -> dict[str, ModelSpec]:
        """The reference and the teacher, where the run has them."""
        return {
            name: _with_its_tensors(replace(model, folder=model_folder(path), prompt_format=self.frozen_format(name)))
            if path != self.config.model.path
            else model
            for name, path in self.config.frozen_models.items()
        }

    def frozen_format(self, name: str) -> PromptFormat:
        """UserError unless that model can score the policy's tokens and images."""
        config, ours = self.config, self.prompt_format
        key, path = "grpo.distill.path" if name == "teacher" else "reference.path", config.frozen_models[name]
        theirs = PromptFormat.load(path, config.data.min_pixels, config.data.max_pixels)
        grids = {found.pixels and (found.pixels.factor, found.pixels.square_side) for found in (ours, theirs)}
        if theirs.tokenizer.get_vocab() != ours.tokenizer.get_vocab() or len(grids) > 1:
            raise UserError(f"{key}: {path} must have the tokenizer and image grid of model.path")
        check_frozen_model_fits(config, theirs.family)
        return theirs


def _with_its_tensors(model: ModelSpec) -> ModelSpec:
    refusal, warning = check_tensors(model.family, model.folder)
    if warning:
        logging.getLogger("vlrl").warning("%s", warning)
    if refusal:
        raise UserError(refusal)
    return model


@dataclass(frozen=True)
class Trainer:
    """The started models of a training run, and the collector of its rollouts."""

    policy: Team[Backend]
    reference: Team[Backend] | None
    teacher: Team[Backend] | None
    collector: Collector


@contextmanager
def start_trainer(
    plan: Plan, model: ModelSpec, frozen: dict[str, ModelSpec], start: Checkpoint | None, folder: Path, total_steps: int
) -> Iterator[Trainer]:
    config = plan.config
    with ExitStack() as stack:
        shared_paths = [
            folder,
            model.folder,
            *(spec.folder for spec in frozen.values()),
            *([start.folder] if start else []),
        ]
        shared_paths += [] if config.checkpoint.every_steps == 0 else [checkpoints_folder(config)]
        placement, router, toolbox = _start_processes(plan, shared_paths, stack)
        shared = "reference" in plan.layout.hosts and config.reference.colocate
        trained = replace(model, bars_ids=not config.supervised)  # plain cross-entropy is over the whole vocabulary
        spec = BackendSpec(config, trained, trains=True, ranks=config.train.ranks, shares_device=shared)
        if start and config.model.lora:
            spec = replace(spec, adapter=start.folder / "adapter")
        elif start:
            spec = replace(spec, model=replace(trained, folder=start.folder / "model"))
        policy = placement.team("policy", "policy", make_backend, spec)
        if start and (start.folder / "optimizer").exists():
            policy.call(Backend.load_optimizer, start.folder / "optimizer")
        scorers: dict[str, Team[Backend]] = {"reference": policy} if config.uses_reference else {}
        for name, frozen_model in frozen.items():
            spec = BackendSpec(config, frozen_model, trains=False, ranks=config.reference_ranks, shares_device=shared)
            scorers[name] = placement.team("reference", name, make_backend, spec, frozen_model is model)
            if config.offloads_reference:
                scorers[name].call(Backend.offload_weights)
        route = choose_route(config, model.device_type)
        senders = placement.team("policy", "sender", WeightSender, route, folder / ".weight-transfer")
        if config.beside_vllm and config.train_offload == "all":  # vLLM claims its share of the GPU as it starts
            policy.call(Backend.offload_optimizer)
            policy.call(Backend.offload_weights)
        engines: Team[Replica] = EmptyTeam()
        if config.generates:
            engines = placement.team("engine", "engine", _engine, config, model, route)
        replicas = Replicas(engines, WeightSync(config, route, policy, senders))
        collector = _collector(plan, replicas, router, toolbox, stack, total_steps)
        yield Trainer(policy, scorers.get("reference"), scorers.get("teacher"), collector)


@contextmanager
def start_generator(plan: Plan, model: ModelSpec, folder: Path, total_steps: int) -> Iterator[Collector]:
    """Engines and rewards, with no trainer."""
    with ExitStack() as stack:
        placement, router, toolbox = _start_processes(plan, [folder, model.folder], stack)
        engines = placement.team("engine", "engine", _engine, plan.config, model, None)
        yield _collector(plan, Replicas(engines, None), router, toolbox, stack, total_steps)


def _start_processes(plan: Plan, shared_paths: list[Path], stack: ExitStack) -> tuple[Placement, Router, Toolbox]:
    """Rewards and tools load first: a mistake in a user's code should not wait for a model."""
    placement: Placement
    if plan.layout.uses_ray:
        from vlrl.placement.cluster import RayPlacement

        shared_paths = [*shared_paths, cache_folder(plan.config.data.cache_dir)]  # rewards read images from it
        placement = cluster = stack.enter_context(closing(RayPlacement(plan.config, plan.layout, shared_paths)))
        cluster_rewards = cluster.router()
    else:
        stack.callback(release_device_memory)
        placement = stack.enter_context(closing(LocalPlacement()))
        cluster_rewards = None
    domains = plan.config.domains if plan.config.generates or "policy" not in plan.layout.hosts else {}
    router = stack.enter_context(Router(domains, cluster_rewards))
    pixels = plan.prompt_format.domain_pixels(plan.config)
    toolbox = Toolbox(domains, pixels, plan.prompt_format.family.box_frame)
    stack.callback(toolbox.workers.close)
    router.wait_ready()
    toolbox.workers.wait_ready()
    return placement, router, toolbox


def _collector(
    plan: Plan, replicas: Replicas, router: Router, toolbox: Toolbox, stack: ExitStack, total_steps: int
) -> Collector:
    def score(group: Group, progress: float) -> Future[ScoredGroup]:
        responses = [completion.turns[-1].text for completion in group.completions]
        return score_group(router, group, responses, plan.prompt_format.family.box_frame, progress, total_steps)

    return stack.enter_context(closing(Collector(plan.config, replicas, plan.prompt_format, toolbox, score)))


def make_backend(parts: Parts, spec: BackendSpec, has_policys_tower: bool = False) -> Backend:
    if spec.backend == "megatron":
        from vlrl.training.megatron import MegatronBackend

        return MegatronBackend(spec)
    from vlrl.training.torch_backend import TorchBackend

    policy = parts.get("policy")
    same_tower = isinstance(policy, TorchBackend) and has_policys_tower
    return TorchBackend(spec, policy.network.frozen_features if same_tower else None)  # type: ignore[union-attr]


def _engine(parts: Parts, config: Config, model: ModelSpec, route: Route | None) -> Replica:
    """With no route there is no trainer, and the engine generates with `model` as it is stored."""
    if config.rollout.engine == "vllm":
        from vlrl.engines.vllm.engine import VllmEngine

        return Replica(VllmEngine(config, model, route))
    if config.rollout.engine == "vllm_server":
        from vlrl.engines.vllm.client import VllmServerEngine

        return Replica(VllmServerEngine(config, model, route))
    from vlrl.engines.embedded.engine import EmbeddedEngine

    shared = parts["policy"].network if route == "shared" else None
    return Replica(EmbeddedEngine(model, layer_runner(config, model.device_type), shared))
