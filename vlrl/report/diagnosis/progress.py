"""The checks of how a domain's learning goes, short of a collapse."""

from collections.abc import Sequence
from statistics import fmean

from vlrl.errors import counted
from vlrl.report.diagnosis.collapse import fall_in_held_out, way_back
from vlrl.report.diagnosis.finding import Finding
from vlrl.report.diagnosis.history import (
    MAX_RECENT_STEPS,
    MIN_GAIN,
    STANDARD_ERRORS,
    Change,
    History,
    right_share,
    samples_of,
    showing,
)
from vlrl.report.outlines import REPEATED
from vlrl.report.reading import HELD_OUT, TRAINING, Run, StoredGroup

_HELD_OUT_GAIN_SHARE = 0.2  # This is a share of the gain in training.
_MIN_STALLED_STEPS = 100
_NEARLY_ALL = 0.8
_ENTROPY_SHARE = 0.25  # This is a share of the entropy at the start.


def no_transfer(history: History) -> Finding | None:
    """Training reward that rose without held-out reward: since the first evaluation, or else since the best."""
    rewards = history.held_out_rewards
    if len(rewards) < 2:
        return None
    last_step = max(rewards)
    best_step = max(rewards, key=rewards.__getitem__)
    wrong_rows = _missed(history.last_rows)
    if not wrong_rows and rewards[last_step] >= rewards[best_step]:  # There is nothing left to gain.
        return None
    for first_step in (min(rewards), best_step):
        training = history.training_change(first_step, last_step)
        if not training or not training.is_a_rise:
            continue
        held_out = history.held_out_change(first_step)
        if not held_out or not _is_left_behind(held_out, training):
            continue
        # Once held-out reward has risen, sampled answers are expected to catch up with its likeliest ones.
        is_catching_up = training.after < held_out.after + MIN_GAIN
        if is_catching_up and (first_step != min(rewards) or history.is_solved):
            continue
        causes = "learning the training rows by heart, or gaming the reward"
        if is_catching_up:
            causes = "only sampling its likeliest answer more often"
        filters = {"source": HELD_OUT, "step": str(last_step)}
        if wrong_rows:
            filters["result"] = "wrong"
        return Finding(
            run=history.run,
            domains=[history.domain],
            title="Training reward rises, held-out reward does not",
            facts=(
                f"From step {first_step} to step {last_step}, training reward rose from {training.before:.3f} to "
                f"{training.after:.3f}, while held-out reward went from {held_out.before:.3f} to "
                f"{held_out.after:.3f}. The model may be {causes}."
            ),
            advice="Add rows like the held-out ones to `data.train`, raise `grpo.kl_coef`, or set `{}`.",
            keys=[f"checkpoint.keep_best: eval/{history.domain}/reward"],
            filters=filters,
            evidence=wrong_rows or history.last_rows,
        )
    return None


def _is_left_behind(held_out: Change, training: Change) -> bool:
    could_be_as_large = held_out.gain + 2 * held_out.standard_error >= training.gain  # That happens with few rows.
    return held_out.gain <= _HELD_OUT_GAIN_SHARE * training.gain and not could_be_as_large


def held_out_fall(history: History) -> Finding | None:
    """Held-out reward that fell short of a collapse, or in a domain whose training reward holds up."""
    fall = fall_in_held_out(history)
    if not fall:
        return None
    advice, keys = way_back(history.run, fall.last_good_step)
    return Finding(
        run=history.run,
        domains=[history.domain],
        title="Held-out reward has fallen",
        facts=f"After step {fall.last_good_step}, the {fall.as_text()}.",
        advice=f"Lower `train.learning_rate`, raise `grpo.kl_coef`, or add rows like these to `data.train`. {advice}",
        keys=keys,
        filters={"source": HELD_OUT, "step": str(max(history.held_out_rewards))},
        evidence=fall.last_groups,
    )


def stall(history: History) -> Finding | None:
    """A trained domain with much left to learn, whose reward has been flat for at least half of the run."""
    if not history.training_rewards:
        return None
    if len(history.held_out_rewards) > 1:
        return _held_out_stall(history)
    last_step = history.run.last_step
    first_step = last_step // 2
    if last_step - first_step < _MIN_STALLED_STEPS or not _has_room(history.recent_groups):
        return None
    change = history.training_change(first_step, last_step)
    if not change or not _is_flat(change):
        return None
    facts = f"Training reward has stayed near {change.after:.3f} from step {first_step} to step {last_step}."
    return _stalled(history, facts, {"source": TRAINING, "result": "wrong"}, _missed(history.recent_groups))


