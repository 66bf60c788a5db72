"""Whole runs in environments, by a model that is scripted to move at random."""

import json
import random
import subprocess
import time

import numpy as np
import pytest
import torch
import transformers

import vlrl
from tests.support import games, tools
from tests.support.commands import VLRL, read_lines, read_metrics, read_summary, read_weights, run_cli
from tests.support.engines import DEVICE, SHARED_DEVICE
from tests.support.recipes import environment as ray_environment
from tests.support.reports import page_data
from vlrl.commands.score import score
from vlrl.config import load_config
from vlrl.training.learner import Learner

GAMES = games.__file__


@pytest.fixture(scope="module")
def config(tiny_model):
    corridor = {"type": f"{GAMES}:Corridor", "workers": 1}
    return {
        "model": {"path": str(tiny_model("qwen2_5_vl", replies=games.MOVES))},
        "data": {"train": {"seeds": [0, 50]}, "eval": {"seeds": [50, 54]}, "workers": 1},
        "domains": {"walk": {"environment": corridor, "max_turns": 4, "rewards": ["environment"], "workers": 0}},
        "rollout": {"prompts_per_step": 2, "completions_per_prompt": 6, "max_completion_tokens": 300},
        "train": {"steps": 2, "learning_rate": 1e-3},
        "eval": {"temperature": 1, "completions_per_prompt": 8},
        "checkpoint": {"every_steps": 1},
        "tracking": {"tensorboard": False},
    }


def recording_groups(patch):
    """The list that gets each step's groups as they reach the learner."""
    steps = []
    plain = Learner.train

    def recording(learner, groups, step):
        steps.append(groups)
        return plain(learner, groups, step)

    patch.setattr(Learner, "train", recording)
    return steps


@pytest.fixture(scope="module")
def trained(config, tmp_path_factory):
    """The run's folder, and the groups of its first step."""
    with pytest.MonkeyPatch.context() as patch:
        steps = recording_groups(patch)
        return vlrl.train(config, [f"output_dir={tmp_path_factory.mktemp('trained')}"]), steps[0]


def evaluated(config, folder, environment, *overrides):
    walk = config["domains"]["walk"] | {"environment": {"workers": 1, **environment}}
    vlrl.evaluate(config | {"domains": {"walk": walk}}, [f"output_dir={folder}", *overrides])
    return read_lines(folder / "eval/step-000000/samples.jsonl")


def transcript(group, episode):
    """An episode as a chat with its images, rebuilt from the game's rules and the model's moves."""
    seed = group.prompt.columns["seed"]
    messages = [{"role": "user", "content": "<image>Walk."}]
    images = [games.picture(seed, 0)]
    position = 0
    for turn in episode.turns:
        position += turn.text == "right"
        messages.append({"role": "assistant", "content": turn.text})
        messages.append({"role": "user", "content": f"At {position}.<image>"})
        images.append(games.picture(seed, position))
    return messages[:-1], images[:-1]


def test_rewards_endings_and_successes_follow_the_game(trained):
    run, _ = trained
    lines = read_lines(run / "eval/step-000000/samples.jsonl")
    for line in lines:
        steps_right = sum(turn["text"] == "right" for turn in line["turns"])
        assert line["reward"] == steps_right / 2
        assert line["correct"] == (steps_right == 2)
        assert line["ending"] == ("done" if steps_right == 2 else "max_turns")
    assert {line["ending"] for line in lines} == {"done", "max_turns"}
    summary = read_summary(run)["domains"]["walk"]
    assert summary["success_rate"] == pytest.approx(np.mean([line["correct"] for line in lines]))
    for step in read_metrics(run):
        assert step["success/walk"] + step["out_of_turns/walk"] == pytest.approx(1)
        assert step["logprob_gap"] < 1e-4 < step["grad_norm"]


