"""EasyR1's `compute_score(reward_inputs)`, for a batch or for one input at a time."""

import inspect
from collections.abc import Callable
from typing import Any

from vlrl.errors import UserError
from vlrl.rewards.adapters.base import Adapter, as_score, episode_text, file_of
from vlrl.types import Sample


class EasyR1(Adapter):
    options_key = "reward_function_kwargs"

    def __init__(self, function: str, reward_type: str | None = None, **options: Any) -> None:
        self.reward_type = reward_type
        super().__init__(function, **options)

    def load(self, where: str) -> Callable[..., Any]:
        function = super().load(where)
        self.reward_type = self.reward_type or getattr(file_of(where), "REWARD_TYPE", "batch")
        if self.reward_type not in ("batch", "sequential"):
            raise UserError(f"its REWARD_TYPE should be batch or sequential, not {self.reward_type!r}")
        # Early releases passed the response and the truth as two arguments, or as two lists.
        names = list(inspect.signature(function).parameters)
        self.takes_truth_apart = len(names) > 1 and names[1] in ("ground_truth", "ground_truths")
        if self.takes_truth_apart:
            self.reward_type = "batch" if names[1] == "ground_truths" else "sequential"
        return function

    def call(self, argument: list[Sample]) -> tuple[Any, Callable[[Any], Any]]:
        responses = [episode_text(sample) for sample in argument]
        inputs = [
            {"response": response, "response_length": sample.token_count, "ground_truth": sample.ground_truth}
            for sample, response in zip(argument, responses, strict=True)
        ]
        if self.reward_type == "sequential":
            return list(map(self._alone, inputs)), _read
        if self.takes_truth_apart:
            return self.call_with(responses, [sample.ground_truth for sample in argument]), _read
        return self.call_with(inputs), _read

    def _alone(self, reward_input: dict[str, Any]) -> Any:
        try:
            if self.takes_truth_apart:
                return self.call_with(reward_input["response"], reward_input["ground_truth"])
            return self.call_with(reward_input)
        except Exception as error:  # It costs only this sample its score.
            return error


def _read(returned: Any) -> Any:
    return [as_score(item, "overall") for item in returned] if isinstance(returned, list | tuple) else returned
