"""The source of groups for `vlrl sft`: each row's own episode is its group's one completion."""

import threading
import time

from vlrl.rollout.dispatcher import Stopped
from vlrl.rollout.source import Draw, StepGroups
from vlrl.types import Outcome, Prompt, ScoredGroup


class Demonstrations:
    def __init__(self, draw: Draw, stop: threading.Event) -> None:
        self._draw = draw
        self._stop = stop

    def publish(self, version: int) -> None:
        """Demonstrations do not depend on the policy."""

    def take(self, step: int) -> StepGroups:
        if self._stop.is_set():
            raise Stopped
        began = time.perf_counter()
        groups = [_group(slot, prompt) for slot, prompt in enumerate(self._draw(step, 0))]
        return StepGroups(groups, drawn=[], seconds={"data": time.perf_counter() - began})


def _group(slot: int, prompt: Prompt) -> ScoredGroup:
    shown = prompt.demonstration
    assert shown  # The data check refuses a row without one.
    (episode,) = shown.completions
    outcome = Outcome(response=episode.turns[-1].text, reward=0.0, correct=True, has_rewards=False)
    return ScoredGroup(slot=slot, prompt=shown.prompt, completions=(episode,), outcomes=(outcome,))
