"""The whole config, and the facts that follow from several of its sections."""

from typing import Annotated, Any

from pydantic import Field, PrivateAttr

from vlrl.config.roles import EngineRole, ModelRole
from vlrl.config.sections.base import Section, Seed, Text
from vlrl.config.sections.data import DataConfig
from vlrl.config.sections.domains import DomainConfig
from vlrl.config.sections.grpo import GrpoConfig, SftLoss, UserLoss
from vlrl.config.sections.model import ModelConfig
from vlrl.config.sections.records import CheckpointConfig, GuardsConfig, TrackingConfig
from vlrl.config.sections.rollout import EvalConfig, RolloutConfig
from vlrl.config.sections.training import PlacementConfig, ReferenceConfig, TrainConfig


class Config(Section):
    name: Text = "run"
    """Names the run in the report and the trackers, and names its default folder."""
    seed: Seed = 42
    """Seeds the order of the prompts, the sampling, and LoRA's initial weights."""
    output_dir: Text = "output/${name}"
    """The [run's folder](runs.md)."""
    model: ModelConfig
    data: DataConfig = DataConfig()
    domains: Annotated[dict[Text, DomainConfig], Field(min_length=1)]
    rollout: RolloutConfig = RolloutConfig()
    grpo: GrpoConfig = GrpoConfig()
    train: TrainConfig = TrainConfig()
    reference: ReferenceConfig = ReferenceConfig()
    placement: PlacementConfig = PlacementConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    tracking: TrackingConfig = TrackingConfig()
    guards: GuardsConfig = GuardsConfig()

    # For each value that comes from the environment, and so may be a secret: its key path, and the text as written.
    _from_environment: dict[tuple[str | int, ...], str] = PrivateAttr(default_factory=dict)

    @property
    def engine_role(self) -> EngineRole:
        return EngineRole.resolve(self.rollout, self.train)

    @property
    def policy_role(self) -> ModelRole:
        return ModelRole.of_policy(self.train, self.engine_role)

    @property
    def reference_role(self) -> ModelRole:
        return ModelRole.of_reference(self.reference, self.train, self.engine_role)

    def completion_tokens(self, domain: str, evaluating: bool = False) -> int:
        """The length limit of a completion in this domain."""
        usual = self.eval_completion_tokens if evaluating else self.rollout.max_completion_tokens
        return self.domains[domain].max_completion_tokens or usual

    def template_args(self, domain: str) -> dict[str, Any]:
        own = self.domains[domain].chat_template_args
        return self.data.chat_template_args if own is None else own

    @property
    def eval_completion_tokens(self) -> int:
        return self.eval.max_completion_tokens or self.rollout.max_completion_tokens

    @property
    def eval_temperature(self) -> float:
        if self.eval.temperature is not None:
            return self.eval.temperature
        return self.rollout.temperature if self.eval.completions_per_prompt > 1 else 0.0

    @property
    def max_sequence_tokens(self) -> int:
        in_training = max(self.completion_tokens(name) for name in self.domains)
        in_evaluation = max(self.completion_tokens(name, evaluating=True) for name in self.domains)
        return self.data.max_prompt_tokens + max(in_training, in_evaluation)

    @property
    def max_sequence_images(self) -> int:
        from_replies = [0]
        for domain in self.domains.values():
            if domain.environment:
                from_replies.append(domain.max_tool_images * (domain.max_turns - 1))
            elif domain.tools:
                from_replies.append(domain.max_tool_images)
        return self.data.max_images_per_prompt + max(from_replies)

    @property
    def supervised(self) -> bool:
        return isinstance(self.grpo.loss, SftLoss)

    @property
    def evaluates_in_training(self) -> bool:
        return self.data.evaluates and self.eval.every_steps != 0

    @property
    def generates(self) -> bool:
        """Whether a training run needs an engine."""
        return not self.supervised or self.evaluates_in_training

    @property
    def uses_reference(self) -> bool:
        """A user's loss may read the reference's log-probs without a KL penalty."""
        read_by_users_loss = isinstance(self.grpo.loss, UserLoss) and self.reference.path is not None
        return self.grpo.kl_coef > 0 or read_by_users_loss

    @property
    def frozen_models(self) -> dict[str, str]:
        """The paths of the models that only score tokens, by name. Both run as the `reference` section says."""
        paths = {}
        is_policy_without_adapters = self.model.lora and not self.reference.path
        if self.uses_reference and not is_policy_without_adapters:
            paths["reference"] = self.reference.path or self.model.path
        if self.grpo.distill:
            paths["teacher"] = self.grpo.distill.path
        return paths

    @property
    def has_reference_model(self) -> bool:
        return bool(self.frozen_models)
