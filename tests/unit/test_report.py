"""What a run records for its report, and what the page holds. tests/runs/test_report_page.py opens it."""

import json
import os
import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from tests.support.commands import read_lines
from tests.support.reports import CAT, evaluate, make_run, page_data
from tests.support.scored import group, make_config, outcome
from vlrl import UserError
from vlrl.cli import main
from vlrl.evaluation.summaries import sample_records
from vlrl.monitoring.records import Records
from vlrl.report import write_report
from vlrl.report.comparison import comparisons
from vlrl.report.groups import shown_group
from vlrl.report.outlines import result
from vlrl.report.overview import ending
from vlrl.report.reading import Run


@pytest.mark.parametrize(
    ("scored", "expected"),
    [
        (outcome(1), "right"),
        (outcome(0.9), "wrong"),
        (outcome(1, correct=None), "ungraded"),
        (outcome(0, error="timed out", true_boxes=(CAT,)), "error"),
    ],
)
def test_a_record_is_right_wrong_ungraded_or_an_error(scored, expected):
    (record,) = sample_records(group(scored), [])
    assert result(record) == expected


def test_groups_with_errors_are_recorded_first_even_if_dynamic_sampling_dropped_them(tmp_path):
    failed = outcome(0, error="boom")
    kept = [group(outcome(1), failed if row == 7 else outcome(0), row=row, domain="ab"[row == 5]) for row in range(8)]
    dropped = [group(outcome(0), outcome(0), row=8), group(failed, failed, row=9)]
    records = Records(make_config(tracking={"rollout_groups_per_step": 4}), tmp_path)
    records.step({"step": 1}, kept, {(7, 0): 0.5}, [*dropped, *kept])
    lines = read_lines(tmp_path / "rollouts/step-000001.jsonl")[::2]
    assert [(line["row"], line["advantage"]) for line in lines] == [(7, 0.5), (9, None), (0, None), (5, None)]


def test_rows_pair_up_across_moved_files_but_not_across_data_sets(tmp_path):
    def rows(file, reward, truth="yes"):
        return [group(outcome(reward), file=file, row=row, ground_truth=truth if row else "no") for row in range(3)]

    evaluations = {
        "first": [*rows("/old/x/test.csv", 0), *rows("/old/y/test.csv", 1)],
        "moved": [*rows("/new/y/test.csv", 1)[:2], *rows("/new/x/test.csv", 0)],
        "other": rows("/elsewhere/test.csv", 1, truth="maybe"),
    }
    for name, groups in evaluations.items():
        domains = {"d": {"rewards": ["math" if name == "moved" else "format"]}}
        with make_run(tmp_path / name, name=name, domains=domains) as records:
            records.evaluation(0, groups, {}, 0)
    moved, other = comparisons([Run(tmp_path / name) for name in evaluations])
    assert (moved.overall.rows, moved.overall.interval, moved.changed_rewards) == (5, [0, 0], ["d"])
    assert not other.pairs


def test_a_run_without_a_status_has_finished_only_if_its_model_is_there(tmp_path):
    with make_run(tmp_path, train={"steps": 2}) as records:
        records.step({"step": 1}, [], {})
    (tmp_path / "status.json").unlink()
    assert ending(Run(tmp_path)).heading == "Unfinished at step 1 of 2"
    (tmp_path / "model").mkdir()  # of a shorter run, which this one continues
    assert ending(Run(tmp_path)).heading == "Unfinished at step 1 of 2"
    records.step({"step": 2}, [], {})
    assert ending(Run(tmp_path)).heading == "Trained to step 2"


