"""The config that `vlrl sft` runs: the user's, without what only reinforcement learning needs."""

from vlrl.config.schema import Config
from vlrl.config.sections.grpo import GrpoConfig, SftLoss
from vlrl.config.sections.rollout import RolloutConfig


def as_supervised(config: Config) -> Config:
    aggregation = config.grpo.aggregation if "aggregation" in config.grpo.model_fields_set else "token_mean"
    grpo = GrpoConfig(loss=SftLoss(type="sft"), aggregation=aggregation)
    changes = {"completions_per_prompt": 1, "temperature": 1.0, "max_lag_steps": 0}
    rollout = config.rollout.model_copy(update=changes)
    if not config.evaluates_in_training:
        # No engine will start, so its settings must not ask for devices or packages.
        kept = rollout.model_dump(include={"prompts_per_step", "max_completion_tokens", *changes})
        rollout = RolloutConfig(**kept)
    return config.model_copy(update={"grpo": grpo, "rollout": rollout})
