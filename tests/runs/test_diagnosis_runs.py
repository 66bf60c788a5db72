"""The diagnosis of real runs of the quick start's model: healthy ones, and ones broken in one known way each."""

import csv
import logging
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import vlrl
from tests.support.commands import read_metrics, read_summary
from vlrl.monitoring.live_report import LiveReport
from vlrl.report.diagnosis import diagnose
from vlrl.report.reading import Run

ROWS = 200
CHANGED_ROWS = 10
ANSWER_TOKENS = 5  # The quick start's model answers a sum in this many tokens, and then ends its turn.
SMALL = ["rollout.prompts_per_step=8", "train.steps=3"]
REWARDS = """
def never(sample):
    return 0.0
"""


def one_domain_config(demo_config, folder, domain="counting"):
    config = yaml.safe_load(demo_config.read_text())
    scenes = demo_config.parent / "scenes"
    config["output_dir"] = str(folder / "run")
    config["domains"] = {domain: config["domains"][domain] | {"probability": 1}}
    config["data"]["train"] = [str(scenes / f"{domain}-train.parquet")]
    config["data"]["eval"] = [str(scenes / f"{domain}-test.parquet")]
    config["tracking"] = {"tensorboard": False}
    return config


@pytest.fixture
def train(demo_config, tmp_path):
    return lambda *overrides, **options: vlrl.train(one_domain_config(demo_config, tmp_path, **options), overrides)


def titles(run_dir):
    return [finding.title for finding in diagnose(Run(run_dir))]


def test_a_short_healthy_run_has_no_finding_and_says_so(train, caplog):
    with caplog.at_level(logging.INFO, "vlrl"):
        run = train("rollout.prompts_per_step=8", "train.steps=12")
    assert titles(run) == []
    assert "Diagnosis: nothing stands out." in caplog.messages


def test_the_report_is_asked_for_after_each_evaluation_but_the_last(train, monkeypatch):
    steps = []
    monkeypatch.setattr(LiveReport, "refresh", lambda _, step: steps.append(step))
    train(*SMALL, "eval.every_steps=2", "domains.counting.rewards=[format]")
    assert steps == [0, 2]


def test_a_limit_that_cuts_only_the_end_of_turn_token_is_no_finding(train):
    run = train(*SMALL, f"rollout.max_completion_tokens={ANSWER_TOKENS}", domain="math")
    assert read_summary(run, 3)["domains"]["math"]["truncation_rate"] == 1
    assert titles(run) == []


def test_a_limit_that_cuts_the_answer_is_the_one_finding(train):
    run = train(*SMALL, f"rollout.max_completion_tokens={ANSWER_TOKENS - 2}", domain="math")  # within its box
    assert titles(run) == ["Truncated answers"]


def test_a_reward_that_gives_0_to_right_answers_is_the_one_finding(train, tmp_path, caplog):
    (tmp_path / "rewards.py").write_text(REWARDS)
    run = train(*SMALL, f"domains.counting.rewards=[{tmp_path}/rewards.py:never]")
    assert titles(run) == ["Answers equal to the truth scored 0"]
    assert "counting: Answers equal to the truth scored 0" in caplog.messages[-1]


@pytest.mark.slow
def test_a_rate_too_low_to_learn_is_a_stall(train):
    run = train("rollout.prompts_per_step=2", "train.steps=100", "train.learning_rate=1e-9")
    assert titles(run) == ["Learning has stalled"]


@pytest.fixture(scope="module")
def healthy_run(demo_config, tmp_path_factory):
    config = one_domain_config(demo_config, tmp_path_factory.mktemp("healthy"))
    return vlrl.train(config, ["train.steps=150", "eval.every_steps=25"])


@pytest.mark.slow
def test_a_run_that_learns_its_task_has_no_finding(healthy_run):
    assert read_metrics(healthy_run)[-1]["groups/equal_share"] > 0.75  # which is no fault, once all are right
    assert titles(healthy_run) == []
    assert not (healthy_run / "suspect-labels.csv").exists()


@pytest.mark.slow
def test_a_rate_too_high_is_a_collapse_that_offers_no_ruined_checkpoint(train, healthy_run):
    saving = ["eval.every_steps=10", "checkpoint.every_steps=1", "checkpoint.keep=10", "checkpoint.optimizer=false"]
    rate = ["train.learning_rate=0.01", "train.warmup_steps=0", "train.schedule=constant"]
    run = train(f"model.path={healthy_run / 'model'}", "train.steps=10", *rate, *saving)
    assert read_metrics(run)[1]["reward/counting"] < 0.5  # The first update has already ruined the model.
    (finding,) = diagnose(Run(run))
    assert finding.title == "The model collapsed at step 1"
    assert "Lower train.learning_rate, which is 0.01" in finding.as_text()
    assert "no checkpoint from then or before is kept" in finding.advice


def with_changed_labels(source, target, seed):
    """Write the first rows of a file with some labels changed, and return which."""
    chance = random.Random(seed)
    table = pq.read_table(source).slice(0, ROWS)
    rows = table.to_pylist()
    changed = chance.sample(range(ROWS), CHANGED_ROWS)
    for number in changed:
        label = rows[number]["reward_model"]
        label["ground_truth"] = chance.choice([count for count in "1234" if count != label["ground_truth"]])
    pq.write_table(pa.Table.from_pylist(rows, table.schema), target)
    return {(str(target), number) for number in changed}


@pytest.mark.slow
def test_most_changed_labels_are_found_and_few_others(train, demo_config, tmp_path):
    scenes = demo_config.parent / "scenes"
    changed = with_changed_labels(scenes / "counting-train.parquet", tmp_path / "train.parquet", seed=2)
    changed |= with_changed_labels(scenes / "counting-test.parquet", tmp_path / "test.parquet", seed=3)
    files = [f"data.train=[{tmp_path}/train.parquet]", f"data.eval=[{tmp_path}/test.parquet]"]
    run = train(*files, "train.steps=200")
    with (run / "suspect-labels.csv").open(encoding="utf-8-sig", newline="") as file:
        lines = list(csv.DictReader(file))
    suspects = {(line["file"], int(line["row"])) for line in lines}
    print(f"{len(suspects & changed)} of {len(changed)} changed labels found, and {len(suspects - changed)} others")
    assert len(suspects & changed) >= 0.7 * len(changed)
    assert len(suspects - changed) <= 2
    assert all((run / line["picture"]).is_file() for line in lines)
    assert titles(run) == ["Labels that are probably wrong"]
