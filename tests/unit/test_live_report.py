"""The report and the diagnosis while a run goes on."""

import logging
import os
import time

import psutil
import pytest

from tests.support.reports import evaluate, make_run
from tests.support.scored import group, outcome

PATIENCE_SECONDS = 60


@pytest.fixture(autouse=True)
def log_everything(caplog):
    caplog.set_level(logging.INFO, "vlrl")


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def page_says(folder, text):
    page = folder / "report.html"
    return page.exists() and text in page.read_text()


def diagnoses(caplog):
    return [message.split(",")[0] for message in caplog.messages if message.startswith("Diagnosis")]


def test_the_page_is_rewritten_and_the_diagnosis_is_printed_when_it_changes_and_at_the_end(tmp_path, caplog):
    with make_run(tmp_path, train={"steps": 9}) as records:
        for step, error in ((1, None), (2, None), (3, "boom")):
            records.step({"step": step}, [], {})
            records.evaluation(step, [group(outcome(0, error=error))], {}, 0)
            records.report.refresh(step)
            wait_until(lambda step=step: page_says(tmp_path, f"Still running at step {step} of 9"))
        wait_until(lambda: len(diagnoses(caplog)) == 2)
    assert diagnoses(caplog) == ["Diagnosis at step 1: nothing stands out.", "Diagnosis at step 3", "Diagnosis"]
    assert "d: Reward errors" in caplog.messages[-1]
    assert page_says(tmp_path, "Trained to step 3")


def test_a_page_that_never_gets_written_holds_up_neither_training_nor_the_end(tmp_path):
    children_before = psutil.Process().children()
    with make_run(tmp_path) as records:
        evaluate(records, 0, [1, 0])
        os.mkfifo(tmp_path / "run.json")  # Reading it waits for a writer, as on a disk that has gone away.
        records.report.refresh(0)
        with (tmp_path / "run.json").open("w"):  # This opens once the report's process is reading.
            records.step({"step": 1}, [], {})
            records.report.refresh(1)
            assert not (tmp_path / "report.html").exists()
            (tmp_path / "run.json").unlink()
            records.report.finish(has_failed=False)
    assert page_says(tmp_path, "Trained to step 1")
    assert psutil.Process().children() == children_before


def test_a_page_that_cannot_be_written_is_a_warning(tmp_path, caplog):
    with make_run(tmp_path) as records:
        (tmp_path / "metrics.jsonl").write_text("{oops\n")
        records.report.refresh(0)
        wait_until(lambda: caplog.messages)
    assert "could not write the report" in caplog.messages[0]
    assert "metrics.jsonl line 1 is damaged" in caplog.messages[0]


def test_a_run_that_failed_does_not_say_that_nothing_stands_out(tmp_path, caplog):
    with pytest.raises(MemoryError), make_run(tmp_path) as records:
        evaluate(records, 0, [1, 0])
        raise MemoryError
    assert diagnoses(caplog) == []
