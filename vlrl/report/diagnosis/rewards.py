"""The checks of a domain's rewards: that they run, that they pay for the truth, and that they tell answers apart."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median

from vlrl.errors import counted
from vlrl.report.diagnosis.finding import Finding
from vlrl.report.diagnosis.history import History, right_share, samples_of, showing, steps_text
from vlrl.report.outlines import (
    ALL_RIGHT,
    ALL_WRONG,
    EQUAL,
    ERROR,
    RIGHT,
    UNREWARDED,
    WRONG,
    SampleOutline,
    equals_truth,
)
from vlrl.report.reading import TRAINING, StoredGroup

_ERROR_FILES = 20  # This many steps with errors are searched for an example.
_MAX_ERROR_CHARS = 200
_MIN_UNREWARDED_SAMPLES = 3
_EQUAL_SHARE = 0.75
_FIRST_STEPS = 10
_MOST = 2 / 3


def reward_errors(history: History) -> Finding | None:
    run = history.run
    places = []
    files = []
    rates = run.series(f"error_rate/{history.domain}")
    steps = rates.nonzero_steps()
    if steps:
        percent = 100 * fmean(rates.values)
        places.append(f"{percent:.3g}% of training samples, in {counted(len(steps), 'step')} from step {steps[0]}")
        files += [run.rollouts[step] for step in reversed(steps) if step in run.rollouts][:_ERROR_FILES]
    for step, summary in reversed(run.summaries.items()):
        count = summary["domains"].get(history.domain, {}).get("errors")
        if count:
            places.append(f"{counted(count, 'held-out sample')} at step {step}")
            files.insert(0, run.evaluations[step])
            break
    if not places:
        return None

    evidence = [group for file in files for group in file.of(history.domain) if group.outline.count(ERROR)]
    has_environment = run.config.get(history.key("environment.type")) is not None
    culprit = "A reward or the environment" if has_environment else "A reward"
    advice = "Mend what failed in `{}`, or raise `{}` if it timed out."
    keys = [history.key("rewards"), history.key("timeout_seconds")]
    if has_environment:
        keys[0] = f"domains.{history.domain}"
    if steps and run.config.get(history.key("on_error")) == "zero":
        advice += " `{}` keeps such samples out of the update."
        keys.append(history.key("on_error: mask"))
    return Finding(
        run=run,
        domains=[history.domain],
        title="Reward errors",
        facts=f"{culprit} failed on {', and on '.join(places)}.{_first_error(evidence)}",
        advice=advice,
        keys=keys,
        filters={"result": ERROR},
        evidence=evidence,
    )


def _first_error(groups: Sequence[StoredGroup]) -> str:
    for group in groups:
        for record in group.records():
            if record["error"]:
                last_line = record["error"].strip().rpartition("\n")[2]
                return f" One said: {last_line[:_MAX_ERROR_CHARS]}"
    return ""


def unrewarded_truths(history: History) -> Finding | None:
    """Answers that equal the truth, and that earn no more than other answers do."""
    groups = [*history.last_rows, *history.recent_groups]
    if not any(map(_equal_to_truth, groups)):
        # Training against such a reward can put an end to these answers, and then only its first steps show them.
        groups = history.run.recorded(history.domain, range(1, _FIRST_STEPS + 1))
    return _unrewarded_among(history, groups)


def _equal_to_truth(group: StoredGroup) -> list[SampleOutline]:
    graded = [sample for sample in group.outline.samples if sample.result in (RIGHT, WRONG)]
    return [sample for sample in graded if equals_truth(sample.answer, group.outline.truth)]


def _unrewarded_among(history: History, groups: Sequence[StoredGroup]) -> Finding | None:
    equal = {group: _equal_to_truth(group) for group in groups}
    others = []
    for group in groups:
        others += [sample for sample in group.outline.samples if sample.answer and sample not in equal[group]]
    limits = _unrewarded_limits(others)
    unrewarded = []
    evidence = []
    for group, samples in equal.items():
        low = [sample for sample in samples if sample.reward <= limits[sample.result]]
        if low:
            unrewarded += low
            evidence.append(group)

    # Where most such answers are paid, the rest broke a rule of format or length, which the model has yet to learn.
    equal_count = sum(map(len, equal.values()))
    if len(unrewarded) < max(_MIN_UNREWARDED_SAMPLES, _MOST * equal_count):
        return None
    reward = median(sample.reward for sample in unrewarded)
    example = evidence[0].outline
    return Finding(
        run=history.run,
        domains=[history.domain],
        title=f"Answers equal to the truth scored {reward:.3g}",
        facts=(
            f"Of {equal_count:,} recorded answers that equal the ground truth, {len(unrewarded):,} earned no more "
            f"than other answers do. One is to {example.file} row {example.row}, whose truth is {example.truth!r}."
        ),
        advice="Mend how `{}` reads the answer and the truth, or make the prompt ask for the format that it needs.",
        keys=[history.key("rewards")],
        filters={"symptom": UNREWARDED},
        evidence=evidence,
    )


def _unrewarded_limits(others: Sequence[SampleOutline]) -> dict[str, float]:
    """By an answer's result, the reward at or below which it has gained nothing by equalling the truth."""
    wrong = [sample.reward for sample in others if sample.result == WRONG]
    if wrong:
        # The lower quartile, since some of these may be right in another spelling, under a reward that peaks below 1.
        limit = sorted(wrong)[len(wrong) // 4]
        return {RIGHT: limit, WRONG: limit}
    paid = [sample.reward for sample in others if sample.result == RIGHT]
    return {RIGHT: float("-inf"), WRONG: min(paid, default=0.0)}


def no_signal(history: History) -> Finding | None:
    """Groups whose rewards are all equal, and so give no gradient."""
    run = history.run
    metric = f"groups/equal_share/{history.domain}"
    if metric not in run.metrics and len(run.domains) == 1:
        metric = "groups/equal_share"
    shares = history.recent_values(metric) or [EQUAL in group.outline.symptoms for group in history.recent_groups]
    if not shares or fmean(shares) < _EQUAL_SHARE or _has_another_cause(history, metric):
        return None

    scored = [group for group in history.recent_groups if not group.outline.count(ERROR)]
    equal = showing(EQUAL, scored)
    right = showing(ALL_RIGHT, scored)
    wrong = showing(ALL_WRONG, scored)
    facts = (
        f"In {steps_text(history.recent_steps)}, {fmean(shares):.0%} of groups had equal rewards, so they taught "
        "nothing."
    )
    if right or wrong:
        facts += f" Of {len(equal)} that were recorded, {len(right)} are all right and {len(wrong)} all wrong."
    kinds = "are all right or all wrong" if right and wrong else "have equal rewards"
    finding = Finding(
        run=run,
        domains=[history.domain],
        title=f"No signal: groups {kinds}",
        facts=facts,
        advice=(
            "Raise `rollout.temperature` or `rollout.completions_per_prompt` so that answers differ, or "
            "`grpo.dynamic_sampling_attempts` to draw other rows."
        ),
        filters={"source": TRAINING, "symptom": EQUAL},
        evidence=equal,
    )
    if run.config.get("rollout.completions_per_prompt") == 1:
        advice = "Raise `rollout.completions_per_prompt`."
        title = "No signal: groups have one answer"
        return replace(finding, title=title, advice=advice, filters={"source": TRAINING}, evidence=scored)
    if equal and right_share(equal) is None:
        advice = "No reward in `{}` grades these answers. Add one that does, such as `accuracy`."
        return replace(finding, advice=advice, keys=[history.key("rewards")])
    if len(right) > _MOST * len(equal):
        advice = (
            "If the extracted answers look wrong, mend `{}`. Otherwise the rows are too easy: put harder ones in "
            "`data.train`, or lower `{}`."
        )
        return _of_one_kind(finding, ALL_RIGHT, right, advice, [history.key("rewards"), history.key("probability")])
    if len(wrong) > _MOST * len(equal):
        advice = (
            "The rows may be too hard: raise `rollout.completions_per_prompt`, or put easier ones in `data.train`. "
            "If the responses hold right answers, mend `{}` or the prompt."
        )
        return _of_one_kind(finding, ALL_WRONG, wrong, advice, [history.key("rewards")])
    return finding


def _of_one_kind(
    finding: Finding, symptom: str, evidence: Sequence[StoredGroup], advice: str, keys: Sequence[str]
) -> Finding:
    title = f"No signal: groups are {symptom}"
    filters = {"source": TRAINING, "symptom": symptom}
    return replace(finding, title=title, advice=advice, keys=keys, filters=filters, evidence=evidence)


def _has_another_cause(history: History, equal_share_metric: str) -> bool:
    """Rewards are also equal where they failed, where the answers were cut off, and where the run has succeeded."""
    if history.run.config.get("grpo.distill.path"):
        return True  # A teacher gives a signal whatever the rewards are.
    error_rates = history.recent_values(f"error_rate/{history.domain}")
    if error_rates and fmean(error_rates) > _MOST:
        return True
    samples = samples_of(history.recent_groups)
    if samples and fmean(sample.is_cut_off for sample in samples) > _MOST:
        return True
    first_shares = history.run.series(equal_share_metric).values[:_FIRST_STEPS]
    began_with_signal = bool(first_shares) and fmean(first_shares) < _EQUAL_SHARE
    return began_with_signal and history.is_solved