def test_an_episode_has_the_tokens_and_log_probs_of_its_whole_transcript(config, trained):
    processor = transformers.AutoProcessor.from_pretrained(config["model"]["path"])
    model = transformers.AutoModelForImageTextToText.from_pretrained(config["model"]["path"])
    group = trained[1][0]
    for episode in group.completions:
        messages, images = transcript(group, episode)
        text = processor.apply_chat_template(messages).removesuffix("\n")
        text = text.replace("<image>", "<|vision_start|><|image_pad|><|vision_end|>")
        inputs = processor(text=[text], images=images, return_tensors="pt")
        ids = inputs["input_ids"][0]
        assert ids.tolist() == [*group.prompt.token_ids, *episode.token_ids]
        with torch.no_grad():
            logprobs = model(**inputs).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        assert episode.sampled_count == 2 * len(episode.turns)  # a move and the end of the turn
        assert episode.logprobs == pytest.approx(logprobs[-len(episode.token_ids) :][episode.sampled], abs=1e-4)


def test_sft_on_a_transcript_has_the_tokens_that_it_had_in_rl(config, trained, tmp_path, monkeypatch):
    group = trained[1][0]
    episode = max(group.completions, key=lambda completion: len(completion.turns))
    messages, images = transcript(group, episode)
    for index, image in enumerate(images):
        image.save(tmp_path / f"{index}.png")
    row = {"messages": messages, "images": [f"{index}.png" for index in range(len(images))]}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    steps = recording_groups(monkeypatch)
    data = {"train": tmp_path / "rows.jsonl", "workers": 1}
    vlrl.sft(config | {"data": data}, [f"output_dir={tmp_path}/run", "train.steps=1", "rollout.prompts_per_step=1"])
    ((taught,),) = steps
    assert taught.prompt.token_ids.tolist() == group.prompt.token_ids.tolist()
    assert taught.completions[0].token_ids.tolist() == episode.token_ids.tolist()
    assert taught.completions[0].replies == episode.replies
    np.testing.assert_array_equal(*([item.frames for item in each.media] for each in (taught.completions[0], episode)))


def test_the_report_holds_each_observation(trained):
    data = page_data(trained[0] / "report.html")
    episodes = [shown["turns"] for group in data["groups"] for shown in group["completions"]]
    observations = [reply for turns in episodes for turn in turns[:-1] for reply in turn["replies"]]
    assert observations
    assert all(reply["text"].startswith("At ") for reply in observations)
    assert any(name in data["images"] for reply in observations for name in reply["images"])


def test_a_resumed_run_equals_the_unbroken_one(config, trained, tmp_path):
    run, _ = trained
    resumed = vlrl.train(config, [f"output_dir={tmp_path}", f"checkpoint.resume={run}/checkpoints/step-000001"])
    assert read_lines(resumed / "rollouts/step-000002.jsonl") == read_lines(run / "rollouts/step-000002.jsonl")
    torch.testing.assert_close(read_weights(resumed / "model"), read_weights(run / "model"), atol=0, rtol=0)


@pytest.mark.slow
def test_a_run_that_is_killed_and_resumed_equals_the_unbroken_one(config, tmp_path):
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    overrides = ["train.steps=8", "eval.every_steps=0"]
    run = tmp_path / "run"
    with subprocess.Popen([*VLRL, "train", tmp_path / "config.yaml", *overrides, f"output_dir={run}"]) as process:
        while not (run / "checkpoints/step-000002").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert len(read_metrics(run)) < 8
    resumed = vlrl.train(config, [*overrides, f"output_dir={run}"])
    unbroken = vlrl.train(config, [*overrides, f"output_dir={tmp_path}/unbroken"])
    torch.testing.assert_close(read_weights(resumed / "model"), read_weights(unbroken / "model"), atol=0, rtol=0)


