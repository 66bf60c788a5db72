"""The guards that stop a run when one of its metrics stays wrong."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from vlrl.config import Config
from vlrl.monitoring.no_signal import NoSignalWatch
from vlrl.types import ScoredGroup

# Mean absolute gaps that rounding alone stays under. GPU kernels may use TF32 in a float32 model.
_ROUNDING_GAP = {("cpu", "float32"): 1e-3, ("cuda", "float32"): 1e-2}
_BFLOAT16_GAP = 0.15
_GAP_PER_LAG_STEP = 0.5  # under lag the gap is the policy's real change; checksums verify the sync


class Guards:
    """Stops a run whose reward errors, log-prob gap or non-finite gradients last for several steps."""

    def __init__(self, config: Config, device_type: str, dtype_name: str) -> None:
        self._config, self._max_lag_steps = config.guards, config.rollout.max_lag_steps
        self._rounding_gap = _ROUNDING_GAP.get((device_type, dtype_name), _BFLOAT16_GAP)
        self._streaks: dict[str, list[str]] = defaultdict(list)
        self._no_signal = NoSignalWatch()
        self._supervised, self._distils = config.supervised, bool(config.grpo.distill)

    def verdict(self, metrics: Mapping[str, float], drawn: Sequence[ScoredGroup]) -> str | None:
        """Why the run must stop, once a fault has lasted `patience` steps. A domain counts only steps that draw it."""
        if not (self._supervised or self._distils):  # these learn from equal rewards too
            self._no_signal.observe(drawn)
        for guard, fault in self._faults(metrics, drawn):
            self._streaks[guard] = streak = [*self._streaks[guard], fault] if fault else []
            if len(streak) >= self._config.patience:
                return f"for {len(streak)} steps in a row (guards.patience), {streak[0]}"
        return None

    def _faults(self, metrics: Mapping[str, float], drawn: Sequence[ScoredGroup]) -> Iterator[tuple[str, str | None]]:
        reason = (
            "the gradient was not finite. Those updates were skipped; check the rewards' scale and the learning rate"
        )
        yield "gradient", reason if metrics["updates/non_finite"] else None
        if self._supervised:
            return

        gap, max_gap = metrics["logprob_gap"], self._config.max_logprob_gap
        if max_gap == "auto":
            lag_steps = min(metrics["lag_steps"], self._max_lag_steps)  # more means that a sync was lost
            max_gap = self._rounding_gap + _GAP_PER_LAG_STEP * lag_steps
        reason = (
            f"logprob_gap ({gap:.3g}) was above guards.max_logprob_gap ({max_gap}): the engine samples from "
            "stale or wrong weights, or sees another prompt than the trainer does"
        )
        yield "gap", reason if max_gap and gap > max_gap else None

        limit = self._config.max_reward_error_rate
        for domain in dict.fromkeys(group.prompt.domain for group in drawn):
            rate, fault = metrics[f"error_rate/{domain}"], None
            if limit is not None and rate > limit:
                groups = (group for group in drawn if group.prompt.domain == domain)
                prompt, error = next(
                    (g.prompt, outcome.error) for g in groups for outcome in g.outcomes if outcome.error
                )
                fault = (
                    f"rewards of domain {domain} failed on {rate:.0%} of samples, above guards.max_reward_error_rate "
                    f"({limit}). The first, for {prompt.file} row {prompt.row}:\n{error}"
                )
            yield f"errors/{domain}", fault

            calls = [(g.prompt, call) for g in drawn if g.prompt.domain == domain for call in g.tool_calls]
            failed, fault = [(prompt, call) for prompt, call in calls if call.tool_failed], None
            if limit is not None and len(failed) > limit * len(calls):
                prompt, call = failed[0]
                fault = (
                    f"tools of domain {domain} failed on {len(failed) / len(calls):.0%} of calls, above "
                    f"guards.max_reward_error_rate ({limit}). The first, {call.name} for {prompt.file} row "
                    f"{prompt.row}:\n{call.error}"
                )
            if calls:
                yield f"tools/{domain}", fault
