"""Starts what a config asks for. Only this file knows every implementation, and it imports each once it is chosen."""

import importlib
import logging
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType

import torch

from vlrl.config import Config
from vlrl.data.read.cache import cache_folder
from vlrl.engines.replicas import Replica, Replicas
from vlrl.errors import UserError, missing_extra
from vlrl.models.export import model_files
from vlrl.models.family import Family
from vlrl.models.folders import configured_folder, model_folder
from vlrl.models.lora_targets import target_layers
from vlrl.models.tensor_check import check_tensors
from vlrl.objective.advantages import estimator
from vlrl.objective.policy_loss import loss_function
from vlrl.placement.environment import network_variables
from vlrl.placement.layout import Layout, check_backends_fit, check_devices, check_frozen_model_fits, plan_layout
from vlrl.placement.local import EmptyWorkerGroup, LocalPlacement
from vlrl.processing.no_model import NoModelFormat
from vlrl.processing.prompts import PromptFormat
from vlrl.processing.spec import ModelSpec
from vlrl.protocols import Components, Placement, WorkerGroup
from vlrl.rewards import Router, check_rewards, score_group
from vlrl.rewards.registry import require_box_frame
from vlrl.rollout.collector import Collector
from vlrl.rollout.demonstrations import Demonstrations
from vlrl.rollout.environments.base import Environment
from vlrl.rollout.environments.registry import check_environments, start_environments
from vlrl.rollout.rollouts import Rollouts
from vlrl.rollout.source import Draw, GroupSource
from vlrl.runs.checkpoint import Checkpoint, checkpoints_folder
from vlrl.system.device_memory import release_device_memory
from vlrl.system.loopback import with_variables
from vlrl.training.backend import Backend, BackendSpec
from vlrl.types import BoxFrame, Group, ScoredGroup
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
        check_environments(config)
        layout = plan_layout(config, trains)
        _engine_module(config).check(config)
        if not config.engine_role.kind.needs_model:
            if trains:
                raise UserError(
                    f"rollout.engine: {config.rollout.engine} can only evaluate, since it takes no new weights; "
                    "train with embedded or vllm"
                )
            plan = cls(config, NoModelFormat(config), layout)
            require_box_frame(config, plan.box_frame)
            return plan
        folder = configured_folder(config.model, weights=False)
        prompt_format = PromptFormat.for_config(folder, config)
        check_model_fits(config, prompt_format.family, trains)
        if trains:
            choose_route(config, layout.device_type)
            loss_function(config.grpo)
            estimator(config.grpo.advantage)
        if trains and config.model.lora:
            family = prompt_format.family
            target_layers(family.empty_model(torch.float32), family, config.model.lora, config.model.freeze_vision)
        plan = cls(config, prompt_format, layout)
        require_box_frame(config, plan.box_frame)
        return plan

    @property
    def box_frame(self) -> BoxFrame | None:
        return self.config.model.box_frame or self.prompt_format.box_frame

    def missing_extras(self) -> dict[str, str]:
        """The optional packages that the run needs and lacks, each with a message that says how to install it."""
        config = self.config
        layout = self.layout
        needs = []  # Each entry is a module, the extra that installs it, and what needs it.
        if "policy" in layout.hosts:
            if choose_route(config, layout.device_type) == "nccl":
                needs.append(("vllm", "vllm", "sending weights over NCCL (rollout.weight_transfer: files does not)"))
            backends = {config.train.backend}
            if config.has_reference_model:
                backends.add(config.reference_role.backend)
            if "megatron" in backends:
                needs.append(("megatron", "megatron", "backend: megatron"))
            if config.model.lora:
                needs.append(("peft", "lora", "model.lora"))
        engine_extra = config.engine_role.kind.extra
        if engine_extra:
            needs.append((engine_extra, engine_extra, f"rollout.engine: {config.rollout.engine}"))
        if layout.uses_ray:
            needs.append(("ray", "ray", "a run of several processes"))
        if config.tracking.wandb:
            needs.append(("wandb", "wandb", "tracking.wandb"))
        messages = {extra: missing_extra(module, extra, needed_by) for module, extra, needed_by in needs}
        return {extra: message for extra, message in messages.items() if message}

    def require_devices(self) -> None:
        """Refuse a missing device or package now, before the slow data check and download."""
        missing = self.missing_extras()
        if missing:
            raise UserError("\n".join(missing.values()))
        check_devices(self.config, self.layout)
        if self.layout.uses_ray and self.config.placement.ray_address:
            from vlrl.placement.cluster import check_cluster

            check_cluster(self.config, self.layout)

    def model(self) -> ModelSpec:
        """Describe the model for the workers. This downloads its weights, once, before any of them starts."""
        model = self.config.model
        device_type = self.layout.device_type
        if not self.config.engine_role.kind.needs_model:
            return ModelSpec(Path(), self.prompt_format, device_type, "unknown")
        spec = ModelSpec(configured_folder(model), self.prompt_format, device_type, model.dtype_on(device_type))
        return _with_its_tensors(spec)

    def exported_files(self, model: ModelSpec) -> dict[str, bytes]:
        """All of a trained model's folder but its weights, with the pixel limits that it was trained at.

        Where the trained domains' limits differ, it gets those of `data`.
        """
        rules = self.prompt_format.domain_pixels(self.config)
        trained = {rule for name, rule in rules.items() if self.config.domains[name].probability != 0}
        pixels = trained.pop() if len(trained) == 1 else self.prompt_format.pixels
        return model_files(model.family, pixels, self.prompt_format.stop_ids, model.dtype_name)

    def frozen_models(self, model: ModelSpec) -> dict[str, ModelSpec]:
        """The reference and the teacher, where the run has them."""
        specs = {}
        for name, path in self.config.frozen_models.items():
            if path == self.config.model.path:
                specs[name] = model
            else:
                spec = replace(model, folder=model_folder(path), prompt_format=self.frozen_format(name))
                specs[name] = _with_its_tensors(spec)
        return specs

    def frozen_format(self, name: str) -> PromptFormat:
        """Load a frozen model's format, and refuse the model unless it can score the policy's tokens and images."""
        config = self.config
        ours = self.prompt_format
        key = "grpo.distill.path" if name == "teacher" else "reference.path"
        path = config.frozen_models[name]
        theirs = PromptFormat.for_config(path, config)
        has_same_images = theirs.image_token_counts == ours.image_token_counts
        if theirs.tokenizer.get_vocab() != ours.tokenizer.get_vocab() or not has_same_images:
            raise UserError(f"{key}: {path} must have the tokenizer and image grid of model.path")
        check_frozen_model_fits(config, theirs.family)
        return theirs