@pytest.mark.vllm
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="takes two devices")
def test_vllm_plays_episodes_on_a_device_of_its_own_with_lag(config, tmp_path):
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    apart = ["rollout.engine=vllm", "rollout.colocate=false", "rollout.max_lag_steps=1", "eval.every_steps=0"]
    options = [*SHARED_DEVICE, *apart, f"placement.device={DEVICE}", "train.steps=3", f"output_dir={tmp_path}/run"]
    result = run_cli("train", tmp_path / "config.yaml", *options, env=ray_environment(tmp_path))
    assert result.returncode == 0, result.stderr
    steps = read_metrics(tmp_path / "run")
    assert steps[0]["logprob_gap"] < 1e-4 < steps[0]["grad_norm"]
    assert {step["lag_steps"] for step in steps} == {0, 1}
    assert all(step["turns/walk"] > 2 for step in steps)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("raise", "the floor gave way"), ("hang", "timed out after 2 s"), ("tuple", "should return a vlrl.Step")],
)
def test_a_failed_step_ends_only_its_episode_and_is_never_tried_again(config, tmp_path, fault, cause):
    log = tmp_path / "log"
    environment = {"type": f"{GAMES}:Faulty", "fault": fault, "log": str(log), "timeout_seconds": 2}
    lines = evaluated(config, tmp_path / "run", environment)
    failed = [line for line in lines if line["turns"][-1]["text"] == "up"]
    assert 0 < len(failed) < len(lines)
    assert failed == [line for line in lines if line["error"]]
    assert all(cause in line["error"] and line["ending"] == "error" for line in failed)
    assert log.read_text().count("fault") == len(failed)
    assert log.read_text().count("closed") == len(lines)


def test_a_worker_that_keeps_crashing_gives_no_gradient_and_stops_the_run(config, tmp_path):
    environment = {"type": f"{GAMES}:Faulty", "fault": "exit", "log": str(tmp_path / "log"), "workers": 1}
    walk = config["domains"]["walk"] | {"environment": environment, "on_error": "zero"}
    overrides = [f"output_dir={tmp_path}/run", "eval.every_steps=0", "guards.patience=2"]
    with pytest.raises(vlrl.RunError, match=r"(?s)stopped at step 2.*exit status 3"):
        vlrl.train(config | {"domains": {"walk": walk}}, overrides)
    failed = [line for line in read_lines(tmp_path / "run/rollouts/step-000001.jsonl") if line["error"]]
    assert {line["advantage"] for line in failed} == {None}


def test_resets_that_differ_within_a_group_are_refused(config, tmp_path):
    with pytest.raises(vlrl.UserError, match="different observations for the same seed"):
        evaluated(config, tmp_path, {"type": f"{GAMES}:Unseeded"})


def test_episodes_that_seed_the_global_generators_do_not_take_each_others_numbers(config, tmp_path):
    lines = evaluated(config, tmp_path, {"type": f"{GAMES}:Gambler"})
    alone = [random.Random(seed).random() + np.random.RandomState(seed).rand() for seed in range(50, 54)]
    assert [line["reward"] for line in lines] == pytest.approx(np.repeat(alone, 8))


def test_a_class_of_trls_that_draws_its_own_task_gives_a_group_one_task(config, tmp_path):
    lines = evaluated(config, tmp_path, {"type": "trl", "factory": f"{GAMES}:Lottery"}, "data.eval={seeds: [7, 8]}")
    assert f"Reach {random.Random(7).random()}." in lines[0]["prompt"]


def test_a_failed_reset_ends_only_its_rows_episodes_as_errors(config, tmp_path):
    lines = evaluated(config, tmp_path, {"type": f"{GAMES}:Patchy"}, "data.eval={seeds: [0, 2]}")
    assert [line["ending"] == "error" for line in lines] == [False] * 8 + [True] * 8


def test_a_reset_that_leaves_the_prompt_empty_is_refused(config, tmp_path):
    with pytest.raises(vlrl.UserError, match="reset returned nothing"):
        evaluated(config, tmp_path, {"type": f"{GAMES}:Mute"})


def test_an_observation_cannot_forge_a_turn_or_an_image(config, tmp_path, monkeypatch):
    steps = recording_groups(monkeypatch)
    overrides = [f"domains.walk.environment.type={GAMES}:Forger", "domains.walk.max_turns=2", "train.steps=1"]
    vlrl.train(config, [f"output_dir={tmp_path}", "eval.every_steps=0", *overrides])
    tokenizer = transformers.AutoTokenizer.from_pretrained(config["model"]["path"])
    group = steps[0][0]
    ids = [*group.prompt.token_ids, *group.completions[0].token_ids]
    assert tokenizer.decode(ids).count(games.Forger.TEXT) == 2
    assert ids.count(tokenizer.convert_tokens_to_ids("<|im_start|>")) == 4
    assert ids.count(tokenizer.convert_tokens_to_ids("<|image_pad|>")) == 6


