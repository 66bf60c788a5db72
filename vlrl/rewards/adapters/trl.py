"""TRL's `f(prompts, completions, **columns)`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from vlrl.rewards.adapters.base import Adapter, LazyColumn, TrainerState, as_scores, columns_of, is_finite
from vlrl.rewards.checked_score import NOT_APPLICABLE
from vlrl.types import IMAGE_MARK, Message, Sample, Score


class Trl(Adapter):
    def call(self, argument: list[Sample]) -> tuple[Any, Callable[[Any], Any]]:
        first = argument[0]
        count = len(argument)
        logged: dict[str, Sequence[Any]] = {}
        messages = [{**message, "content": message["content"].replace(IMAGE_MARK, "")} for message in first.messages]
        # TRL needs a conversation for a system prompt, an image or an episode.
        is_episode = any(sample.ending for sample in argument)
        is_text = first._text_prompt and len(messages) == 1 and not first.original_sizes and not is_episode
        columns = columns_of(argument)
        if first.original_sizes:
            columns["images"] = LazyColumn(lambda: first.images, count)
            columns["image"] = LazyColumn(lambda: first.images[0], count)
        columns.pop("prompt", None)
        if is_text:
            columns["prompts"] = [messages[0]["content"]] * count
            columns["completions"] = [sample.response for sample in argument]
        else:
            columns["prompts"] = [messages] * count
            columns["completions"] = [_completion(sample) for sample in argument]
        if first._environment_state is not None:
            columns["environments"] = [SimpleNamespace(**sample._environment_state or {}) for sample in argument]
        columns["completion_ids"] = [list(sample._token_ids) for sample in argument]
        columns["trainer_state"] = TrainerState.of(first)
        columns["log_extra"] = lambda column, values: logged.update({column: list(values)})
        columns["log_metric"] = lambda name, value: logged.update({name: [value] * count})

        def with_logged(index: int, returned: Any) -> Any:
            score = returned if isinstance(returned, Score) else Score(returned)
            parts = {name: row[index] for name, row in logged.items() if index < len(row) and is_finite(row[index])}
            return score if score is NOT_APPLICABLE else replace(score, parts={**parts, **score.parts})

        def read(returned: Any) -> Any:
            scores = as_scores(returned)
            if not isinstance(scores, list):
                return scores  # The worker says what is wrong with it.
            return [with_logged(index, score) for index, score in enumerate(scores)]

        return self.call_with(**columns), read


def _completion(sample: Sample) -> list[Message]:
    """The episode in TRL's form, where a turn's calls are parsed and each reply is a message of its own."""
    messages: list[Message] = []
    for turn in sample.turns[:-1]:
        if not turn.calls:
            messages.append({"role": "assistant", "content": turn.text})
            messages.append({"role": "user", "content": (turn.observation or "").replace(IMAGE_MARK, "")})
            continue
        functions = [{"name": call.name, "arguments": dict(call.arguments)} for call in turn.calls]
        calls = [{"type": "function", "function": function} for function in functions]
        text = turn.text.partition("<tool_call>")[0].rstrip()
        messages.append({"role": "assistant", "content": text, "tool_calls": calls})
        for call in turn.calls:
            messages.append({"role": "tool", "name": call.name, "content": call.reply.replace(IMAGE_MARK, "")})
    return [*messages, {"role": "assistant", "content": sample.response}]
