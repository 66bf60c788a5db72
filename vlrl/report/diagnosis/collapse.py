"""A run that had learned, or began able, and then lost it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import fmean

from vlrl.report.diagnosis.finding import Finding
from vlrl.report.diagnosis.history import Change, History, right_share, samples_of, step_noise
from vlrl.report.reading import HELD_OUT, TRAINING, Run, StoredGroup

_COLLAPSE_SHARE = 0.5  # A collapse loses this much of the reward at its peak.
_FALL_SHARE = 0.25  # A fall worth naming loses this much.
_MIN_RANGE_SHARE = 0.15  # A fall spans this much of the range of single samples' rewards.
_STANDARD_ERRORS = 4  # The peak is the best of many looks, so the usual two would be met by chance.
_STILL_GOOD_SHARE = 0.2  # A step is good until it has lost this much of the whole fall.
_MIN_WINDOW_STEPS = 3  # Training reward is averaged over a twentieth of the run, within these bounds.
_MAX_WINDOW_STEPS = 10


@dataclass(frozen=True)
class Fall:
    """A fall in one domain's training reward or held-out reward."""

    domain: str
    source: str
    change: Change
    last_good_step: int
    """The weights after this step were still good."""
    first_bad_step: int
    peak_groups: Sequence[StoredGroup]
    last_groups: Sequence[StoredGroup]

    def as_text(self) -> str:
        return f"{self.source} reward of {self.domain} fell from {self.change.before:.3f} to {self.change.after:.3f}"


def collapse(histories: Sequence[History]) -> Finding | None:
    """One finding for all the domains that fell, since they share one model and so one last good checkpoint."""
    falls = [fall for fall in map(_collapse_of, histories) if fall]
    if not falls:
        return None
    run = histories[0].run
    first = min(falls, key=lambda fall: fall.first_bad_step)
    last_good_step = min(fall.last_good_step for fall in falls)
    facts = "; ".join(fall.as_text() for fall in falls)
    if first.first_bad_step - first.last_good_step <= 1:
        when = f"at step {first.first_bad_step}"
    else:
        when = f"between steps {first.last_good_step} and {first.first_bad_step}"
    advice, keys = way_back(run, last_good_step)
    rate = run.config.get("train.learning_rate")
    now = f", which is {rate:g}" if isinstance(rate, int | float) else ""
    return Finding(
        run=run,
        domains=[fall.domain for fall in falls],
        title=f"The model collapsed {when}",
        facts=f"The {facts}.",
        advice=f"Lower `train.learning_rate`{now}, or raise `grpo.kl_coef`. {advice}",
        keys=keys,
        filters={"source": first.source, "step": str(first.last_groups[0].file.step)} if first.last_groups else {},
        evidence=first.last_groups,
        clouds_all_domains=True,
    )


def way_back(run: Run, last_good_step: int) -> tuple[str, list[str]]:
    """The advice on where to start again, and the keys that fill it."""
    good = [checkpoint for checkpoint in run.checkpoints() if checkpoint.step <= last_good_step]
    if good:
        latest = max(good, key=lambda checkpoint: checkpoint.step)
        advice = f"The last good checkpoint is `{{}}`, of step {latest.step}: "
        advice += "copy it before `checkpoint.keep` removes it, and start a new run from it."
        return advice, [str(latest.folder)]
    advice = f"The last good step was {last_good_step}, and no checkpoint from then or before is kept, "
    return advice + "so start again from `model.path`. `checkpoint.keep_best` keeps the best one.", []


def _collapse_of(history: History) -> Fall | None:
    """Held-out reward tells how much was lost, and training reward tells at which step."""
    training = _training_fall(history)
    held_out = fall_in_held_out(history) if _held_out_has_halved(history) else None
    if training and held_out:
        return _dated_by_training(held_out, training)
    if held_out:
        # Where training reward holds up, the model is whole, and has overfitted or forgotten.
        last_rewards = list(history.training_rewards.values())[-_MIN_WINDOW_STEPS:]
        return held_out if last_rewards and fmean(last_rewards) < _middle(held_out.change) else None
    if not training or not _is_real_fall(training):
        return None
    rewards = history.held_out_rewards
    if not rewards or max(rewards) < training.first_bad_step:
        return training
    # An evaluation since then must agree, although it may have too few rows to show the fall by itself.
    peak_rows = history.run.evaluations[max(rewards, key=rewards.__getitem__)].of(history.domain)
    if _held_out_has_halved(history) and not _is_as_often_right(peak_rows, history.last_rows):
        return training
    return None


