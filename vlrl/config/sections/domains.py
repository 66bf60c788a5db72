"""The `domains` section: which rows each domain takes, and its rewards and tools."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from vlrl.config.sections.base import (
    CompletionTokens,
    Count,
    FunctionConfig,
    ImageCount,
    NonNegative,
    Number,
    Positive,
    Section,
    Text,
    Whole,
    as_list,
    as_typed,
)
from vlrl.config.sections.data import VideoConfig

_OTHER_FRAMEWORKS = ("verl", "trl", "swift", "easyr1")


class RewardConfig(FunctionConfig):
    type: Text
    """A [built-in reward](rewards.md#built-in-rewards), `file.py:name`, `module:name`, an entry point, or
    [another framework](rewards.md#another-frameworks-reward)."""
    name: Text | None = None
    """The name that it is logged under. Null takes the name from its type."""
    weight: Number = 1.0
    """Its factor in the domain's sum. At 0, it is only logged."""
    per: Literal["sample", "group"] = "sample"
    """Whether your function scores one `sample`, or takes a whole `group` as a list and returns a list."""
    only_if_correct: bool = False
    """Counts this reward only where the answer is [correct](rewards.md#what-counts-as-correct), and as 0 elsewhere.
    For `tool_use`, the default is true."""

    @model_validator(mode="before")
    @classmethod
    def _tool_use_is_conditional(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("type") == "tool_use":
            return {"only_if_correct": True, **given}
        return given

    @property
    def label(self) -> str:
        """The name that the reward is logged under."""
        function = self.type
        if self.type in _OTHER_FRAMEWORKS:
            function = str(self.options.get("function") or self.type)
        return self.name or function.rpartition(":")[2]


class ToolConfig(FunctionConfig):
    type: Text
    """`zoom`, `file.py:name` or `module:name`."""
    name: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None
    """The name that the model calls it by. Null takes the function's name."""

    @property
    def label(self) -> str:
        """The name that the model calls it by."""
        return self.name or self.type.rpartition(":")[2]


class EnvironmentConfig(FunctionConfig):
    type: Text
    """Your class as `file.py:name` or `module:name`, `gymnasium`, or `trl`."""
    workers: Count = 2
    """The number of processes that hold its instances. Each holds many."""
    timeout_seconds: Positive = 120
    """The time limit for one call of `reset`, `step` or `close`."""


class DomainConfig(Section):
    """A config has at least one domain. [Rewards](rewards.md) explains how a domain's rows are scored."""

    probability: NonNegative | None = None
    """The domain's share of each step, once all are scaled to sum to 1. Null goes by its share of the rows. At 0, the
    domain is only evaluated."""
    tags: Annotated[list[Text], BeforeValidator(as_list)] = []
    """The tags of the rows that it takes, or patterns such as `coco*`. An exact tag wins over a pattern. A lone domain
    with no tags takes every row."""
    system_prompt_file: Text | None = None
    """This domain's system message. Here and in the next four keys, null takes the value from `data`."""
    prompt_suffix: str | None = None
    """This domain's suffix to the last user message."""
    chat_template_args: dict[str, Any] | None = None
    """This domain's arguments for the chat template."""
    min_pixels: Count | None = None
    """The area of this domain's smallest image."""
    max_pixels: Count | None = None
    """The area of this domain's largest image."""
    video: VideoConfig | None = None
    """How this domain's clips are sampled. It takes from `data.video` each key that it leaves out."""
    max_completion_tokens: CompletionTokens | None = None
    """This domain's longest completion, in training and in evaluation. Null takes it from `rollout` and `eval`."""
    workers: Whole = 2
    """The number of reward processes, with as many for tools. At 0, they run in the driver, where a debugger works."""
    concurrency: Count = 1
    """How many calls of `async def` rewards each worker has in flight."""
    timeout_seconds: Positive = 10
    """The time limit for one call of a reward or tool. Time in the queue does not count."""
    retries: Whole = 0
    """How often a failed call is tried again, with back-off, before it counts as an error."""
    on_error: Literal["zero", "mask"] = "mask"
    """Under `mask`, a completion whose reward failed is left out of its group's statistics and the loss. Under `zero`,
    it is trained on with a reward of 0."""
    rewards: list[Annotated[RewardConfig, BeforeValidator(as_typed)]] = []
    """The rewards, whose weighted sum is a completion's score. A domain that is only evaluated may have none, and then
    gives [predictions](evaluation.md#predictions); `vlrl sft` and distillation need none either.
    Any key besides those below is an option of the reward."""
    tools: Annotated[list[Annotated[ToolConfig, BeforeValidator(as_typed)]], BeforeValidator(as_list)] = []
    """The tools that the model may [call](tools.md). Any key besides those below is an option of the tool."""
    environment: Annotated[EnvironmentConfig | None, BeforeValidator(as_typed)] = None
    """The [environment](tools.md#environments) that its episodes act in. Any key besides those below is an option of
    its class."""
    max_turns: Count = 5
    """The most turns that the model takes in an episode. At 1, its tool calls are not run."""
    max_turn_tokens: CompletionTokens | None = None
    """The longest turn. Null allows whatever is left of `max_completion_tokens`."""
    max_tool_images: ImageCount = 8
    """The most images that tools may add to an episode, or an environment in one step."""