def check_model_fits(config: Config, family: Family, trains: bool) -> None:
    """Refuse a model that the run's backends or its engine cannot run as they are laid out."""
    if trains:
        check_backends_fit(config, family)
    _engine_module(config).check_model(config, family)


def _with_its_tensors(model: ModelSpec) -> ModelSpec:
    """Return the model, once its files are known to hold the tensors that its config calls for."""
    refusal, warning = check_tensors(model.family, model.folder)
    if warning:
        logging.getLogger("vlrl").warning("%s", warning)
    if refusal:
        raise UserError(refusal)
    return model


@dataclass(frozen=True)
class Trainer:
    """The started models of a training run, and the collector of its rollouts."""

    policy: WorkerGroup[Backend]
    reference: WorkerGroup[Backend] | None
    teacher: WorkerGroup[Backend] | None
    collector: Collector


@contextmanager
def start_trainer(
    plan: Plan, model: ModelSpec, frozen: dict[str, ModelSpec], start: Checkpoint | None, folder: Path, total_steps: int
) -> Iterator[Trainer]:
    config = plan.config
    with ExitStack() as stack:
        shared_paths = [folder, model.folder, *(spec.folder for spec in frozen.values())]
        if start:
            shared_paths.append(start.folder)
        if config.checkpoint.every_steps != 0:
            shared_paths.append(checkpoints_folder(config))
        placement, router, environments = _start_processes(plan, shared_paths, stack)

        shares_device = "reference" in plan.layout.hosts and config.reference.colocate
        policy = _start_policy(config, placement, model, start, shares_device)
        # Under LoRA, the policy with its adapters off is the reference, unless `frozen` has one.
        scorers: dict[str, WorkerGroup[Backend]] = {"reference": policy} if config.uses_reference else {}
        role = config.reference_role
        for name, frozen_model in frozen.items():
            spec = BackendSpec(config, frozen_model, trains=False, ranks=role.ranks, shares_device=shares_device)
            scorers[name] = placement.worker_group("reference", name, make_backend, spec, frozen_model is model)
            if role.offloads_weights:
                scorers[name].call(Backend.offload_weights)

        route = choose_route(config, model.device_type)
        senders = placement.worker_group("policy", "sender", WeightSender, route, folder / ".weight-transfer")
        if config.engine_role.takes_turns and config.policy_role.offloads_weights:
            # The engine claims its share of the GPU as it starts.
            policy.call(Backend.offload_optimizer)
            policy.call(Backend.offload_weights)
        engines: WorkerGroup[Replica] = EmptyWorkerGroup()
        if config.generates:
            engines = _start_engines(config, placement, model, route, folder, stack)
        replicas = Replicas(engines, WeightSync(config, route, policy, senders))
        collector = _collector(plan, replicas, router, environments, stack, total_steps)
        yield Trainer(policy, scorers.get("reference"), scorers.get("teacher"), collector)


