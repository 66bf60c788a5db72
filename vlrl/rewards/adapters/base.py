"""What the adapters share."""

import inspect
import math
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any, ClassVar

from vlrl.errors import UserError
from vlrl.rewards.checked_score import NOT_APPLICABLE
from vlrl.types import IMAGE_MARK, Message, Sample, Score
from vlrl.workers.user_code import import_module_of, load_named, stable_name


class Adapter(ABC):
    """Turns samples into a framework's arguments, and what its function returns into scores."""

    per_group: ClassVar[bool] = True
    options_key: ClassVar[str] = ""
    """The key under which the framework's own config nests the function's options."""

    def __init__(self, function: str, **options: Any) -> None:
        nested_options = options.pop(self.options_key, None) or {}
        self.options = {**nested_options, **options}
        self.function = self.load(function)
        try:
            inspect.signature(self.function).bind_partial(**self.options)
        except TypeError as error:
            raise UserError(f"{function} does not take these options: {error}") from error

    def load(self, where: str) -> Callable[..., Any]:
        target = load_named(where)
        if inspect.isclass(target):
            target = target(**self.options)
            self.options = {}
        return target

    @abstractmethod
    def call(self, argument: Any) -> tuple[Any, Callable[[Any], Any]]:
        """Call the function. Return what it returned, perhaps still to be awaited, and a function that reads that."""

    def reward(self) -> Callable[[Any], Any]:
        """An ordinary vlrl reward. It is `async def` if the function is, so that its calls overlap."""

        async def awaited(argument: Any) -> Any:
            returned, read = self.call(argument)
            return read(await returned)

        def plain(argument: Any) -> Any:
            returned, read = self.call(argument)
            return finish(returned, read) if inspect.isawaitable(returned) else read(returned)

        async def finish(returned: Any, read: Callable[[Any], Any]) -> Any:
            return read(await returned)

        is_async = any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))
        return awaited if is_async else plain

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def call_with(self, *arguments: Any, **offered: Any) -> Any:
        """Call the function with only the keywords that it takes. One written for an older release may lack some."""
        takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in self.parameters.values())
        taken = {name: value for name, value in offered.items() if takes_all or name in self.parameters}
        return self.function(*arguments, **taken | self.options)


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' TrainerState that schedules read."""

    global_step: int
    max_steps: int

    @classmethod
    def of(cls, sample: Sample) -> "TrainerState":
        return cls(round(sample.progress * sample._total_steps), sample._total_steps)


class LazyColumn(Sequence[Any]):
    """One value for each sample, made on first use. Most rewards never look at the images."""

    def __init__(self, make: Callable[[], Any], length: int) -> None:
        self._make = make
        self._length = length

    @cached_property
    def _values(self) -> list[Any]:
        return [self._make()] * self._length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return self._values[index]


def file_of(where: str) -> ModuleType | None:
    """The module that holds the function. None for a function that was given as an object, as in a notebook."""
    return import_module_of(where) if stable_name(where) == where else None


def episode_of(sample: Sample) -> list[Message]:
    """All that follows the prompt: the model's turns, and the replies or observations between them."""
    messages = []
    for turn in sample.turns[:-1]:
        replies = [f"<tool_response>\n{call.reply}\n</tool_response>" for call in turn.calls]
        answer = "\n".join(replies) or turn.observation or ""
        messages.append({"role": "assistant", "content": turn.text})
        messages.append({"role": "user", "content": answer.replace(IMAGE_MARK, "")})
    return [*messages, {"role": "assistant", "content": sample.response}]


def episode_text(sample: Sample) -> str:
    """The episode as it decodes without its special tokens, which leaves the names of the roles."""
    first, *later = episode_of(sample)
    return first["content"] + "".join(f"\n{message['role']}\n{message['content']}" for message in later)


def columns_of(samples: Sequence[Sample]) -> dict[str, Any]:
    """The row's columns, each as a list with one value per sample. The truth is there under its usual names."""
    first = samples[0]
    row = dict.fromkeys(("solution", "answer", "ground_truth"), first.ground_truth) | dict(first.row)
    if first._text_prompt:
        column, text = first._text_prompt
        row[column] = text
    return {name: [value] * len(samples) for name, value in row.items()}


def as_score(returned: Any, value_key: str) -> Any:
    """A mapping's other numbers become parts. Anything else is left for the worker to check."""
    if not isinstance(returned, Mapping):
        return returned
    if value_key not in returned:
        raise ValueError(f"returned {reprlib.repr(returned)}, which has no {value_key!r}")
    parts = {name: part for name, part in returned.items() if name != value_key and is_finite(part)}
    accuracy = parts.get("acc", parts.get("accuracy"))  # verl and EasyR1 report correctness under these keys.
    return Score(returned[value_key], parts, correct=None if accuracy is None else float(accuracy) >= 1)


def as_scores(returned: Any) -> Any:
    """Read what a TRL or ms-swift reward returns, where None or NaN says that it does not apply to a sample."""
    if isinstance(returned, str | Mapping) or not hasattr(returned, "__len__"):
        return returned
    scores = []
    for item in returned:
        is_missing = item is None or item != item  # Only NaN differs from itself, whatever its type.
        scores.append(NOT_APPLICABLE if is_missing else as_score(item, "score"))
    return scores


def is_finite(value: Any) -> bool:
    is_scalar = hasattr(type(value), "__float__") and not isinstance(value, str) and not getattr(value, "ndim", 0)
    return is_scalar and math.isfinite(value)
