"""The `checkpoint`, `tracking` and `guards` sections: what a run saves and logs, and when it stops itself."""

from typing import Literal

from vlrl.config.sections.base import Auto, Count, Fraction, Positive, Section, Text, Whole


class CheckpointConfig(Section):
    """[Runs](runs.md) describes checkpoints and resuming."""

    dir: Text | None = None
    """The folder for checkpoints. Null is `checkpoints/` in `output_dir`."""
    every_steps: Whole | None = 50
    """The steps between checkpoints. Null saves only when the run ends or is stopped, and 0 never saves."""
    keep: Count = 2
    """How many of the latest checkpoints are kept. The disk needs room for one more, which is checked at the start."""
    keep_best: Text | None = None
    """A held-out score, such as `eval/charts/reward`. The step at which it is highest, or lowest for `eval/loss`, is
    [kept](runs.md#the-best-checkpoint) as `checkpoints/best`."""
    optimizer: bool = True
    """Saves the optimizer's state. With false, only weights are saved, so a resume is not exact."""
    resume: Text = "auto"
    """Where to [resume](runs.md#resuming) from: `auto` (the run's latest checkpoint), `never`, or a checkpoint."""

    @property
    def saves(self) -> bool:
        return self.every_steps != 0 or self.keep_best is not None


class WandbConfig(Section):
    project: Text = "vlrl"
    """The W&B project."""
    entity: Text | None = None
    """The W&B team. Null is your default one."""


class TrackingConfig(Section):
    """[Report](report.md) describes the trackers."""

    tensorboard: bool | Text = True
    """Writes TensorBoard files: `true`, `false`, or the folder for them."""
    wandb: bool | WandbConfig = False
    """Logs to Weights & Biases: `true`, or a mapping of the two keys below."""
    rollout_groups_per_step: Literal["all"] | Whole = 16
    """How many groups of each step are written to `rollouts/` and the trackers, or `all`."""


class GuardsConfig(Section):
    """A guard stops a run whose fault lasts, and saves a checkpoint first."""

    max_reward_error_rate: Fraction | None = 0.1
    """The limit, in each domain, on the share of samples whose reward failed, and of calls whose tool failed."""
    max_logprob_gap: Auto | Positive | None = "auto"
    """The limit on [the difference](rollout.md#the-log-prob-gap) between the engine's log-probs and the trainer's."""
    patience: Count = 3
    """The number of steps in a row after which a guard, or a gradient that is not finite, stops the run."""
