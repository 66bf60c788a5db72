"""The source of groups for `vlrl sft`: each row's response is its group's one completion."""

import threading
import time

import numpy as np

from vlrl.processing.prompts import PromptFormat
from vlrl.rollout.dispatcher import Stopped
from vlrl.rollout.source import Draw, StepGroups
from vlrl.types import Completion, Outcome, Prompt, ScoredGroup


class Demonstrations:
    def __init__(self, draw: Draw, prompt_format: PromptFormat, stop: threading.Event) -> None:
        self._draw = draw
        self._prompt_format = prompt_format
        self._stop = stop

    def publish(self, version: int) -> None:
        """Demonstrations do not depend on the policy."""

    def take(self, step: int) -> StepGroups:
        if self._stop.is_set():
            raise Stopped
        began = time.perf_counter()
        groups = [self._group(slot, prompt) for slot, prompt in enumerate(self._draw(step, 0))]
        return StepGroups(groups, drawn=[], seconds={"data": time.perf_counter() - began})

    def _group(self, slot: int, prompt: Prompt) -> ScoredGroup:
        assert prompt.response is not None  # the data check refuses a row without one
        ids = self._prompt_format.encode_response(prompt.token_ids, prompt.response)
        completion = Completion(token_ids=ids, logprobs=np.zeros(len(ids), np.float32), finish_reason="stop")
        outcome = Outcome(response=prompt.response, reward=0.0, correct=True, has_rewards=False)
        return ScoredGroup(slot=slot, prompt=prompt, completions=(completion,), outcomes=(outcome,))
