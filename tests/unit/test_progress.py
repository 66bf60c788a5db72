"""What a run prints when its output goes to a file."""

import logging

from vlrl.monitoring.display import StepDisplay
from vlrl.system import progress


def test_each_step_is_one_plain_line(caplog, capsys):
    metrics = {"step": 4, "reward/math": 0.5, "length/mean": 12, "kl": 0.00125, "grad_norm": 1.5, "time/step": 2}
    with caplog.at_level(logging.INFO, "vlrl"):
        StepDisplay(["math", "undrawn"], finished_steps=3, total_steps=4).show(metrics)
    assert caplog.messages == ["step 4 of 4: math 0.50, length 12.0, KL 0.00125, gradient norm 1.5, 2.0 s, 00:00 left"]
    assert capsys.readouterr().err == ""


def test_long_work_logs_a_line_now_and_then_and_draws_no_bar(monkeypatch, caplog, capsys):
    seconds = iter(range(0, 100, 10))
    monkeypatch.setattr(progress, "monotonic", lambda: next(seconds))
    with caplog.at_level(logging.INFO, "vlrl"):
        assert list(progress.progress("eval", 5, "row", "abcde")) == list("abcde")
    assert caplog.messages == ["eval: 2 of 5 rows, 00:30 left", "eval: 4 of 5 rows, 00:10 left"]
    assert capsys.readouterr().err == ""