def _dated_by_training(held_out: Fall, training: Fall) -> Fall:
    last_good_step = training.last_good_step
    if held_out.last_good_step < training.first_bad_step:
        last_good_step = max(last_good_step, held_out.last_good_step)
    return replace(
        held_out,
        last_good_step=min(last_good_step, held_out.first_bad_step - 1),
        first_bad_step=min(training.first_bad_step, held_out.first_bad_step),
    )


def has_halved(history: History) -> bool:
    """Whether the reward looks lost, even if there are too few rows or steps to be sure."""
    rewards = list(history.training_rewards.values())
    training_has_halved = bool(rewards) and _is_halved(max(rewards), fmean(rewards[-_MIN_WINDOW_STEPS:]))
    return training_has_halved or _held_out_has_halved(history)


def _held_out_has_halved(history: History) -> bool:
    rewards = list(history.held_out_rewards.values())
    return bool(rewards) and _is_halved(max(rewards), rewards[-1])


def fall_in_held_out(history: History) -> Fall | None:
    """The fall from the best evaluation to the last, if it is a collapse."""
    rewards = history.held_out_rewards
    if not rewards or not _has_lost(_FALL_SHARE, max(rewards.values()), rewards[max(rewards)]):
        return None
    peak_step = max(rewards, key=rewards.__getitem__)
    change = history.held_out_change(peak_step)
    if not change:
        return None
    good_level = rewards[peak_step] - _STILL_GOOD_SHARE * abs(change.gain)
    last_good_step = max(step for step, reward in rewards.items() if reward >= good_level)
    fall = Fall(
        domain=history.domain,
        source=HELD_OUT,
        change=change,
        last_good_step=last_good_step,
        first_bad_step=min((step for step in rewards if step > last_good_step), default=last_good_step),
        peak_groups=history.run.evaluations[peak_step].of(history.domain),
        last_groups=history.last_rows,
    )
    return fall if _is_real_fall(fall) else None


def _training_fall(history: History) -> Fall | None:
    """From the best few steps to the last few, if the reward has halved. It may have done so by chance."""
    steps = list(history.training_rewards)
    rewards = list(history.training_rewards.values())
    width = min(max(len(steps) // 20, _MIN_WINDOW_STEPS), _MAX_WINDOW_STEPS)
    if len(steps) < 2 * width:
        return None
    means = [fmean(rewards[start : start + width]) for start in range(len(steps) - width + 1)]
    peak = means.index(max(means))
    noise = step_noise(rewards)
    # A run may fall within its first steps, whose mean then understates where it began.
    peak_reward = max(means[peak], max(rewards[peak : peak + width]) - 2 * noise)
    change = Change(peak_reward, means[-1], noise * math.sqrt(2 / width))
    if not _is_halved(change.before, change.after):
        return None
    last_good = peak + _last_above(rewards[peak:], change.before + _STILL_GOOD_SHARE * change.gain)
    first_bad = min(peak + _last_above(rewards[peak:], _middle(change)) + 1, len(steps) - 1)
    # A step's rewards are those of the weights that the step before it left.
    return Fall(
        domain=history.domain,
        source=TRAINING,
        change=change,
        last_good_step=steps[last_good] - 1,
        first_bad_step=steps[first_bad] - 1,
        peak_groups=history.run.recorded(history.domain, range(steps[peak], steps[peak + width - 1] + 1)),
        last_groups=history.run.recorded(history.domain, range(steps[-width], steps[-1] + 1)),
    )


def _last_above(rewards: Sequence[float], level: float) -> int:
    """The index after which the rewards stay below the level. Summing keeps one stray step from deciding."""
    sums = list(accumulate(reward - level for reward in rewards))
    return sums.index(max(sums))


def _middle(change: Change) -> float:
    return (change.before + change.after) / 2


def _has_lost(share: float, before: float, after: float) -> bool:
    return after < before - share * abs(before)


def _is_halved(before: float, after: float) -> bool:
    return _has_lost(_COLLAPSE_SHARE, before, after)


def _is_real_fall(fall: Fall) -> bool:
    """Neither chance, nor a wobble near zero, nor a reward that has grown stricter on the same answers."""
    change = fall.change
    if not _has_lost(_FALL_SHARE, change.before, change.after):
        return False
    if -change.gain < _STANDARD_ERRORS * change.standard_error:
        return False
    rewards = [sample.reward for sample in samples_of([*fall.peak_groups, *fall.last_groups])]
    if rewards and -change.gain < _MIN_RANGE_SHARE * (max(rewards) - min(rewards)):
        return False
    return not _is_as_often_right(fall.peak_groups, fall.last_groups)


def _is_as_often_right(before: Sequence[StoredGroup], after: Sequence[StoredGroup]) -> bool:
    right_before = right_share(before)
    right_after = right_share(after)
    if not right_before or right_after is None:
        return False
    return right_after >= (1 - _STILL_GOOD_SHARE) * right_before