def _held_out_stall(history: History) -> Finding | None:
    rewards = history.held_out_rewards
    last_step = max(rewards)
    min_steps = max(_MIN_STALLED_STEPS, last_step / 2)
    flat_steps = [step for step, reward in rewards.items() if abs(rewards[last_step] - reward) < MIN_GAIN]
    first_step = flat_steps[0]
    if last_step - first_step < min_steps or not _has_room(history.last_rows):
        return None
    change = history.held_out_change(first_step)
    if not change or not _is_flat(change):
        return None
    facts = (
        f"Held-out reward has not risen for {last_step - first_step} steps: it was {change.before:.3f} at step "
        f"{first_step}, and is {change.after:.3f} at step {last_step}, with {right_share(history.last_rows):.0%} right."
    )
    lost_rows = _lost_rows(history)
    if lost_rows:
        facts += f" An earlier evaluation had {counted(len(lost_rows), 'row')} right that the last has wrong."
    filters = {"source": HELD_OUT, "step": str(last_step), "result": "wrong"}
    return _stalled(history, facts, filters, lost_rows or _missed(history.last_rows))


def _is_flat(change: Change) -> bool:
    """A gain that is small but certain is slow learning, and no stall."""
    is_slow_rise = change.gain > max(MIN_GAIN / 2, STANDARD_ERRORS * change.standard_error)
    return change.gain < MIN_GAIN and not is_slow_rise


def _has_room(groups: Sequence[StoredGroup]) -> bool:
    """A reward such as an overlap may be close to its best although no answer counts as right."""
    share = right_share(groups)
    if share is None or share >= _NEARLY_ALL:
        return False
    rewards = [sample.reward for sample in samples_of(groups)]
    return fmean(rewards) < _NEARLY_ALL * max(1.0, *rewards)


def _lost_rows(history: History) -> list[StoredGroup]:
    """The last evaluation's rows that are wrong, and that were right in an earlier one."""
    lost: dict[StoredGroup, None] = {}
    for step in history.held_out_rewards:
        for pair in history.pairs_since(step):
            if pair.before.outline.is_mostly_right and not pair.after.outline.is_mostly_right:
                lost[pair.after] = None
    return list(lost)


def _stalled(history: History, facts: str, filters: dict[str, str], evidence: Sequence[StoredGroup]) -> Finding:
    return Finding(
        run=history.run,
        domains=[history.domain],
        title="Learning has stalled",
        facts=facts,
        advice=(
            "See what the wrong answers share, and whether `{}` pays for coming closer. To explore more, raise "
            "`rollout.temperature`, `rollout.completions_per_prompt` or `grpo.entropy_coef`."
        ),
        keys=[history.key("rewards")],
        filters=filters,
        evidence=evidence,
    )


def entropy_collapses(run: Run, histories: Sequence[History]) -> list[Finding]:
    """In each domain, or in the whole run if no domain shows it. Entropy rightly falls where the model learns."""
    falls = {domain: _entropy_fall(run.series(f"entropy/{domain}").values) for domain in run.domains}
    stuck = [history for history in histories if not history.is_solved and not history.is_learning]
    if any(falls.values()):
        findings = []
        for history in stuck:
            fall = falls[history.domain]
            if fall:
                findings.append(_entropy_finding(run, [history.domain], fall, history.recent_groups))
        return findings

    # The trainer measures no entropy in a step with nothing to learn from.
    updates = run.series("updates/applied").by_step()
    entropies = [entropy for step, entropy in run.series("entropy").by_step().items() if updates.get(step, 1)]
    fall = _entropy_fall(entropies)
    if not fall or not stuck:
        return []
    groups = [group for history in histories for group in history.recent_groups]
    return [_entropy_finding(run, [], fall, groups)]


def _entropy_fall(entropies: Sequence[float]) -> str | None:
    """How the mean entropy went from the first tenth of the run to the last, if it has collapsed."""
    if len(entropies) < 4:
        return None
    count = min(max(2, len(entropies) // 10), MAX_RECENT_STEPS)
    early = fmean(entropies[:count])
    late = fmean(entropies[-count:])
    return f"from {early:.3g} to {late:.3g}" if late < _ENTROPY_SHARE * early else None


def _entropy_finding(run: Run, domains: Sequence[str], fall: str, groups: Sequence[StoredGroup]) -> Finding:
    facts = f"Entropy fell {fall}, so the model tries few new answers, and its reward is not rising."
    filters = {"source": TRAINING}
    repeated = showing(REPEATED, groups)
    if repeated:
        facts += f" Of the recent groups, {len(repeated) / len(groups):.0%} repeat one response."
        filters["symptom"] = REPEATED
    return Finding(
        run=run,
        domains=domains,
        title="Entropy has collapsed",
        facts=facts,
        advice="Lower `train.learning_rate`, or raise `grpo.clip_high`, `grpo.entropy_coef` or `grpo.kl_coef`.",
        filters=filters,
        evidence=repeated or groups,
    )


def _missed(groups: Sequence[StoredGroup]) -> list[StoredGroup]:
    return [group for group in groups if group.outline.has_miss]