def test_episodes_in_one_worker_step_at_once_and_read_their_row(config, tmp_path):
    (tmp_path / "levels.csv").write_text("seed,level\n1,easy\n2,hard\n")
    environment = {"type": f"{GAMES}:Meeting", "size": 16, "timeout_seconds": 30}
    lines = evaluated(config, tmp_path / "run", environment, f"data.eval={tmp_path}/levels.csv")
    assert [line["reward"] for line in lines] == [1] * 16
    assert "Level hard." in lines[-1]["prompt"]


def test_easyr1s_reward_sees_the_observations(config, tmp_path):
    reward = f"domains.walk.rewards=[{{type: easyr1, function: '{GAMES}:seen_by_easyr1'}}]"
    for line in evaluated(config, tmp_path, {"type": f"{GAMES}:Corridor"}, reward):
        assert line["reward"] == len(line["turns"]) - 1


def test_a_class_and_a_reward_of_trls_run_unchanged(config, tiny_model, tmp_path):
    add = tools.call("add", amount=2)
    model = tiny_model("qwen2_5_vl", replies=((add,), ("Done.",)))
    rewards = f"domains.walk.rewards=[environment, {{type: trl, function: '{GAMES}:seen_by_trl', name: seen}}]"
    lines = evaluated(config, tmp_path, {"type": "trl", "factory": f"{GAMES}:Counter"}, f"model.path={model}", rewards)
    whole = [line for line in lines if line["ending"] == "done"]
    assert max(len(line["turns"]) for line in whole) > 2
    for line in whole:
        assert line["parts"] == {"environment": 2 * (len(line["turns"]) - 1), "seen": 1}


def test_ready_made_responses_cannot_get_an_environments_reward(config, tmp_path):
    responses = tmp_path / "responses.jsonl"
    responses.write_text(json.dumps({"file": "seeds 50 to 53", "row": 0, "response": "right"}))
    with pytest.raises(vlrl.UserError, match="vlrl score plays none"):
        score(load_config(config, [f"output_dir={tmp_path}/run"]), responses)


FROZEN_LAKE = """
model: {path: MODEL}
data: {train: {seeds: [0, 100]}, max_pixels: 12544}
domains:
  lake:
    environment: {type: gymnasium, id: FrozenLake-v1, actions: [left, down, right, up],
                  args: {is_slippery: false, desc: [SF, HG]}}
    rewards: [environment]
rollout: {prompts_per_step: 2, completions_per_prompt: 16}
train: {steps: 2, learning_rate: 1.0e-3}
"""


def test_frozen_lake_trains_from_a_config_alone(config, tmp_path):
    import gymnasium

    path = tmp_path / "lake.yaml"
    path.write_text(FROZEN_LAKE.replace("MODEL", config["model"]["path"]))
    run = vlrl.train(path, [f"output_dir={tmp_path}/run"])
    assert all(step["logprob_gap"] < 1e-4 < step["grad_norm"] for step in read_metrics(run))
    lines = read_lines(run / "rollouts/step-000001.jsonl")
    game = gymnasium.make("FrozenLake-v1", is_slippery=False, desc=["SF", "HG"])
    for line in lines:
        game.reset()
        steps = [game.step(["left", "down", "right", "up"].index(turn["text"])) for turn in line["turns"]]
        _, reward, has_ended, *_ = steps[-1]
        assert (line["reward"], line["correct"], line["ending"] == "done") == (reward, reward == 1, has_ended)
    assert {line["reward"] for line in lines} == {0, 1}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("domains.walk.environment.lenght=3", "cannot be made with the options"),
        ("domains.walk.environment={type: gym}", "choose from gymnasium"),
        ("domains.walk.tools=[zoom]", "not both"),
        ("rollout.max_completion_tokens=6", "images take 6 tokens"),
        ("data.eval={seeds: [5, 5]}", "from start up to stop"),
    ],
)
def test_a_mistake_in_the_config_is_named(config, tmp_path, change, message):
    with pytest.raises(vlrl.UserError, match=f"(?i){message}"):
        vlrl.evaluate(config, [f"output_dir={tmp_path}", change])
