"""The check that a length limit leaves the answers whole."""

from collections.abc import Sequence
from statistics import fmean

from vlrl.report.diagnosis.finding import Finding
from vlrl.report.diagnosis.history import History, samples_of, steps_text
from vlrl.report.outlines import RIGHT, TRUNCATED
from vlrl.report.reading import StoredGroup

_CUT_OFF_SHARE = 0.1
_RIGHT_SHARE = 0.25  # A limit that cuts off the final answer leaves fewer than this right.
_RIGHT_RATIO = 0.75  # It is relative to the share that is right among the answers that ended by themselves.


def truncation(history: History) -> Finding | None:
    run = history.run
    places = []
    keys = []
    share = _cut_off_share(history.recent_groups)
    if share:
        places.append(f"{share:.0%} of the recorded answers of {steps_text(history.recent_steps)}")
        keys.append("rollout.max_completion_tokens")
    share = _cut_off_share(history.last_rows)
    if share:
        places.append(f"{share:.0%} of the held-out answers at step {max(run.evaluations)}")
        section = "eval" if run.config.get("eval.max_completion_tokens") else "rollout"
        keys.append(f"{section}.max_completion_tokens")
    if places:
        facts = f"{' and '.join(places)} hit the length limit before their final answer."
    elif share := _unrecorded_share(history):
        facts = f"{share:.0%} of the answers of {steps_text(history.recent_steps)} hit the length limit, "
        facts += "which may cut off their final answer."
        keys.append("rollout.max_completion_tokens")
    else:
        return None

    if run.config.get(history.key("max_completion_tokens")):
        keys = [history.key("max_completion_tokens")]
    if run.config.get(history.key("max_turn_tokens")):
        keys.append(history.key("max_turn_tokens"))
    keys = list(dict.fromkeys(keys))
    advice = f"Raise {' and '.join('`{}`' for _ in keys)}."
    if run.last_step:
        advice += " If the model rambles, set `grpo.overlong_buffer`."
    groups = [*history.recent_groups, *history.last_rows]
    return Finding(
        run=run,
        domains=[history.domain],
        title="Truncated answers",
        facts=facts,
        advice=advice,
        keys=keys,
        filters={"symptom": TRUNCATED},
        evidence=list(filter(_has_cut_off_answer, groups)),
    )


def _has_cut_off_answer(group: StoredGroup) -> bool:
    return any(sample.is_cut_off for sample in group.outline.samples)


def _cut_off_share(groups: Sequence[StoredGroup]) -> float | None:
    """The share of answers that the limit cut off, if that is enough to cost reward."""
    samples = samples_of(groups)
    share = fmean(sample.is_cut_off for sample in samples) if samples else 0.0
    if share < _CUT_OFF_SHARE:
        return None
    # A limit may be tight on purpose, as for one word. Its answers are then often right, although they never end.
    limited = [sample.result == RIGHT for sample in samples if sample.hit_limit]
    ended = [sample.result == RIGHT for sample in samples if not sample.hit_limit]
    if fmean(limited) >= max(_RIGHT_SHARE, _RIGHT_RATIO * fmean(ended or [0])):
        return None
    return share


def _unrecorded_share(history: History) -> float | None:
    """With no sample to read, the metric has to do. It covers all domains, so it can speak only for a sole one."""
    if history.recent_groups or history.last_rows or len(history.run.domains) > 1:
        return None
    share = fmean(history.recent_values("length/truncated_share") or [0])
    return share if share >= _CUT_OFF_SHARE else None
