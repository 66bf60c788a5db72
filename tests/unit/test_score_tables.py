"""The table of several models' scores, in each of its forms."""

import csv
import logging
import re

import pytest
from markdown_it import MarkdownIt

from tests.support.scored import group, outcome
from vlrl.cli import main
from vlrl.evaluation.summaries import write_evaluation

HOSTILE = r"=SUM(A1)|*x*_<b>&\input{f}%$#"


def evaluated(folder, rewards, blind=(), domain="d", **settings):
    groups = [group(outcome(reward), row=row, domain=domain, tag=domain) for row, reward in enumerate(rewards)]
    blind_groups = [group(outcome(reward), slot=row) for row, reward in enumerate(blind)]
    options = {"thumbnails": None, "settings": {"step": 7, **settings}, "skipped_rows": 0}
    write_evaluation(groups, folder / "eval/step-000000", blind_groups=blind_groups, **options)
    return folder


def table(path, *folders):
    assert main(["report", *map(str, folders), "--output", str(path)]) == 0
    return path.read_text("utf-8-sig")


def test_a_row_has_the_models_step_reward_interval_and_row_count(tmp_path):
    text = table(tmp_path / "t.md", evaluated(tmp_path / "a", [1, 0, 1, 1]), evaluated(tmp_path / "b", [0, 0, 0, 0]))
    assert text.splitlines() == [
        "| model | step | d |",
        "|---|---:|---:|",
        "| a | 7 | 0.750 ± 0.490 (n=4) |",
        "| b | 7 | 0.000 ± 0.000 (n=4) |",
    ]


def test_the_table_says_how_much_of_the_score_and_of_the_gain_survives_blind(tmp_path):
    base = evaluated(tmp_path / "base", [1, 0, 0, 0], blind=[1, 0, 0, 0])
    tuned = evaluated(tmp_path / "tuned", [1, 1, 1, 1], blind=[1, 1, 0, 0])
    first, second = csv.DictReader(table(tmp_path / "t.csv", base, tuned).splitlines())
    assert (first["d survives"], first["d gain survives"]) == ("1.0", "")
    assert float(second["d survives"]) == pytest.approx(0.5)
    assert float(second["d gain survives"]) == pytest.approx(1 / 3)


def test_names_stay_text_in_markdown(tmp_path):
    text = table(tmp_path / "t.md", evaluated(tmp_path / HOSTILE, [1, 0], domain=HOSTILE))
    tokens = MarkdownIt().enable("table").parse(text)
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for cell in cells for child in cell} == {"text"}
    assert ["".join(child.content for child in cell) for cell in cells][2:4] == [HOSTILE, HOSTILE]


@pytest.mark.parametrize("name", [HOSTILE, "+1", "@x", "1e-6", "2024-01-02", "TRUE"])
def test_names_stay_text_in_a_spreadsheet(tmp_path, name):
    header, row = csv.reader(table(tmp_path / "t.csv", evaluated(tmp_path / name, [1, 0], domain=name)).splitlines())
    assert header[2] == row[0] == f"'{name}"
    assert row[2] == "0.5"


def test_names_stay_text_in_latex(tmp_path):
    row = table(tmp_path / "t.tex", evaluated(tmp_path / HOSTILE, [1, 0])).splitlines()[4]
    name = row.partition(" & ")[0]
    assert r"\textbackslash{}input\{f\}\%\$\#" in name
    assert not re.search(r"(?<!\\)[&%$#_<>|]", name)


def test_models_that_were_evaluated_differently_get_a_warning(tmp_path, caplog):
    folders = [evaluated(tmp_path / name, [1], temperature=value) for name, value in (("a", 0), ("b", 1))]
    with caplog.at_level(logging.WARNING, "vlrl"):
        table(tmp_path / "t.md", *folders)
    assert "a and b were evaluated with different temperature" in caplog.text


def test_a_table_replaces_an_earlier_table_but_no_other_file(tmp_path):
    folder = evaluated(tmp_path / "a", [1, 0])
    assert table(tmp_path / "t.tex", folder) == table(tmp_path / "t.tex", folder)
    (tmp_path / "paper.tex").write_text(r"\documentclass{article}")
    assert main(["report", str(folder), "--output", str(tmp_path / "paper.tex")]) == 2
    assert (tmp_path / "paper.tex").read_text() == r"\documentclass{article}"
