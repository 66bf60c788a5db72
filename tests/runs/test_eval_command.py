"""`vlrl eval` as a team uses it: several models and files, an endpoint, shuffled images, and interruptions."""

import csv
import json
import shutil
import time
from pathlib import Path

import pytest
import yaml
from PIL import Image

import vlrl
from tests.support.commands import read_lines, read_summary
from tests.support.endpoint import chat_server, images_of, text_of
from tests.support.forks import forked_cli
from vlrl.cli import main
from vlrl.commands import evaluate_models

KEY = "sk-test-5f1c9a77"
COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255), "white": (255, 255, 255)}
REWARDS = """
import os, time, zlib

def varied(sample):
    with open("scored.txt", "a") as file:
        print(sample.row["id"], file=file)
    while sample.row["id"] == "sums-70" and os.path.exists("hold"):
        time.sleep(0.05)
    return zlib.crc32(sample.response.encode()) / 2**32

def sees_its_own_image(sample):
    return float(list(sample.images[0].getpixel((0, 0))) == sample.row["rgb"])
"""


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_sums(name, count):
    rows = [{"id": f"{name}-{n}", "question": f"{n} plus two?", "answer": str(n + 2)} for n in range(count)]
    write_rows(f"{name}.jsonl", rows)


def configure(**sections):
    config = {
        "output_dir": "scores",
        "data": {"eval": ["sums.jsonl", "colours.jsonl"], "workers": 1},
        "domains": {"all": {"rewards": ["text"], "workers": 0}},
        "rollout": {"max_completion_tokens": 4},
        "placement": {"device": "cpu"},
        "tracking": {"tensorboard": False},
    }
    Path("config.yaml").write_text(yaml.safe_dump(config | sections))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Six sums, and eight questions about four pictures of one colour each."""
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(REWARDS)
    write_sums("sums", 6)
    rows = []
    for name, rgb in COLOURS.items():
        Image.new("RGB", (90, 60), rgb).save(f"{name}.png")
        for question in ("Which colour?", "What colour is it?"):
            rows.append({"id": name, "question": question, "answer": name, "image": f"{name}.png", "rgb": rgb})
    write_rows("colours.jsonl", rows)
    configure()


def knows_everything(body):
    text = text_of(body)
    if "plus" in text:
        return str(int(text.split()[0]) + 2)
    names = {rgb: name for name, rgb in COLOURS.items()}
    return names[images_of(body)[0].getpixel((0, 0))]


def on_endpoint(server, *overrides):
    options = ["model.path=their-model", "rollout.engine=openai", f"rollout.server.url={server.url}"]
    return vlrl.evaluate("config.yaml", [*options, *overrides])


def samples():
    return read_lines("scores/eval/step-000000/samples.jsonl")


def test_two_checkpoints_and_a_base_give_one_table(tiny_vl, monkeypatch, capsys):
    configure(domains={"all": {"rewards": ["mine.py:varied"], "workers": 0}})
    shutil.copytree(tiny_vl, "base")
    training = ["model.path=base", "output_dir=run", "data.train=sums.jsonl", "eval.every_steps=0", "train.steps=2"]
    vlrl.train("config.yaml", [*training, "checkpoint.every_steps=1", "rollout.prompts_per_step=2"])
    checks = []
    usable_data = evaluate_models.usable_data
    monkeypatch.setattr(evaluate_models, "usable_data", lambda *given: checks.append(1) or usable_data(*given))

    command = ["eval", "config.yaml", "--models", "base", "run/checkpoints/step-*", "eval.max_completion_tokens=3"]
    assert main(command) == 0
    header, *lines = capsys.readouterr().out.splitlines()
    assert header.split() == ["model", "step", "all", "colours.jsonl", "sums.jsonl"]
    assert [line.split()[:2] for line in lines[:3]] == [
        ["base", "0"],
        ["run-step-000001", "1"],
        ["run-step-000002", "2"],
    ]
    assert f"Results: {Path('scores').absolute()}" in lines
    assert len(checks) == 1

    assert main(["report", "scores", "--output", "scores.csv"]) == main(["report", "scores"]) == 0
    *_, last = csv.DictReader(Path("scores.csv").read_text("utf-8-sig").splitlines())
    alone = vlrl.evaluate("config.yaml", ["model.path=run", "output_dir=alone", "eval.max_completion_tokens=3"])
    assert float(last["sums.jsonl"]) == alone["files"]["sums.jsonl"]["reward"]
    assert (last["sums.jsonl rows"], last["tokens"]) == ("6", str(alone["tokens"]))

    Path("scored.txt").unlink()
    assert main(command) == 0
    assert not Path("scored.txt").exists(), "finished models are not evaluated again"
    Path("mine.py").write_text(REWARDS + "# edited\n")
    assert main(command) == 0
    assert Path("scored.txt").exists(), "unless a reward has changed"


def test_a_mistyped_model_is_refused_before_any_is_evaluated(tiny_vl, capsys):
    assert main(["eval", "config.yaml", "--models", str(tiny_vl), "runs/*"]) == 2
    assert main(["eval", "config.yaml", "--models", str(tiny_vl), "absent"]) == 2
    assert "no folder matches runs/*" in capsys.readouterr().err
    assert not Path("scores").exists()


def test_a_killed_evaluation_generates_only_the_missing_rows_and_gives_the_same_results(tiny_vl):
    write_sums("sums", 80)
    configure(
        model={"path": str(tiny_vl)},
        domains={"all": {"rewards": ["mine.py:varied"], "workers": 1, "timeout_seconds": 600}},
        eval={"temperature": 1, "blind": True},
    )
    unbroken = vlrl.evaluate("config.yaml", ["output_dir=unbroken"])
    Path("hold").touch()
    with forked_cli(["eval", "config.yaml"], "stderr") as process:
        while not any(journal.read_text().count("\n") >= 10 for journal in Path("scores/eval").glob(".*/rows.jsonl")):
            assert process.is_alive()
            time.sleep(0.01)
        process.kill()
    (journal,) = Path("scores/eval").glob(".*/rows.jsonl")
    finished_rows = journal.read_text().count("\n")
    with journal.open("a") as file:
        file.write('{"seconds": 0.1, "row": [{"fi')  # as a kill may leave it
    Path("hold").unlink()
    Path("scored.txt").unlink()

    assert vlrl.evaluate("config.yaml") == unbroken
    assert samples() == read_lines("unbroken/eval/step-000000/samples.jsonl")
    scored_sums = {line for line in Path("scored.txt").read_text().split() if line.startswith("sums")}
    assert scored_sums == {f"sums-{row}" for row in range(finished_rows, 80)}
    assert [path.name for path in Path("scores/eval").iterdir()] == ["step-000000"]


def test_an_endpoint_gets_the_same_prompts_and_images_with_no_local_model(monkeypatch):
    monkeypatch.setenv("VLRL_SERVER_TOKEN", KEY)
    Path("system.txt").write_text("Be brief.")
    with chat_server(knows_everything) as server:
        options = ["data.system_prompt_file=system.txt", "data.max_pixels=1350", "rollout.server.concurrency=2"]
        summary = on_endpoint(server, *options)
    assert summary["domains"]["all"]["reward"] == 1
    assert (summary["rows"], summary["tokens"]) == (14, 70)
    assert {body["messages"][0]["content"] for body in server.requests} == {"Be brief."}
    assert {images_of(body)[0].size for body in server.requests if "colour" in text_of(body)} == {(45, 30)}
    assert server.keys == {f"Bearer {KEY}"}
    assert server.most_open <= 2


def test_a_refused_request_is_an_error_and_the_key_is_never_stored(monkeypatch):
    monkeypatch.setenv("VLRL_SERVER_TOKEN", KEY)
    with chat_server(lambda body: 400 if text_of(body).startswith("3") else knows_everything(body)) as server:
        summary = on_endpoint(server)
    assert summary["errors"] == 1
    assert [(sample["row"], sample["correct"]) for sample in samples() if sample["error"]] == [(3, False)]
    assert not [path for path in Path("scores").rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_an_endpoint_that_keeps_failing_stops_the_evaluation_and_it_resumes():
    one_at_a_time = "rollout.server.concurrency=1"
    with chat_server(lambda body: 503 if text_of(body).startswith("4") else knows_everything(body)) as server:
        with pytest.raises(vlrl.RunError, match=r"sums.jsonl row 4.*503"):
            on_endpoint(server, one_at_a_time)
        assert [text_of(body)[0] for body in server.requests].count("4") > 1, "the client retries"
        assert not Path("scores/eval/step-000000").exists()
        server.answer = knows_everything
        server.requests.clear()
        assert on_endpoint(server, one_at_a_time)["domains"]["all"]["reward"] == 1
    assert not [body for body in server.requests if text_of(body).startswith("0")]


def test_a_thought_that_the_endpoint_sends_apart_is_part_of_the_response():
    with chat_server(lambda _: {"role": "assistant", "content": "2", "reasoning_content": "hm"}) as server:
        on_endpoint(server, "data.eval=sums.jsonl")
    assert samples()[0]["response"] == "<think>hm</think>2"


@pytest.mark.parametrize(
    ("override", "message"),
    [("domains.all.rewards=[detection]", "model.box_frame"), ("domains.all.tools=[zoom]", "runs no tools")],
)
def test_what_an_endpoint_cannot_do_is_refused(override, message):
    with chat_server(knows_everything) as server, pytest.raises(vlrl.UserError, match=message):
        on_endpoint(server, override)


def test_an_endpoint_cannot_be_trained():
    options = ["model.path=theirs", "rollout.engine=openai", "rollout.server.url=http://127.0.0.1:1/v1"]
    with pytest.raises(vlrl.UserError, match="can only evaluate"):
        vlrl.train("config.yaml", [*options, "data.train=sums.jsonl"])


def test_shuffled_images_take_away_only_what_looking_earned():
    with chat_server(knows_everything) as server:
        summary = on_endpoint(server, "eval.blind=true")
    assert summary["files"]["colours.jsonl"]["blind_reward"] == 0
    assert "blind_reward" not in summary["files"]["sums.jsonl"]
    assert summary["domains"]["all"]["blind_reward"] == pytest.approx(6 / 14)
    assert "42.9% of the reward survives" in Path("scores/report.html").read_text()


def test_a_reward_still_sees_the_rows_own_image_in_the_blind_pass():
    with chat_server(knows_everything) as server:
        options = ["eval.blind=true", "data.eval=[colours.jsonl]", "domains.all.rewards=[mine.py:sees_its_own_image]"]
        assert on_endpoint(server, *options)["domains"]["all"]["blind_reward"] == 1


def test_rows_with_no_truth_get_predictions_with_their_ids():
    write_rows("hidden.jsonl", [{"id": 2**60 + n, "question": f"{n} plus two?", "log": "x" * 5000} for n in range(2)])
    Path("config.yaml").write_text("output_dir: scores\ndata: {eval: hidden.jsonl, workers: 1}")
    with chat_server(lambda body: f"So <answer>{knows_everything(body)}</answer>") as server:
        summary = on_endpoint(server)
    predictions = [(sample["columns"], sample["answer"]) for sample in samples()]
    assert predictions == [({"id": 2**60}, "2"), ({"id": 2**60 + 1}, "3")]
    assert summary["domains"]["all"]["reward"] is None


def test_scoring_needs_no_model_unless_a_reward_reads_boxes(capsys):
    write_rows("responses.jsonl", [{"file": "colours.jsonl", "row": 0, "response": "red"}])
    command = ["score", "config.yaml", "--responses", "responses.jsonl"]
    assert main(command) == 0
    assert read_summary("scores")["files"]["colours.jsonl"]["reward"] == 1 / 8
    assert main([*command, "domains.all.rewards=[point]"]) == 2
    assert "model.box_frame" in capsys.readouterr().err


def test_scoring_takes_rows_that_no_model_could_be_prompted_with():
    hinted = {"question": "<image 1> One plus two?", "hint": "Count on your fingers.", "answer": "3"}
    unpictured = [{"question": question, "answer": "4"} for question in ("<image>Two plus two?", "", "\x0crac{8}{2}?")]
    write_rows("sums.jsonl", [hinted, *unpictured])
    write_rows("responses.jsonl", [{"file": "sums.jsonl", "row": row, "response": "3"} for row in (0, 1)])
    assert main(["score", "config.yaml", "--responses", "responses.jsonl"]) == 0
    assert read_summary("scores")["files"]["sums.jsonl"]["reward"] == 0.25
    with chat_server(knows_everything) as server, pytest.raises(vlrl.UserError, match="hint is not shown"):
        on_endpoint(server)


def test_the_check_of_an_endpoints_config_needs_no_model_and_sends_nothing(capsys):
    with chat_server(knows_everything) as server:
        options = ["model.path=their-model", "rollout.engine=openai", f"rollout.server.url={server.url}"]
        assert main(["check", "config.yaml", *options, "--show", "7"]) == 0
    printed = capsys.readouterr().out
    assert "user: 0 plus two?" in printed
    assert "--- image: 90x60, seen at 90x60\n" in printed
    assert not server.requests


def test_a_runs_adapter_answers_as_its_merged_model_does_and_has_its_step(tiny_vl):
    training = ["data.train=[sums.jsonl]", "model.lora={}", "train.steps=2", "train.learning_rate=0.05"]
    training += ["rollout.prompts_per_step=2", "eval.every_steps=0", "train.compile=false", "output_dir=run"]
    rewards = ["domains.all.rewards=[mine.py:varied]", "eval.temperature=0"]
    vlrl.train("config.yaml", [f"model.path={tiny_vl}", *training, *rewards])
    assert main(["eval", "config.yaml", *rewards, "--models", str(tiny_vl), "run", "run/adapter"]) == 0
    base, merged, adapter = (
        [sample["response"] for sample in read_lines(f"scores/{name}/eval/step-000000/samples.jsonl")]
        for name in (tiny_vl.name, "run", "run-adapter")
    )
    assert adapter == merged != base
    assert read_summary("scores/run-adapter")["settings"]["step"] == 2
