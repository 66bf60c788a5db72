"""What went wrong in a run, in plain sentences, each with samples that show it and the keys to change."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from statistics import fmean, variance

from vlrl.errors import counted
from vlrl.report.comparison import Comparison
from vlrl.report.groups import ALL_RIGHT, ALL_WRONG, EQUAL, REPEATED, TRUNCATED
from vlrl.report.reading import HELD_OUT, TRAINING, Run, StoredGroup

_EQUAL_SHARE = 0.75
_TRUNCATED_SHARE = 0.1
_TRUNCATED_RIGHT_SHARE = 0.25  # a limit that cuts off the final answer leaves fewer than this right
_TRUNCATED_RIGHT_RATIO = 0.75  # of the share that is right among finished answers
_ENTROPY_SHARE = 0.25  # of its value at the start
_MIN_TRAINING_GAIN = 0.05
_HELD_OUT_GAIN_SHARE = 0.2  # of the gain in training
_RECENT_STEPS = (10, 50)  # the last fifth of the run, within these bounds
_ERROR_FILES = 20  # how many steps with errors are searched for an example


@dataclass(frozen=True)
class Finding:
    """One sign that a run or a domain is not learning, as the top of the report shows it."""

    run: Run
    domain: str | None  # None: the whole run
    title: str
    facts: str
    advice: str  # config keys are between backticks
    filters: Mapping[str, str]  # which of the page's samples show it
    evidence: Sequence[StoredGroup]  # the page holds the first of these, whatever else it leaves out
    keys: Sequence[str] = ()  # fill the advice's {}; a domain's name may hold a backtick


def diagnose(run: Run) -> list[Finding]:
    checks = _Checks(run)
    by_domain = (checks.reward_errors, checks.truncation, checks.no_signal, checks.no_transfer)
    return [*(found for check in by_domain for domain in run.domains for found in check(domain)), *checks.entropy()]


def _showing(symptom: str, groups: Sequence[StoredGroup]) -> list[StoredGroup]:
    return [group for group in groups if symptom in group.outline.symptoms]


def _steps(first: int, last: int) -> str:
    return f"step {last}" if first == last else f"steps {first} to {last}"


def _truncation_costs(groups: Sequence[StoredGroup]) -> bool:
    """A limit may be tight on purpose, as for one letter. Its answers are then right, although they never end."""
    outlines = [group.outline for group in groups]
    if not (truncated := sum(outline.truncated for outline in outlines)):
        return True  # no answer was recorded that could clear the limit
    truncated_right = sum(outline.truncated_right for outline in outlines)
    finished = sum(outline.samples for outline in outlines) - truncated
    finished_share = (sum(outline.right for outline in outlines) - truncated_right) / max(finished, 1)
    return truncated_right / truncated < max(_TRUNCATED_RIGHT_SHARE, _TRUNCATED_RIGHT_RATIO * finished_share)


def _collapse(entropies: Sequence[float]) -> tuple[float, float] | None:
    """The mean entropy in the first tenth of the run and in the last, if it has collapsed."""
    if len(entropies) < 4:
        return None
    count = min(max(2, len(entropies) // 10), _RECENT_STEPS[1])
    early, late = fmean(entropies[:count]), fmean(entropies[-count:])
    return (early, late) if late < _ENTROPY_SHARE * early else None


class _Checks:
    """The tests behind the diagnosis. Each yields its findings."""

    def __init__(self, run: Run) -> None:
        self._run = run
        count = min(max(run.last_step // 5, _RECENT_STEPS[0]), _RECENT_STEPS[1])
        self._recent = max(run.last_step - count + 1, 1), run.last_step
        files = [file for step, file in reversed(run.rollouts.items()) if step >= self._recent[0]]
        self._recent_groups = [group for file in files for group in file.groups]
        self._since: Callable[[int], Comparison] = cache(
            lambda step: Comparison("", run.evaluations[step], run.evaluations[max(run.evaluations)])
        )

    def _recorded(self, domain: str) -> list[StoredGroup]:
        return [group for group in self._recent_groups if group.outline.domain == domain]

    def reward_errors(self, domain: str) -> Iterator[Finding]:
        run, rates = self._run, self._run.series(f"error_rate/{domain}")
        steps = [step for step, rate in zip(rates.steps, rates.values, strict=True) if rate]
        held_out = {step: entry["errors"] for step, entry in run.held_out(domain).items() if entry["errors"]}
        if not steps and not held_out:
            return
        places = []
        if steps:
            share = 100 * fmean(rates.values)
            places.append(f"{share:.3g}% of training samples, in {counted(len(steps), 'step')} from step {steps[0]}")
        if held_out:
            places.append(f"{counted(held_out[max(held_out)], 'held-out sample')} at step {max(held_out)}")
        files = [run.evaluations[max(held_out)]] if held_out else []
        files += islice((run.rollouts[step] for step in reversed(steps) if step in run.rollouts), _ERROR_FILES)
        evidence = [group for file in files for group in file.of(domain) if group.outline.errors]
        facts = f"A reward failed on {', and on '.join(places)}."
        for record in evidence[0].records() if evidence else ():
            if record["error"]:
                last_line = record["error"].strip().rpartition("\n")[2]
                facts += f" One said: {last_line[:200]}"
                break
        advice = "Mend the reward in `{}`, or raise `{}` if it timed out. `{}` keeps such samples out of the update."
        keys = [f"domains.{domain}.{key}" for key in ("rewards", "timeout_seconds", "on_error: mask")]
        yield Finding(run, domain, "Reward errors", facts, advice, {"result": "error"}, evidence, keys)

    def truncation(self, domain: str) -> Iterator[Finding]:
        run, groups = self._run, self._recorded(domain)
        places, keys, evidence = [], [], []
        if groups:
            share = sum(group.outline.truncated for group in groups) / sum(group.outline.samples for group in groups)
            where = f"{share:.0%} of the recorded answers of {_steps(*self._recent)}"
        else:  # the metric covers all domains
            shares = run.series("length/truncated_share").between(*self._recent)
            share = fmean(shares) if shares and not self._recent_groups and f"reward/{domain}" in run.metrics else 0
            where = f"{share:.0%} of all domains' answers in {_steps(*self._recent)}"
        if share >= _TRUNCATED_SHARE and _truncation_costs(groups):
            places.append(where)
            keys.append("rollout.max_completion_tokens")
            evidence += _showing(TRUNCATED, groups)
        if last := run.last_evaluation:
            share = run.summaries[last.step]["domains"].get(domain, {}).get("truncation_rate", 0)
            if share >= _TRUNCATED_SHARE and _truncation_costs(last.of(domain)):
                places.append(f"{share:.0%} of the held-out answers at step {last.step}")
                section = "eval" if run.config.get("eval.max_completion_tokens") else "rollout"
                keys.append(f"{section}.max_completion_tokens")
                evidence += _showing(TRUNCATED, last.of(domain))
        if places:
            if run.config.get(domain_key := f"domains.{domain}.max_completion_tokens"):
                keys = [domain_key]
            keys = list(dict.fromkeys(keys))
            facts = f"{' and '.join(places)} hit the length limit, which usually cuts off the final answer."
            advice = f"Raise {' and '.join(['`{}`'] * len(keys))}."
            advice += " If the model rambles, set `grpo.overlong_buffer`." * bool(run.last_step)
            yield Finding(run, domain, "Truncated answers", facts, advice, {"symptom": TRUNCATED}, evidence, keys)

    def no_signal(self, domain: str) -> Iterator[Finding]:
        run, groups = self._run, self._recorded(domain)
        shares = run.series(f"groups/equal_share/{domain}").between(*self._recent)
        if not shares and len(run.domains) == 1:
            shares = run.series("groups/equal_share").between(*self._recent)
        shares = shares or [EQUAL in group.outline.symptoms for group in groups]
        if not shares or fmean(shares) < _EQUAL_SHARE:
            return
        facts = f"In {_steps(*self._recent)}, {fmean(shares):.0%} of groups had equal rewards, so they taught nothing."
        scored = [group for group in groups if not group.outline.errors]
        equal, right, wrong = (_showing(symptom, scored) for symptom in (EQUAL, ALL_RIGHT, ALL_WRONG))
        if equal:
            facts += f" Of {len(equal)} that were recorded, {len(right)} are all right and {len(wrong)} all wrong."
        if run.config.get("rollout.completions_per_prompt") == 1:
            title, keys = "No signal: groups have one answer", ["rollout.completions_per_prompt"]
            yield Finding(run, domain, title, facts, "Raise `{}`.", {"source": TRAINING}, groups, keys)
            return
        if len(right) > len(equal) * 2 / 3:
            symptom, evidence, keys = ALL_RIGHT, right, [f"domains.{domain}.probability"]
            advice = "The rows are too easy by now: put harder ones in `data.train`, or lower `{}`."
        elif len(wrong) > len(equal) * 2 / 3:
            symptom, evidence, keys = ALL_WRONG, wrong, [f"domains.{domain}.rewards"]
            advice = (
                "If the extracted answers look right, mend `{}` or the prompt. Otherwise the rows are too hard: "
                "raise `rollout.completions_per_prompt`, or put easier ones in `data.train`."
            )
        else:
            symptom, evidence, keys = EQUAL, equal, []
            advice = (
                "Raise `rollout.temperature` or `rollout.completions_per_prompt` so that answers differ, or "
                "`grpo.dynamic_sampling_attempts` to draw other rows."
            )
        kinds = f"are {ALL_RIGHT} or {ALL_WRONG}" if right and wrong else "have equal rewards"
        title = f"No signal: groups {kinds if symptom == EQUAL else f'are {symptom}'}"
        yield Finding(run, domain, title, facts, advice, {"source": TRAINING, "symptom": symptom}, evidence, keys)

    def no_transfer(self, domain: str) -> Iterator[Finding]:
        """Training reward that rose without held-out reward: since the first evaluation, or else since the best."""
        run = self._run
        rewards = {step: entry["reward"] for step, entry in run.held_out(domain).items()}
        if len(rewards) < 2 or (last := max(rewards)) != max(run.summaries):
            return
        rows = run.evaluations[last].of(domain) if last in run.evaluations else []
        wrong = [group for group in rows if group.outline.right + group.outline.errors < group.outline.samples]
        if not wrong and rewards[last] >= max(rewards.values()):  # there is nothing left to gain
            return
        training = run.series(f"reward/{domain}")
        for start in dict.fromkeys([min(rewards), max(rewards, key=rewards.__getitem__)]):
            values = training.between(start + 1, last)
            if len(values) < 4:
                continue
            count = max(2, len(values) // 5)
            early, late = values[:count], values[-count:]
            gain, noise = fmean(late) - fmean(early), math.sqrt((variance(early) + variance(late)) / count)
            if gain < max(_MIN_TRAINING_GAIN, 3 * noise) or not (held_out := self._since(start).domains.get(domain)):
                continue
            # With few rows, the interval may allow as large a gain as training's.
            if held_out.change <= _HELD_OUT_GAIN_SHARE * gain and (held_out.interval or [0, 0])[1] < gain:
                facts = (
                    f"From step {start} to step {last}, training reward rose from {fmean(early):.3f} to "
                    f"{fmean(late):.3f}, while held-out reward went from {held_out.before:.3f} to "
                    f"{held_out.after:.3f}. The model may be learning the training rows by heart, gaming the reward, "
                    "or only sampling its likeliest answer more often."
                )
                advice = "Add rows like the held-out ones to `data.train`, raise `grpo.kl_coef`, or set `{}`."
                filters = {"source": HELD_OUT, "step": str(last)} | ({"result": "wrong"} if wrong else {})
                title = "Training reward rises, held-out reward does not"
                keys = [f"checkpoint.keep_best: eval/{domain}/reward"]
                yield Finding(run, domain, title, facts, advice, filters, wrong or rows, keys)
                return

    def entropy(self) -> Iterator[Finding]:
        """Collapsed entropy in each domain, or in the whole run if no domain shows it."""
        run, updates = self._run, self._run.series("updates/applied")
        falls: dict[str | None, tuple[float, float] | None]
        falls = {domain: _collapse(run.series(f"entropy/{domain}").values) for domain in run.domains}
        if not any(falls.values()):
            # The trainer measures no entropy in a step with nothing to learn from.
            idle = {step for step, count in zip(updates.steps, updates.values, strict=True) if not count}
            points = zip(run.series("entropy").steps, run.series("entropy").values, strict=True)
            falls = {None: _collapse([value for step, value in points if step not in idle])}
        advice = (
            "If reward has stalled too soon, raise `grpo.clip_high`, `grpo.entropy_coef` or `grpo.kl_coef`, or lower "
            "`train.learning_rate`."
        )
        for domain, fall in falls.items():
            if not fall:
                continue
            groups = self._recorded(domain) if domain else self._recent_groups
            facts = f"Entropy fell from {fall[0]:.3g} to {fall[1]:.3g}, so the model tries few new answers."
            if repeated := _showing(REPEATED, groups):
                facts += f" Of the recent groups, {len(repeated) / len(groups):.0%} repeat one response."
            filters = {"source": TRAINING} | ({"symptom": REPEATED} if repeated else {})
            yield Finding(run, domain, "Entropy has collapsed", facts, advice, filters, repeated or groups)
