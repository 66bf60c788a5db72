"""The base class of every section, and the kinds of value that keys take."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

MAX_COMPLETION_TOKENS = 131_072
MAX_IMAGES_PER_PROMPT = 1024
MAX_CLIP_FRAMES = 4096


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def as_list(value: Any) -> Any:
    """Let one entry stand for a list of one."""
    return value if isinstance(value, list | tuple) else [value]


def as_typed(value: Any) -> Any:
    """Let `math` stand for `{type: math}`."""
    return {"type": value} if isinstance(value, str) else value


Count = Annotated[int, Field(ge=1), BeforeValidator(_not_bool)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_bool)]
Seed = Annotated[Whole, Field(lt=2**63)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_bool)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Share = Annotated[Number, Field(gt=0, le=1)]
Text = Annotated[str, Field(min_length=1)]
CompletionTokens = Annotated[Count, Field(le=MAX_COMPLETION_TOKENS)]
ImageCount = Annotated[Whole, Field(le=MAX_IMAGES_PER_PROMPT)]
Auto = Literal["auto"]


class Section(BaseModel):
    """A mapping in the config. It refuses unknown keys, and does not change once it is loaded."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class FunctionConfig(Section):
    """Names a function. Keys that the section does not know are that function's options."""

    model_config = ConfigDict(extra="allow")

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})
