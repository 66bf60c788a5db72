"""A warning for a domain that teaches nothing, because the responses of each of its groups get equal rewards."""

import logging
import reprlib
from collections import Counter
from collections.abc import Sequence

from vlrl.types import ScoredGroup

log = logging.getLogger("vlrl")
# Both must be reached: a few groups are often equal by chance.
_PATIENCE_STEPS = 3
_PATIENCE_GROUPS = 8
_SHOWN_CHARS = 600


class NoSignalWatch:
    """Warns, once for each domain, when its groups' rewards stay all equal and so give no gradient."""

    def __init__(self) -> None:
        self._steps: Counter[str] = Counter()
        self._groups: Counter[str] = Counter()
        self._warned: set[str] = set()

    def observe(self, drawn: Sequence[ScoredGroup]) -> None:
        for domain in dict.fromkeys(group.prompt.domain for group in drawn):
            if domain in self._warned:
                continue
            groups = [group for group in drawn if group.prompt.domain == domain]
            if any(group.rewards_differ for group in groups):
                self._steps[domain] = 0
                self._groups[domain] = 0
                continue
            self._steps[domain] += 1
            self._groups[domain] += len(groups)
            if self._steps[domain] >= _PATIENCE_STEPS and self._groups[domain] >= _PATIENCE_GROUPS:
                self._warned.add(domain)
                log.warning("%s", _explanation(groups, self._steps[domain]))


def _explanation(groups: Sequence[ScoredGroup], steps: int) -> str:
    group = next((group for group in groups if not group.outcomes[0].correct), groups[0])
    prompt = group.prompt
    outcome = group.outcomes[0]
    if len(group.outcomes) == 1:
        advice = "A group of one has nothing to compare; raise rollout.completions_per_prompt."
    elif outcome.error:
        advice = f"Its rewards failed: {_shown(outcome.error)}."
    elif outcome.masked:
        advice = "Its rewards do not apply to these rows."
    elif outcome.correct is None:
        advice = "No reward of this domain grades the answer; add one that does, such as accuracy."
    elif outcome.correct:
        advice = "All are correct: these rows have become too easy, or the reward pays for anything."
    elif group.completions[0].finish_reason == "length":
        advice = "It was cut off; raise rollout.max_completion_tokens if the answer was still to come."
    else:
        advice = (
            "If this answer is right, fix the reward or the prompt; if not, try easier rows or a higher temperature."
        )
    return (
        f"domain {prompt.domain} gives no signal: for {steps} steps, the responses of each group had equal rewards. "
        f"One of them, for {prompt.file} row {prompt.row}, with reward {outcome.reward:g}:\n"
        f"  response:         {_shown(outcome.response)}\n"
        f"  extracted answer: {'none' if outcome.answer is None else _shown(outcome.answer)}\n"
        f"  ground truth:     {_shown(prompt.ground_truth)}\n"
        f"  {advice}"
    )


def _shown(value: object) -> str:
    """Write it on one line, with control characters escaped so that a response cannot drive the terminal."""
    brief = reprlib.Repr()
    brief.maxstring = _SHOWN_CHARS
    brief.maxother = _SHOWN_CHARS
    return brief.repr(value)
