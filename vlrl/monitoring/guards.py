"""The guards that stop a run when one of its metrics stays wrong."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from vlrl.config import Config
from vlrl.monitoring.no_signal import NoSignalWatch
from vlrl.types import ScoredGroup

# Mean absolute gaps that rounding alone stays under. GPU kernels may use TF32 in a float32 model.
_ROUNDING_GAP = {("cpu", "float32"): 1e-3, ("cuda", "float32"): 1e-2}
_BFLOAT16_GAP = 0.15
_GAP_PER_LAG_STEP = 0.5  # Under lag, the gap also holds the policy's real change.


class Guards:
    """Stops a run whose reward errors, log-prob gap or non-finite gradients last for several steps."""

    def __init__(self, config: Config, device_type: str, dtype_name: str) -> None:
        self._limits = config.guards
        self._max_lag_steps = config.rollout.max_lag_steps
        # A temperature below 1 magnifies the logits, and their rounding with them.
        rounding_gap = _ROUNDING_GAP.get((device_type, dtype_name), _BFLOAT16_GAP)
        self._rounding_gap = rounding_gap / min(1.0, config.rollout.temperature)
        self._streaks: dict[str, list[str]] = defaultdict(list)
        # A teacher gives a signal even where the rewards are equal.
        self._no_signal = None if config.grpo.distill else NoSignalWatch()

    def verdict(self, metrics: Mapping[str, float], drawn: Sequence[ScoredGroup]) -> str | None:
        """Why the run must stop, once a fault has lasted `patience` steps. A domain counts only steps that draw it."""
        if self._no_signal:
            self._no_signal.observe(drawn)
        for guard, fault in self._faults(metrics, drawn):
            streak = self._streaks[guard]
            if fault:
                streak.append(fault)
            else:
                streak.clear()
            if len(streak) >= self._limits.patience:
                return f"for {len(streak)} steps in a row (guards.patience), {streak[0]}"
        return None

    def _faults(self, metrics: Mapping[str, float], drawn: Sequence[ScoredGroup]) -> Iterator[tuple[str, str | None]]:
        """Each guard that this step concerns, with its fault or None."""
        yield "gradient", _gradient_fault(metrics)
        if drawn:
            yield "gap", self._gap_fault(metrics)
        for domain in dict.fromkeys(group.prompt.domain for group in drawn):
            groups = [group for group in drawn if group.prompt.domain == domain]
            yield f"errors/{domain}", self._reward_fault(groups, metrics[f"error_rate/{domain}"])
            if any(group.tool_calls for group in groups):
                yield f"tools/{domain}", self._tool_fault(groups)

    def _gap_fault(self, metrics: Mapping[str, float]) -> str | None:
        gap = metrics["logprob_gap"]
        max_gap = self._limits.max_logprob_gap
        if max_gap == "auto":
            lag_steps = min(metrics["lag_steps"], self._max_lag_steps)  # More would mean that a sync was lost.
            max_gap = self._rounding_gap + _GAP_PER_LAG_STEP * lag_steps
        if max_gap and gap > max_gap:
            return (
                f"logprob_gap ({gap:.3g}) was above guards.max_logprob_gap ({max_gap}): the engine samples from "
                "stale or wrong weights, or sees another prompt than the trainer does"
            )
        return None

    def _reward_fault(self, groups: Sequence[ScoredGroup], error_rate: float) -> str | None:
        limit = self._limits.max_reward_error_rate
        if limit is None or error_rate <= limit:
            return None
        errors = [(group.prompt, outcome.error) for group in groups for outcome in group.outcomes if outcome.error]
        prompt, error = errors[0]
        has_failed_episode = any(completion.error for group in groups for completion in group.completions)
        failing = "the environment" if has_failed_episode else "rewards"
        return (
            f"{failing} of domain {prompt.domain} failed on {error_rate:.0%} of samples, above "
            f"guards.max_reward_error_rate ({limit}). The first, for {prompt.file} row {prompt.row}:\n{error}"
        )

    def _tool_fault(self, groups: Sequence[ScoredGroup]) -> str | None:
        limit = self._limits.max_reward_error_rate
        calls = [(group.prompt, call) for group in groups for call in group.tool_calls]
        failed = [(prompt, call) for prompt, call in calls if call.tool_failed]
        if limit is None or len(failed) <= limit * len(calls):
            return None
        prompt, call = failed[0]
        return (
            f"tools of domain {prompt.domain} failed on {len(failed) / len(calls):.0%} of calls, above "
            f"guards.max_reward_error_rate ({limit}). The first, {call.name} for {prompt.file} row "
            f"{prompt.row}:\n{call.error}"
        )


def _gradient_fault(metrics: Mapping[str, float]) -> str | None:
    if not metrics["updates/non_finite"]:
        return None
    return "the gradient was not finite. Those updates were skipped; check the rewards' scale and the learning rate"
