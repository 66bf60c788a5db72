"""The diagnosis of made-up runs. tests/runs/test_diagnosis_runs.py has real ones."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest

from tests.support.reports import evaluate, make_run, page_data
from tests.support.scored import group, outcome
from vlrl.grading import final_answer
from vlrl.monitoring.metrics import step_metrics
from vlrl.report import write_report
from vlrl.report.diagnosis import diagnose
from vlrl.report.reading import Run
from vlrl.rollout.source import StepGroups
from vlrl.runs.migrations import FORMAT_VERSION

PICTURE = np.zeros((8, 8, 3), np.uint8)


@pytest.fixture
def records(tmp_path):
    return make_run(tmp_path, train={"learning_rate": 3e-3})


def titles(folder):
    return [finding.title for finding in diagnose(Run(folder))]


def write_metrics(folder, rewards, **others):
    lines = [{"step": step, "reward/d": reward, **others} for step, reward in enumerate(rewards, 1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def write_checkpoints(folder, *steps):
    (folder / "run.json").write_text(json.dumps({"format_version": FORMAT_VERSION, "kind": "train", "id": "x"}))
    for step in steps:
        checkpoint = folder / f"checkpoints/step-{step:06d}"
        checkpoint.mkdir(parents=True)
        state = {"format_version": FORMAT_VERSION, "step": step, "run_id": "x", "settings": {}}
        (checkpoint / "state.json").write_text(json.dumps(state))


def first_right(count, rows=100):
    return [row < count for row in range(rows)]


def answering(answer, reward, **fields):
    return outcome(reward, **{"response": f"<answer>{answer}</answer>", "answer": answer, **fields})


@pytest.fixture
def collapsed(tmp_path, records):
    """The update of step 33 ruins the model, whose groups are then all wrong."""
    for step, right in ((0, 20), (25, 75), (50, 0)):
        evaluate(records, step, first_right(right))
    records.step({"step": 50}, [group(outcome(0), outcome(0))], {})
    write_metrics(tmp_path, [*np.linspace(0.2, 0.75, 20), *[0.75] * 13, *[0] * 17], **{"groups/equal_share": 1})
    return tmp_path


def test_a_collapse_names_its_step_the_last_good_checkpoint_and_the_rate(collapsed):
    write_checkpoints(collapsed, 20, 30, 40, 50)
    (finding,) = diagnose(Run(collapsed))
    assert finding.title == "The model collapsed at step 33"
    assert finding.facts == "The held-out reward of d fell from 0.750 to 0.000."
    assert "Lower train.learning_rate, which is 0.003" in finding.as_text()
    assert f"The last good checkpoint is {collapsed}/checkpoints/step-000030, of step 30" in finding.as_text()


def test_a_collapse_says_so_when_no_good_checkpoint_is_left(collapsed):
    write_checkpoints(collapsed, 40, 50)
    (finding,) = diagnose(Run(collapsed))
    assert "The last good step was 32, and no checkpoint from then or before is kept" in finding.advice


def test_a_collapse_is_found_with_no_evaluation(tmp_path, records):
    write_metrics(tmp_path, [0.7, 0.8] * 10 + [0, 0.05] * 10)
    assert titles(tmp_path) == ["The model collapsed at step 20"]


def test_a_dip_that_the_run_recovered_from_is_no_collapse(tmp_path, records):
    write_metrics(tmp_path, [0.75] * 10 + [0] * 10 + [0.75] * 10)
    assert titles(tmp_path) == []


@pytest.mark.parametrize("seed", range(20))
def test_a_noisy_reward_is_no_collapse(tmp_path, records, seed):
    write_metrics(tmp_path, (np.random.default_rng(seed).binomial(4, 0.3, 80) / 4).tolist())
    assert titles(tmp_path) == []


def test_a_reward_that_grows_stricter_on_the_same_answers_is_no_collapse(tmp_path, records):
    for step, reward in ((0, 0.9), (20, 0.2)):
        records.evaluation(step, [group(outcome(reward, correct=row < 30), row=row) for row in range(50)], {}, 0)
    write_metrics(tmp_path, [0.9] * 10 + [0.2] * 10)
    assert titles(tmp_path) == []


def test_rewards_that_fail_are_no_collapse(tmp_path, records):
    evaluate(records, 0, first_right(75))
    failed = outcome(0, error="the judge is down", masked=True)
    records.evaluation(9, [group(failed if row else outcome(1), row=row) for row in range(100)], {}, 0)
    assert titles(tmp_path) == ["Reward errors"]


def test_a_domain_that_is_not_trained_can_be_forgotten(tmp_path, records):
    evaluate(records, 0, first_right(75))
    evaluate(records, 9, first_right(10))
    assert titles(tmp_path) == ["Held-out reward has fallen"]


@pytest.mark.parametrize(
    ("response", "is_found"),
    [
        ("<think>two</think><answer>2</answer>", False),
        (r"So it is \boxed{2}", False),
        ("2", False),
        ("<think>two</think><answer>2", True),
        (r"<think>Perhaps \boxed{2}, but", True),
        ("There are 2 on the left, and", True),
    ],
)
def test_a_wrong_answer_at_the_length_limit_is_cut_off_only_if_it_is_not_whole(tmp_path, records, response, is_found):
    scored = outcome(0, response=response, answer=final_answer(response))
    records.evaluation(0, [group(scored, truncated=1, ground_truth="3")], {}, 0)
    assert titles(tmp_path) == (["Truncated answers"] if is_found else [])


@pytest.mark.parametrize(
    ("equal", "other", "expected"),
    [
        (answering("3", 0), answering("4", 0), ["Answers equal to the truth scored 0"]),
        (answering("3.0", 0.1), answering("4", 0.1), ["Answers equal to the truth scored 0.1"]),  # paid for the format
        (answering("3", 0), answering("4", 1), ["Answers equal to the truth scored 0"]),  # the wrong way round
        (answering("3", 0, correct=True), answering("4", 0), ["Answers equal to the truth scored 0"]),
        (answering("3", 0.5), answering("4", 0), []),  # a reward that peaks below 1
        (answering("3", 0), answering("4", -1), []),  # a reward that only punishes
        (answering("3", 1), answering("three", 1), []),
        (answering("3", 0, correct=None), answering("4", 0, correct=None), []),
    ],
)
def test_answers_equal_to_the_truth_must_earn_more_than_others(tmp_path, records, equal, other, expected):
    records.evaluation(0, [group(other, equal, row=row, ground_truth="3") for row in range(5)], {}, 0)
    assert titles(tmp_path) == expected


def test_an_episode_that_its_environment_ended_was_not_cut_off(tmp_path, records):
    scored = group(outcome(0, response="left"), truncated=1)
    episode = replace(scored.completions[0], ending="max_turns")
    records.evaluation(0, [replace(scored, completions=(episode,))], {}, 0)
    assert titles(tmp_path) == []


def test_a_few_right_answers_in_the_wrong_format_are_no_finding(tmp_path, records):
    outcomes = answering("3", 1), answering("3", 0), answering("4", 0)
    records.evaluation(0, [group(*outcomes, row=row, ground_truth="3") for row in range(5)], {}, 0)
    assert titles(tmp_path) == []


def test_a_domain_that_is_flat_for_250_steps_has_stalled(tmp_path, records):
    evaluate(records, 0, first_right(20))
    for step in range(50, 301, 50):
        evaluate(records, step, np.roll(first_right(60), step // 50))
    write_metrics(tmp_path, [0.6] * 300)
    (finding,) = diagnose(Run(tmp_path))
    assert finding.title == "Learning has stalled"
    assert "has not risen for 250 steps" in finding.facts
    assert sorted(group.outline.row for group in finding.evidence) == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("right_rows", [[20, 95, 95, 95], [20, 30, 40, 50], [20, 40, 60, 60]])
def test_a_domain_that_is_solved_or_rose_lately_has_not_stalled(tmp_path, records, right_rows):
    for step, right in zip(range(0, 301, 100), right_rows, strict=True):
        evaluate(records, step, first_right(right))
    write_metrics(tmp_path, [0.5] * 300)
    assert titles(tmp_path) == []


def test_groups_that_are_equal_because_nothing_grades_them_say_so(tmp_path, records):
    ungraded = outcome(1, correct=None)
    records.step({"step": 1, "reward/d": 1}, [group(ungraded, ungraded)], {})
    (finding,) = diagnose(Run(tmp_path))
    assert "No reward in domains.d.rewards grades these answers" in finding.as_text()


def test_entropy_that_falls_in_supervised_training_is_no_finding(tmp_path, records):
    for step in range(1, 11):
        records.step({"step": step, "entropy": 0.5**step}, [], {})
    assert titles(tmp_path) == []


def evaluate_answers(records, answers_by_row, labels=None, **fields):
    """Forty rows with four samples each, which are right but for those given."""
    groups = []
    for row in range(40):
        label = (labels or {}).get(row, "3")
        outcomes = [answering(answer, float(answer == label)) for answer in answers_by_row.get(row, [label] * 4)]
        groups.append(group(*outcomes, row=row, ground_truth=label, images=(PICTURE,), **fields))
    records.evaluation(0, groups, {}, 0)


def review_lines(folder):
    with (folder / "suspect-labels.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_row_with_one_steady_other_answer_is_written_for_review_and_shown_with_its_picture(tmp_path, records):
    evaluate_answers(records, {7: "4444", 9: "2222", 11: "1245"})
    page = page_data(write_report(tmp_path))
    lines = review_lines(tmp_path)
    assert [(line["row"], line["label"], line["model_answer"]) for line in lines] == [("7", "3", "4"), ("9", "3", "2")]
    assert (tmp_path / lines[0]["picture"]).is_file()
    shown = [each for each in page["groups"] if "suspect label" in each["symptoms"]]
    assert [(each["row"], each["images"][0] in page["images"]) for each in shown] == [(7, True), (9, True)]


def test_a_model_that_often_wavers_casts_no_doubt_on_labels(tmp_path, records):
    evaluate_answers(records, {7: "4444", 1: "3344", 2: "3442", 3: "3224"})
    assert titles(tmp_path) == []


def test_a_label_that_the_model_never_gives_is_its_blind_spot(tmp_path, records):
    evaluate_answers(records, dict.fromkeys(range(3), "8888"), labels=dict.fromkeys(range(3), "9"))
    assert titles(tmp_path) == []


def test_text_from_the_data_stays_text_in_the_review_file(tmp_path, records):
    evaluate_answers(records, {7: ["=1+1"] * 4, 8: ["1/2"] * 4}, labels={7: "@SUM(A1)", 8: "-3"}, file="+rows.csv")
    write_report(tmp_path)
    cells = [(line["file"], line["label"], line["model_answer"]) for line in review_lines(tmp_path)]
    assert cells == [("'+rows.csv", "'@SUM(A1)", "'=1+1"), ("'+rows.csv", "'-3", "'1/2")]


def test_a_review_file_with_the_users_own_column_is_not_replaced(tmp_path, records):
    evaluate_answers(records, {7: "4444"})
    (tmp_path / "suspect-labels.csv").write_text("row,my verdict\n7,fine\n")
    write_report(tmp_path)
    assert review_lines(tmp_path) == [{"row": "7", "my verdict": "fine"}]


def test_text_from_a_reward_cannot_drive_the_terminal(tmp_path, records):
    records.evaluation(0, [group(outcome(0, error="\x1b[2Jgone"))], {}, 0)
    (finding,) = diagnose(Run(tmp_path))
    assert r"\x1b[2Jgone" in finding.as_text()


@pytest.mark.parametrize(
    ("training", "held_out", "flagged"),
    [
        (np.linspace(0.2, 0.9, 20), [50, 50], True),
        (np.linspace(0.2, 0.9, 20), [30, 80], False),
        (np.linspace(0.2, 0.9, 20), [30, 100, 100], False),  # it cannot rise further
        (np.linspace(0.2, 0.9, 20), [30, 80, 60], True),  # it falls from its peak
        (np.tile([0.2, 0.8], 10), [50, 50], False),
    ],
)
def test_training_reward_that_held_out_reward_does_not_follow(tmp_path, training, held_out, flagged):
    with make_run(tmp_path) as records:
        for step, reward in enumerate(training, 1):
            records.step({"step": step, "reward/d": reward}, [], {})
        for step, right in zip(range(0, 21, 20 // (len(held_out) - 1)), held_out, strict=True):
            evaluate(records, step, [row < right for row in range(100)])
    assert [finding.title for finding in diagnose(Run(tmp_path))] == [
        "Training reward rises, held-out reward does not"
    ] * flagged


def test_entropy_is_judged_by_domain(tmp_path):
    with make_run(tmp_path) as records:
        for step in range(1, 11):
            groups = [group(outcome(0), outcome(1), domain=domain) for domain in ("narrow", "varied")]
            for scored, surprisal in zip(groups, (1 / step**2, 2), strict=True):
                for completion in scored.completions:
                    completion.logprobs[:] = -surprisal
            trained = {"entropy": 1, "tokens/trained": 1, "time/update": 1}
            records.step(
                step_metrics(step, StepGroups(groups, groups, {}), trained, {"generate": 1, "step": 1}), groups, {}
            )
    (finding,) = diagnose(Run(tmp_path))
    assert finding.domain == "narrow"
    assert finding.facts.startswith("Entropy fell from 0.625 to 0.0112")


@pytest.mark.parametrize("held_out", [False, True])
@pytest.mark.parametrize(
    ("truncated", "finished", "is_found"),
    [
        ([1, 1, 1, 0], [], False),  # a limit that is tight on purpose
        ([1, 0, 0], [], False),  # the same, while the model still guesses
        ([1, 0], [1, 0], False),
        ([0, 0, 0, 0], [], True),
        ([0, 0], [0, 0], True),
        ([1, 0], [1, 1], True),
    ],
)
def test_truncation_is_a_finding_only_where_it_may_cost_reward(tmp_path, held_out, truncated, finished, is_found):
    groups = [group(*map(outcome, truncated + finished), truncated=len(truncated))]
    with make_run(tmp_path) as records:
        if held_out:
            records.evaluation(0, groups, {}, 0)
        else:
            records.step({"step": 1, "reward/d": 0.5}, groups, {})
    assert ("Truncated answers" in [finding.title for finding in diagnose(Run(tmp_path))]) == is_found


def test_a_run_that_records_no_groups_is_diagnosed_from_its_metrics(tmp_path):
    with make_run(tmp_path) as records:
        for step in range(1, 11):
            metrics = {"reward/d": 0, "groups/equal_share": 1, "length/truncated_share": 0.5, "error_rate/d": 0.1}
            idle = {"entropy": 0.7 * (step < 6), "updates/applied": int(step < 6)}  # which is no collapse
            records.step({"step": step, **metrics, **idle}, [], {})
    titles = [finding.title for finding in diagnose(Run(tmp_path))]
    assert titles == ["Reward errors", "Truncated answers", "No signal: groups have equal rewards"]
    assert (tmp_path / "report.html").read_text().count("No such sample was recorded") == 3