def test_the_command_compares_runs_and_overwrites_only_pages(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        with make_run(tmp_path / name / "run") as records:
            evaluate(records, 0, [1, 0])
    before = (tmp_path / "a/run/report.html").read_bytes()
    assert main(["report", "a/run", "b/run"]) == main(["report", "a/run", "a/run", "--output", "new/same.html"]) == 0
    assert capsys.readouterr().out == "comparison.html\nnew/same.html\n"
    assert {shown["run"] for shown in page_data(tmp_path / "comparison.html")["groups"]} == {"a/run", "b/run"}
    assert (tmp_path / "a/run/report.html").read_bytes() == before
    for output, message in (
        ("b", "is a folder"),
        ("a/run/config.yaml", "end its name in .html"),
        ("comparison.html/x.html", "cannot"),
    ):
        assert main(["report", "a/run", "--output", output]) == 2
        assert message in capsys.readouterr().err


def test_a_large_group_keeps_its_rare_results_and_the_ends_of_its_texts():
    outcomes = [*[outcome(0)] * 60, outcome(1, response="start" + "x" * 9000 + "answer"), outcome(0, error="boom")]
    shown = shown_group(sample_records(group(*outcomes), []))
    assert [each["result"] for each in shown["completions"]] == ["wrong"] * 14 + ["right", "error"]
    assert re.fullmatch(r"startx+\n\[… 5,011 characters left out …\]\nx+answer", shown["completions"][-2]["response"])
    assert shown["completion_count"] == 62


def test_a_long_run_fits_the_budget_and_keeps_errors_and_pairs(tmp_path):
    # Markup grows sixfold when it is escaped, and noise makes the largest pictures.
    long = outcome(0, response="<think>" * 100 + "reasoning " * 800)
    noise = np.random.default_rng(0).integers(0, 256, (48, 384, 384, 3), np.uint8)
    rows = [{"domain": "abc"[row % 3], "row": row, "images": (pixels,)} for row, pixels in enumerate(noise)]
    records = Records(make_config(), tmp_path)
    for step in (0, 500):
        records.evaluation(step, [group(long, **row) for row in rows], {}, 0)
    for step, last in ((1, long), (333, outcome(0, error="boom"))):
        groups = [*(group(*[long] * 8, **row) for row in rows[:15]), group(*[long] * 7, last, **rows[15])]
        records.step({"step": step}, groups, {})
    for step in {*range(2, 501)} - {333}:
        os.link(tmp_path / "rollouts/step-000001.jsonl", tmp_path / f"rollouts/step-{step:06d}.jsonl")
    lines = (json.dumps({"step": step, "reward/errors": int(step == 333)}) + "\n" for step in range(1, 501))
    (tmp_path / "metrics.jsonl").write_text("".join(lines))

    tracemalloc.start()
    path = write_report(tmp_path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    groups, pairs = (page_data(path)[key] for key in ("groups", "pairs"))
    training = [shown for shown in groups if shown["source"] == "training"]
    steps = sorted({shown["step"] for shown in training})
    assert 10e6 < path.stat().st_size < 15e6
    assert peak_bytes < 150e6  # the rollouts are 570 MB
    assert (steps[0], steps[-1]) == (1, 500)
    assert max(np.diff(steps)) <= 32
    assert (
        {shown["domain"] for shown in training} == {groups[pair["groups"][0]]["domain"] for pair in pairs} == set("abc")
    )
    assert [shown["step"] for shown in training if shown["completions"][-1]["result"] == "error"] == [333]
    assert f"{len(training)} training groups from {len(steps)} of 500 recorded" in path.read_text()


def test_the_command_works_while_a_run_writes_and_imports_no_torch(tmp_path):
    folder = tmp_path
    with make_run(folder) as records:
        evaluate(records, 0, [1])
        records.step({"step": 12}, [group(outcome(1), images=(np.zeros((8, 8, 3), np.uint8),))], {})
    for path in [folder / "status.json", *folder.glob("images/*")]:
        path.unlink()
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 13, "kl": 0.')
    (folder / "eval/.step-000013.partial").mkdir()
    (folder / "rollouts/.step-000013.jsonl.1.partial").write_text('{"sam')
    code = "import sys, vlrl.cli; status = vlrl.cli.main(); assert 'torch' not in sys.modules; sys.exit(status)"
    done = subprocess.run([sys.executable, "-c", code, "report", folder], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, f"{folder / 'report.html'}\n"), done.stderr
    assert "Unfinished at step 12" in (folder / "report.html").read_text()
    assert len(page_data(folder / "report.html")["groups"]) == 2


def test_an_evaluation_shows_its_numbers_and_all_rows_that_fit(tmp_path):
    groups = [group(outcome(1), outcome(0, error="boom" if row == 99 else None), row=row) for row in range(100)]
    with Records(make_config(), tmp_path) as records:
        records.evaluation(0, groups, {"temperature": 0.7}, 4)
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("pass@2 1.000", "skipped rows: 4", "temperature: 0.7", "100 of 100 held-out"))
    assert {shown["row"] for shown in page_data(tmp_path / "report.html")["groups"]} == set(range(100))


def test_other_folders_and_damaged_files_are_named(tmp_path, capsys):
    assert (main(["report", str(tmp_path)]), list(tmp_path.iterdir())) == (2, [])
    assert f"{tmp_path} holds no run or evaluation" in capsys.readouterr().err
    for line, message in (("{oops", "is damaged"), ('{"loss": 1}', "was not written by vlrl")):
        (tmp_path / "metrics.jsonl").write_text(f'{{"step": 1}}\n{line}\n')
        with pytest.raises(UserError, match=f"metrics.jsonl line 2 {message}"):
            write_report(tmp_path)
