"""What went wrong in a run, in plain sentences, each with samples that show it and the keys to change."""

from collections.abc import Sequence

from vlrl.report.diagnosis.collapse import collapse, fall_in_held_out, has_halved
from vlrl.report.diagnosis.finding import Finding
from vlrl.report.diagnosis.history import History
from vlrl.report.diagnosis.labels import suspect_labels
from vlrl.report.diagnosis.progress import entropy_collapses, held_out_fall, no_transfer, stall
from vlrl.report.diagnosis.rewards import no_signal, reward_errors, unrewarded_truths
from vlrl.report.diagnosis.truncation import truncation
from vlrl.report.reading import Run

__all__ = ["Finding", "clear_domains", "diagnose"]


def diagnose(run: Run) -> list[Finding]:
    """A cause hides its symptoms. After a collapse every group is all wrong, but the rows are not too hard."""
    histories = [History(run, domain) for domain in run.domains]
    errors = [reward_errors(history) for history in histories]

    misgraded = []
    graded = []
    for history in histories:
        finding = unrewarded_truths(history)
        if finding:
            misgraded.append(finding)
        else:
            graded.append(history)

    collapsed = collapse(graded)
    unexplained = graded
    if collapsed:
        unexplained = [each for each in graded if each.domain not in collapsed.domains and not has_halved(each)]

    findings = [*misgraded, collapsed, *errors]
    findings += map(truncation, unexplained)
    findings += _learning_faults(run, unexplained)
    # A model that training has damaged is firmly wrong on many rows, so it is no judge of their labels.
    if not collapsed and not any(map(fall_in_held_out, graded)):
        findings += map(suspect_labels, unexplained)
    return [finding for finding in findings if finding]


def _learning_faults(run: Run, histories: Sequence[History]) -> list[Finding | None]:
    """Groups with equal rewards, or a stall, are named only in a domain where nothing else explains them."""
    falls = [no_transfer(history) or held_out_fall(history) for history in histories]
    causes = [*filter(None, falls), *entropy_collapses(run, histories)]
    explained = {finding.domain for finding in causes}
    symptoms = [no_signal(history) or stall(history) for history in histories if history.domain not in explained]
    return [*symptoms, *causes]


def clear_domains(run: Run, findings: Sequence[Finding]) -> list[str]:
    """The domains that no finding names. After a collapse, none can be called clear."""
    if any(finding.clouds_all_domains for finding in findings):
        return []
    flagged = {domain for finding in findings for domain in finding.domains}
    return [domain for domain in run.domains if domain not in flagged]
