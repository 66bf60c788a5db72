"""verl's `compute_score(data_source, solution_str, ground_truth, extra_info)`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from vlrl.rewards.adapters.base import Adapter, as_score, episode_of, episode_text
from vlrl.types import Sample


class Verl(Adapter):
    per_group = False
    options_key = "reward_kwargs"

    def __init__(self, function: str, result_key: str = "score", **options: Any) -> None:
        super().__init__(function, **options)
        self._result_key = result_key

    def call(self, argument: Sample) -> tuple[Any, Callable[[Any], Any]]:
        extra_info = argument.row.get("extra_info")
        turn_count = 1 + len(episode_of(argument))  # verl counts the prompt and each message after it.
        returned = self.call_with(
            data_source=argument.row.get("data_source") or argument.tag,
            solution_str=episode_text(argument),
            ground_truth=argument.ground_truth,
            extra_info={**(extra_info if isinstance(extra_info, Mapping) else {}), "num_turns": turn_count},
        )
        return returned, partial(as_score, value_key=self._result_key)
