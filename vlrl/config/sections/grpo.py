"""The `grpo` section: the advantage, the loss and the penalties."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from vlrl.config.sections.base import (
    Auto,
    Count,
    Fraction,
    FunctionConfig,
    NonNegative,
    Number,
    Positive,
    Section,
    Text,
    as_typed,
)

KlEstimator = Literal["k1", "abs", "k2", "k3"]
Temperature = Annotated[Number, Field(ge=1e-6)]


class BuiltInLoss(Section):
    """One of the functions in objective/losses.py. Its keys are that function's options."""

    @property
    def options(self) -> dict[str, Any]:
        return self.model_dump(exclude={"type"}, exclude_none=True)


class ClipLoss(BuiltInLoss):
    type: Literal["clip", "cispo"] = "clip"
    """The policy loss: `clip` (PPO's), `cispo`, `sapo`, `sft`, or [your function](research.md#your-loss-or-advantage),
    whose options are the other keys of `loss`. `loss: cispo` is short for the type alone."""
    clip_low: NonNegative | None = None
    """For `clip` and `cispo`: takes the place of `grpo.clip_low`, and may be above 1."""
    clip_high: NonNegative | None = None
    """For `clip` and `cispo`: takes the place of `grpo.clip_high`."""


class SapoLoss(BuiltInLoss):
    type: Literal["sapo"]
    tau_pos: Temperature = 1.0
    """For `sapo`: the temperature of its gate where the advantage is positive."""
    tau_neg: Temperature = 1.05
    """For `sapo`: the temperature of its gate elsewhere."""


class SftLoss(BuiltInLoss):
    type: Literal["sft"]


class UserLoss(FunctionConfig):
    type: Text


_LOSS_SECTIONS = {"clip": ClipLoss, "cispo": ClipLoss, "sapo": SapoLoss, "sft": SftLoss}


def _loss_section_name(loss: Any) -> str:
    """A type that is not built in names a user's function, so pydantic cannot go by the type's value alone."""
    kind = loss.get("type", "clip") if isinstance(loss, dict) else getattr(loss, "type", "clip")
    return _LOSS_SECTIONS.get(str(kind), UserLoss).__name__


Loss = Annotated[
    Annotated[ClipLoss, Tag("ClipLoss")]
    | Annotated[SapoLoss, Tag("SapoLoss")]
    | Annotated[SftLoss, Tag("SftLoss")]
    | Annotated[UserLoss, Tag("UserLoss")],
    Discriminator(_loss_section_name),
    BeforeValidator(as_typed),
]


class AdvantageConfig(Section):
    estimator: Text = "grpo"
    """How rewards become advantages: `grpo`, `rloo`, `reinforce_pp`, `gdpo`, or your function."""
    scale: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation divides the advantage: the `group`'s, the `batch`'s, or `none` (Dr. GRPO)."""
    std: Literal["sample", "population"] = "sample"
    """Whether the variance divides by n − 1 (`sample`) or by n (`population`)."""
    eps: NonNegative = 1e-6
    """Is added to the standard deviation."""
    reward_clip: Positive | None = None
    """Clips the normalised reward to ± this, before whitening."""
    whiten: bool = False
    """Standardises the advantages over each domain's completion tokens."""
    clip: Positive | None = None
    """Clips the advantage to ± this, after whitening."""


class OverlongBuffer(Section):
    tokens: Count = 128
    """The penalty starts this many tokens before the length limit."""
    factor: NonNegative = 1.0
    """The penalty at the limit."""


class DistillConfig(Section):
    path: Text
    """The teacher, which must have the policy's tokenizer."""
    coef: NonNegative = 1.0
    """The weight of the teacher's signal in the advantage."""


class GrpoConfig(Section):
    """[Training](training.md#the-algorithm) gives the formulas, and the keys of each
    [published algorithm](training.md#published-algorithms)."""

    loss: Loss = ClipLoss()
    advantage: AdvantageConfig = AdvantageConfig()
    ratio_level: Literal["token", "sequence"] = "token"
    """Whether there is one importance ratio for each `token`, or for each `sequence` (GSPO)."""
    clip_low: Fraction = 0.2
    """The importance ratio is clipped below at 1 − this."""
    clip_high: NonNegative = 0.2
    """The importance ratio is clipped above at 1 + this. DAPO uses 0.28."""
    dual_clip: Annotated[Number, Field(gt=1)] | None = None
    """Where the advantage is negative, caps the ratio at this value, which is above 1."""
    kl_coef: NonNegative = 0.0
    """The weight of the KL penalty against the reference model. At 0, no reference is loaded."""
    kl_estimator: KlEstimator = "k3"
    """The penalty's formula: `k1`, `abs`, `k2` or `k3`."""
    entropy_coef: Number = 0.0
    """The weight of the entropy bonus."""
    aggregation: Literal["seq_mean_token_mean", "token_mean", "seq_mean_token_sum", "constant"] = "seq_mean_token_mean"
    """How token losses are averaged: `seq_mean_token_mean`, `token_mean`, `seq_mean_token_sum` or `constant`."""
    overlong_filter: bool = False
    """Masks completions that hit the length limit."""
    count_empty_sequences: bool = False
    """Whether completions that `overlong_filter` masks still count in the loss's denominator."""
    overlong_buffer: OverlongBuffer | None = None
    """`{}` turns DAPO's length penalty on, with the defaults below."""
    dynamic_sampling_attempts: Count = 1
    """The most rollouts in one step. Above 1, groups whose rewards are all equal are replaced, as in DAPO."""
    importance_cap: Auto | Annotated[Number, Field(ge=1)] | None = "auto"
    """Weights each token by the ratio of the trainer's probability to the engine's, up to this cap (truncated
    importance sampling). `auto` is 2 under lag, and otherwise off."""
    importance_mode: Literal["truncate", "mask"] = "truncate"
    """A token whose ratio is above the cap is weighted by the cap (`truncate`) or by 0 (`mask`). `mask` also turns an
    `auto` cap on."""
    distill: DistillConfig | None = None
    """Turns [on-policy distillation](research.md#distillation) on."""
