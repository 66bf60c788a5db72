"""The warning for a domain whose groups all have equal rewards."""

from tests.support.scored import group, outcome
from vlrl.monitoring.no_signal import NoSignalWatch


def test_a_stuck_domain_is_shown_once_and_a_lively_one_never(caplog):
    wrong = outcome(0, response="It is \x1b[31mfive", answer="five")
    stuck = [group(wrong, wrong, domain="stuck", ground_truth="5 cm")] * 4
    lively = [group(wrong, wrong, domain="lively")] * 4 + [group(wrong, outcome(1), domain="lively")]
    watch = NoSignalWatch()
    for step in range(1, 7):
        watch.observe(stuck + lively)
        assert len(caplog.messages) == (step >= 3)
    (message,) = caplog.messages
    assert all(text in message for text in ("domain stuck", r"It is \x1b[31mfive", "answer: 'five'", "'5 cm'"))