def _start_policy(
    config: Config, placement: Placement, model: ModelSpec, start: Checkpoint | None, shares_device: bool
) -> WorkerGroup[Backend]:
    model = replace(model, bars_ids=not config.supervised)  # Plain cross-entropy is over the whole vocabulary.
    adapter = None
    if start and config.model.lora:
        adapter = start.folder / "adapter"
    elif start:
        model = replace(model, folder=start.folder / "model")
    spec = BackendSpec(
        config, model, trains=True, ranks=config.train.ranks, adapter=adapter, shares_device=shares_device
    )
    policy = placement.worker_group("policy", "policy", make_backend, spec)
    if start and (start.folder / "optimizer").exists():
        policy.call(Backend.load_optimizer, start.folder / "optimizer")
    return policy


def group_source(plan: Plan, collector: Collector, draw: Draw, total_steps: int) -> GroupSource:
    if plan.config.supervised:
        return Demonstrations(draw, collector.stop)
    return Rollouts(plan.config, collector, draw, total_steps)


@contextmanager
def start_generator(plan: Plan, model: ModelSpec, folder: Path, total_steps: int) -> Iterator[Collector]:
    """Start the engines and the rewards with no trainer, as an evaluation needs them."""
    with ExitStack() as stack:
        placement, router, environments = _start_processes(plan, [folder, model.folder], stack)
        engines = _start_engines(plan.config, placement, model, None, folder, stack)
        yield _collector(plan, Replicas(engines, None), router, environments, stack, total_steps)


def _start_processes(
    plan: Plan, shared_paths: list[Path], stack: ExitStack
) -> tuple[Placement, Router, dict[str, Environment]]:
    """Rewards and environments load first: a mistake in a user's code should not wait for a model."""
    stack.enter_context(with_variables(network_variables(plan.config)))
    placement: Placement
    if plan.layout.uses_ray:
        from vlrl.placement.cluster import RayPlacement

        shared_paths = [*shared_paths, cache_folder(plan.config.data.cache_dir)]  # Rewards read images from it.
        cluster = stack.enter_context(closing(RayPlacement(plan.config, plan.layout, shared_paths)))
        placement = cluster
        cluster_rewards = cluster.router()
    else:
        stack.callback(release_device_memory)
        placement = stack.enter_context(closing(LocalPlacement()))
        cluster_rewards = None
    only_trains = "policy" in plan.layout.hosts and not plan.config.generates  # Such a run has nothing to score.
    domains = {} if only_trains else plan.config.domains
    router = stack.enter_context(Router(domains, cluster_rewards))
    environments = start_environments(plan.config, domains, plan.prompt_format, plan.box_frame, stack)
    router.wait_ready()
    for environment in environments.values():
        environment.wait_ready()
    return placement, router, environments


def _collector(
    plan: Plan,
    replicas: Replicas,
    router: Router,
    environments: dict[str, Environment],
    stack: ExitStack,
    total_steps: int,
) -> Collector:
    def score(group: Group, progress: float) -> Future[ScoredGroup]:
        responses = [completion.turns[-1].text for completion in group.completions]
        return score_group(router, group, responses, plan.box_frame, progress, total_steps)

    return stack.enter_context(closing(Collector(plan.config, replicas, plan.prompt_format, environments, score)))


def make_backend(components: Components, spec: BackendSpec, has_policys_tower: bool = False) -> Backend:
    if spec.role.backend == "megatron":
        from vlrl.training.megatron import MegatronBackend

        return MegatronBackend(spec)
    from vlrl.training.torch_backend import TorchBackend

    policy = components.get("policy")
    if has_policys_tower and isinstance(policy, TorchBackend):
        return TorchBackend(spec, policy.network.frozen_features)  # The two then encode each image only once.
    return TorchBackend(spec)


def _start_engines(
    config: Config, placement: Placement, model: ModelSpec, route: Route | None, folder: Path, stack: ExitStack
) -> WorkerGroup[Replica]:
    if config.engine_role.kind.reads_model_folder:
        model = stack.enter_context(model.without_adapter(folder / ".merged-model"))
    return placement.worker_group("engine", "engine", _engine, config, model, route)


def _engine(components: Components, config: Config, model: ModelSpec, route: Route | None) -> Replica:
    """With no route there is no trainer, and the engine generates with `model` as it is stored."""
    return Replica(_engine_module(config).start(components, config, model, route))


def _engine_module(config: Config) -> ModuleType:
    return importlib.import_module(config.engine_role.kind.module)
