"""`vlrl import`, on the launch scripts and files in tests/support/peer_configs."""

import json
import os
import re
import shlex
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import yaml

from tests.support import layouts
from tests.support.commands import VLRL, run_cli
from tests.support.data import all_prompts, check, encoded, write_jsonl, write_parquet
from vlrl import Sample, UserError
from vlrl.config import load_config
from vlrl.importers import import_recipe
from vlrl.importers.roll import devices
from vlrl.importers.roll_keys import PG_WORKER
from vlrl.importers.swift import ENVIRONMENT
from vlrl.rewards import Router, check_rewards

FIXTURES = Path(__file__).parents[1] / "support" / "peer_configs"
ROLL = FIXTURES / "roll" / "orsta.yaml"
ACTOR = "actor_rollout_ref.actor."
TRAINER = "models.policy_trainer."
# Shipped config -> its framework, its fixture's environment, and the keys in which it differs on purpose.
RECIPES = {
    "orsta_7b": ("roll", {}, "rollout.replicas reference.ranks checkpoint.resume"),
    "clevr_3b_server": (
        "swift",
        {},
        "rollout.replicas data.system_prompt_file checkpoint.resume tracking.wandb train.recompute",
    ),
    "math_8b": ("chatlearn", {}, "checkpoint.every_steps"),
    "gsm8k_fsdp": ("verl", {}, ""),
    "gsm8k_megatron": ("verl", {"STRATEGY": "megatron"}, ""),
}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """Relative paths in the fixtures name nothing here."""
    monkeypatch.chdir(tmp_path)
    for name in ENVIRONMENT:
        monkeypatch.delenv(name, raising=False)


def launch(framework, function, **environment):
    """Runs a fixture's script with `function` as the body of its vlrl command."""
    script = f"vlrl import roll {shlex.quote(str(ROLL))}" if framework == "roll" else f'. "{FIXTURES / framework}.sh"'
    command = ["bash", "-c", f"vlrl() {{ {function}; }}; {script}"]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True)


@cache
def arguments(framework, **environment):
    return launch(framework, r'printf "%s\n" "${@:3}"', **environment).stdout.splitlines()


def variables(framework, **environment):
    """The environment in which the script calls vlrl."""
    entries = launch(framework, "env -0", **environment).stdout.rstrip("\0").split("\0")
    return dict(entry.split("=", 1) for entry in entries)


def imported(framework, more="", **environment):
    text = import_recipe(framework.removesuffix("_rlhf"), [*arguments(framework, **environment), *shlex.split(more)])
    return load_config(yaml.safe_load(text)), text


def settings(config):
    def flat(section, prefix):
        for key, value in section.items():
            yield from flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]

    values = config.model_dump(mode="json", exclude={"name", "output_dir"})
    values["domains"] = dict(enumerate(values["domains"].values()))  # their names are labels
    return dict(flat(values, ""))


def placeholder_above(text, key):
    return re.search(rf"# PLACEHOLDER: ((?:.*\n *#)*.*)\n *{key}:", text)[1]


@pytest.mark.parametrize("name", RECIPES)
def test_a_shipped_recipe_has_the_settings_of_its_import(name, caplog, monkeypatch):
    framework, environment, departures = RECIPES[name]
    with monkeypatch.context() as patch:
        for variable, value in variables(framework, **environment).items():
            patch.setenv(variable, value)
        theirs, text = imported(framework, **environment)
    ours = load_config(FIXTURES.parents[2] / "yamls" / f"{name}.yaml")
    left = settings(theirs)
    right = settings(ours)
    assert {key for key in right if left.get(key) != right[key]} == set(departures.split())
    assert theirs.reference_role.ranks == ours.reference_role.ranks
    assert theirs.engine_role.replicas == ours.engine_role.replicas or ours.rollout.engine == "vllm_server"
    assert "WARNING" in caplog.text
    assert "PLACEHOLDER" in text


def test_a_launch_script_prints_the_config_and_keeps_its_warnings_apart():
    result = launch("verl", f'{shlex.join(VLRL)} "$@"')
    assert result.stdout == imported("verl")[1]
    assert "warning: " in result.stderr


@pytest.mark.parametrize("framework", ["swift", "swift_rlhf", "verl", "easyr1", "chatlearn"])
def test_every_argument_is_named_in_the_output(framework):
    words = arguments(framework)
    keys = {word.lstrip("+").partition("=")[0] for word in words if word.startswith("--") or "=" in word}
    keys.discard("config")
    assert len(keys) > 15 or framework == "easyr1"
    assert keys <= set(re.split(r"[\s,]+", imported(framework)[1]))


def test_every_key_of_a_roll_file_is_named_in_the_output():
    def keys(section, prefix):
        for key, value in section.items():
            yield from keys(value, f"{prefix}{key}.") if isinstance(value, dict) else [prefix + key]

    text = imported("roll")[1]
    assert [key for key in keys(yaml.safe_load(ROLL.read_text()), "") if key not in text] == []
    assert "value_clip" in text.partition("no effect")[2]


@pytest.mark.parametrize(
    ("framework", "more", "expected"),
    [
        ("roll", "actor_train.training_args.gradient_accumulation_steps=32", {"train.updates_per_step": 4}),
        (
            "roll",
            "actor_train.strategy_args.strategy_config.context_parallel_size=1 rollout_batch_size=1024",
            {"train.updates_per_step": 2},
        ),
        ("roll", "ppo_epochs=2 actor_train.training_args.warmup_steps=20", {"train.warmup_steps": 10}),
        ("roll", "actor_train.training_args.warmup_ratio=0.1", {"train.warmup_steps": 50}),
        ("roll", "dual_clip_loss=true pg_clip=0.25", {"grpo.dual_clip": 1.5, "grpo.clip_high": 0.25}),
        ("roll", "use_kl_loss=false", {"grpo.kl_coef": 0, "reference.backend": None}),
        ("roll", "sequence_length=3000", {"rollout.max_completion_tokens": 952}),
        (
            "roll",
            "actor_infer.device_mapping=list(range(32,40)) actor_infer.num_gpus_per_worker=2 async_generation_ratio=1",
            {"rollout.colocate": False, "rollout.replicas": 4, "rollout.max_lag_steps": 1},
        ),
        (
            "roll",
            "actor_train.strategy_args.strategy_name=deepspeed_train rollout_batch_size=2048"
            " 'actor_train.strategy_args.strategy_config=${deepspeed_zero3}'",
            {"train.backend": "torch", "train.updates_per_step": 1},
        ),
        ("swift", "--num_train_epochs none --train_iters 100", {"train.steps": 25, "train.epochs": None}),
        ("swift", "--lr_warmup_fraction 0.05", {"train.warmup_steps": 10}),
        (
            "swift",
            "--scale_rewards none --loss_type dr_grpo",
            {"grpo.advantage.scale": "none", "grpo.aggregation": "constant"},
        ),
        ("swift", "--dynamic_sample true --epsilon 0.1", {"grpo.dynamic_sampling_attempts": 3, "grpo.clip_high": 0.1}),
        (
            "swift",
            "--vllm_mode colocate --sleep_level 1",
            {"rollout.engine": "vllm", "rollout.vllm.gpu_memory_utilization": 0.9},
        ),
        ("swift", "--val_dataset a.jsonl --eval_steps 40", {"eval.every_steps": 10, "eval.temperature": 1}),
        ("swift", "--freeze_vit false --freeze_aligner false", {"model.freeze_vision": False}),
        (
            "verl",
            f"{ACTOR}kl_loss_coef=0.02 {ACTOR}kl_loss_type=mse",
            {"grpo.kl_coef": 0.02, "grpo.kl_estimator": "k2"},
        ),
        ("verl", "trainer.total_training_steps=null trainer.nnodes=2", {"train.epochs": 30, "train.ranks": 16}),
        ("verl", "actor_rollout_ref.model.lora_rank=8", {"model.lora.rank": 8, "model.lora.alpha": 16}),
        ("verl", "actor_rollout_ref.rollout.val_kwargs.do_sample=False", {"eval.temperature": 0}),
        ("verl", "trainer.val_before_train=False", {"eval.every_steps": 0}),
        (
            "verl",
            "+reward_model.overlong_buffer={enable:True,len:64,penalty_factor:0.5}",
            {"grpo.overlong_buffer.tokens": 64, "grpo.overlong_buffer.factor": 0.5},
        ),
        (
            "swift_rlhf",
            "",
            {"rollout.prompts_per_step": 8, "train.updates_per_step": 2, "train.backend": "torch"}
            | {"model.lora.rank": 8, "model.freeze_vision": True, "train.learning_rate": 1e-4, "train.epochs": 3}
            | {"rollout.engine": "vllm", "checkpoint.every_steps": 50, "train.warmup_steps": 30},
        ),
        (
            "swift_rlhf",
            "--tuner_type full --use_vllm false --max_steps 40 --steps_per_generation 2",
            {"model.lora": None, "train.learning_rate": 1e-5, "rollout.engine": "embedded", "train.steps": 40}
            | {"rollout.prompts_per_step": 4, "train.updates_per_step": 1},
        ),
        (
            "swift_rlhf",
            "--reward_funcs accuracy soft_overlong --soft_cache_length 64 --split_dataset_ratio 0.1",
            {"grpo.overlong_buffer.tokens": 64, "eval.every_steps": 50},
        ),
        (
            "easyr1",
            "",
            {"rollout.prompts_per_step": 64, "train.updates_per_step": 4, "grpo.clip_high": 0.3, "grpo.kl_coef": 0.02}
            | {"eval.temperature": 0.6, "eval.top_p": 0.99, "train.ranks": 2, "train.offload": "all"},
        ),
        (
            "easyr1",
            "algorithm.disable_kl=true algorithm.online_filtering=true worker.actor.loss_type=gspo_token",
            {"grpo.kl_coef": 0, "grpo.dynamic_sampling_attempts": 20, "grpo.ratio_level": "sequence"},
        ),
        (
            "verl",
            f"{ACTOR}policy_loss.loss_mode=gspo",
            {"grpo.ratio_level": "sequence", "grpo.dual_clip": None, "grpo.aggregation": "seq_mean_token_mean"},
        ),
        (
            "verl",
            "actor_rollout_ref.model.lora_rank=8 actor_rollout_ref.model.exclude_modules=.*visual.*",
            {"model.freeze_vision": True},
        ),
        (
            "verl",
            "+actor_rollout_ref.rollout.engine_kwargs.vllm.compilation_config.cudagraph_mode=FULL",
            {"rollout.vllm.args.compilation_config.cudagraph_mode": "FULL"},
        ),
        (
            "roll",
            "actor_train.data_args.image_max_pixels=200704 actor_train.model_args.freeze_module_prefix=vision_model"
            " actor_infer.strategy_args.strategy_config.optimization_level=1",
            {"data.max_pixels": 200704, "model.freeze_vision": True, "rollout.vllm.args.optimization_level": 1},
        ),
        ("roll", "adv_estimator=reinforce norm_mean_type=group", {"grpo.advantage.scale": "none"}),
        (
            "verl",
            f"{ACTOR}policy_loss.loss_mode=cispo {ACTOR}clip_ratio_low=10",
            {"grpo.loss.type": "cispo", "grpo.clip_low": 1, "grpo.dual_clip": None},
        ),
        (
            "swift_rlhf",
            "--loss_type cispo --epsilon_high 5",
            {"grpo.loss.type": "cispo", "grpo.clip_low": 1, "grpo.clip_high": 4},
        ),
        ("easyr1", "worker.actor.loss_type=sapo worker.actor.tau_negative=2", {"grpo.loss.tau_neg": 2}),
        ("swift_rlhf", "--advantage_estimator rloo", {"grpo.advantage.estimator": "rloo"}),
        ("swift_rlhf", "--scale_rewards gdpo", {"grpo.advantage.estimator": "gdpo"}),
        (
            "verl",
            f"algorithm.adv_estimator=rloo algorithm.use_kl_in_reward=True {ACTOR}use_kl_loss=False"
            " algorithm.kl_ctrl.kl_coef=0.02",
            {"grpo.advantage.estimator": "rloo", "grpo.kl_coef": 0.02},
        ),
        ("swift_rlhf", "--rollout_importance_sampling_mode token_mask", {"grpo.importance_mode": "mask"}),
        (
            "swift_rlhf",
            "--teacher_model org/big --teacher_kl_coef 0.5",
            {"grpo.distill.path": "org/big", "grpo.distill.coef": 0.5},
        ),
        (
            "verl",
            "distillation.enabled=True distillation.teacher_models.teacher_model.model_path=org/big"
            " distillation.distillation_loss.use_task_rewards=False",
            {"grpo.distill.path": "org/big", "grpo.distill.coef": 1},
        ),
        (
            "roll",
            "use_opd=true use_kl_loss=false teacher.model_args.model_name_or_path=org/big reference=null",
            {"grpo.distill.path": "org/big", "reference.backend": "torch"},
        ),
        (
            "swift_rlhf",
            "--multi_turn_scheduler deepeyes_scheduler --max_turns 3 --max_completion_length 100",
            {"domains.0.tools": [{"type": "zoom", "name": "image_zoom_in_tool"}], "domains.0.max_turns": 3}
            | {"domains.0.max_turn_tokens": 100, "rollout.max_completion_tokens": 300},
        ),
        (
            "roll",
            "pretrain=Qwen/Qwen3-VL-30B-A3B-Instruct"
            " actor_train.strategy_args.strategy_config.expert_model_parallel_size=8",
            {"train.backend": "torch", "reference.backend": "torch", "train.parallel.tensor": 1},
        ),
        (
            "roll",
            "rewards.math.worker_cls=roll.rewards.Geo3kRewardWorker validation.generating_args=null"
            " validation.generating_args.do_sample=false"
            " actor_train.data_args.enable_thinking=false auto_resume=true is_offload_states=true",
            {"eval.temperature": 0, "data.chat_template_args.enable_thinking": False}
            | {"checkpoint.resume": "auto", "train.offload": "all"},
        ),
        (
            "roll",
            f"actor_train.worker_cls={PG_WORKER} actor_train.pg_variant=tis",
            {"grpo.loss.type": "cispo", "grpo.clip_low": 1, "grpo.clip_high": 0},
        ),
        (
            "roll",
            "rewards=null rewards.geo.worker_cls=roll.rewards.MathRuleRewardWorker"
            " actor_train.data_args.domain_interleave_probs=null actor_train.training_args.num_train_epochs=3",
            {"train.epochs": 3, "train.steps": None, "domains.0.tags": []},
        ),
        (
            "easyr1",
            "algorithm.use_kl_loss=false algorithm.kl_penalty=kl trainer.test_freq=7",
            {"grpo.kl_coef": 0.02, "grpo.kl_estimator": "k2", "eval.every_steps": 7},
        ),
        (
            "verl",
            f"{ACTOR}strategy=veomni {ACTOR}veomni.param_offload=True {ACTOR}optim.lr_min=1e-8",
            {"train.backend": "torch", "train.offload": "all"}
            | {"train.schedule": "cosine", "train.min_learning_rate": 1e-8},
        ),
        ("verl", f"{ACTOR}strategy=torchtitan {ACTOR}optim.name=AdamW", {"train.schedule": "linear"}),
        (
            "verl",
            f"{ACTOR}use_token_level_loss=False"
            " custom_reward_function.overlong_buffer={enable:True,len:8,penalty_factor:2}",
            {"grpo.aggregation": "seq_mean_token_mean", "grpo.overlong_buffer.tokens": 8},
        ),
        (
            "verl",
            "+actor_rollout_ref.rollout.engine_kwargs.vllm.max_model_len=9000",
            {"rollout.vllm.max_model_len": 9000},
        ),
        ("swift", """--model_kwargs '{"fps_max_frames": 12}'""", {"data.video.max_frames": 12}),
        ("easyr1", "data.video_fps=0.5", {"data.video.fps": 0.5, "data.video.max_pixels": 768 * 28**2}),
        ("swift", "--tuner_type lora --freeze_vit false", {"model.freeze_vision": False}),
        (
            "verl",
            "rollout.n_gpus_per_node=4 actor_rollout_ref.rollout.tensor_model_parallel_size=2",
            {"rollout.colocate": False, "rollout.max_lag_steps": 1, "rollout.replicas": 2},
        ),
        ("swift", "--model Qwen/Qwen3.5-4B", {"train.backend": "torch"}),
        ("swift", "--model Qwen/Qwen3.5-4B --template qwen3_5", {"data.chat_template_args.enable_thinking": False}),
        ("swift", "--template qwen2_5_vl --data_seed 7", {"data.seed": 7, "data.on_overlong": "skip"}),
        ("swift_rlhf", "--kl_in_reward true", {"grpo.kl_estimator": "k2", "domains.0.on_error": "zero"}),
        ("verl", f"{ACTOR}kl_loss_coef=0.1 +actor_rollout_ref.ref.model.path=org/b", {"reference.path": "org/b"}),
        ("verl", "actor_rollout_ref.rollout.response_length=4096", {"rollout.max_completion_tokens": 4096}),
        (
            "verl",
            f"{ACTOR}clip_ratio=0.1 {ACTOR}clip_ratio_low=null {ACTOR}clip_ratio_high=null",
            {"grpo.clip_low": 0.1, "grpo.clip_high": 0.1},
        ),
        ("verl", f"+{ACTOR}optim.override_optimizer_config.adam_beta2=0.95", {"train.betas": [0.9, 0.95]}),
        ("easyr1", "'data.format_prompt=Box the answer.'", {"data.prompt_suffix": "Box the answer."}),
        (
            "roll",
            "actor_train.model_args.model_name_or_path=org/a actor_infer.model_args.model_name_or_path=org/a"
            " reference.model_args.model_name_or_path=org/b global_template=native",
            {"model.path": "org/a", "reference.path": "org/b"},
        ),
        ("chatlearn", "runtime_args.train_global_batch_size=512", {"train.updates_per_step": 4}),
        (
            "chatlearn",
            f"{TRAINER}optimizer.min_lr=0 {TRAINER}optimizer.lr_decay_style=cosine",
            {"train.schedule": "cosine"},
        ),
    ],
)
def test_translations(framework, more, expected):
    values = settings(imported(framework, more)[0])
    assert {key: values[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("framework", "more", "named"),
    [
        ("roll", "adv_estimator=gae", "adv_estimator: cannot translate 'gae'"),
        ("roll", "difficulty_mask=true made_up=1", "(?s)difficulty_mask.*made_up"),
        ("roll", "rewards.math.worker_cls=roll.rewards.CodeSandboxRewardWorker", "CodeSandboxRewardWorker"),
        ("roll", "actor_train.data_args.domain_interleave_probs.code=0.1", "domain_interleave_probs.code"),
        ("roll", "actor_infer.device_mapping=list(range(16,48))", "actor_infer.device_mapping"),
        ("roll", "rollout_batch_size=300", r"\(2400\) must be a multiple of per_device_train_batch_size.*\(2048\)"),
        ("roll", "rollout_batch_size=many", "rollout_batch_size.*should be a number"),
        ("swift", "--rlhf_type dpo", "--rlhf_type"),
        ("swift", "--num_generation 4", "did you mean --num_generations"),
        ("swift", "--external_plugins none --reward_funcs tidy", "no reward called tidy"),
        ("swift", "--tuner_type boft", "--tuner_type"),
        ("swift", "--quant_bits 4", "--quant_bits.*bfloat16 or float32"),
        ("easyr1", "worker.actor.model.lora={rank:8,exclude_modules:mlp}", "exclude only the vision tower"),
        ("easyr1", "algorithm.adv_estimator=remax", "algorithm.adv_estimator"),
        ("roll", "adv_estimator=reinforce", "norm_mean_type"),
        ("roll", "actor_train.model_args.freeze_module_prefix=lm_head", "freeze_module_prefix"),
        ("roll", "actor_train.router_replay.mode=R3", "router_replay.mode.*leaves routing to the model"),
        ("roll", "opsd_mode=true", "opsd_mode.*the student's prompt"),
        ("roll", f"actor_train.worker_cls={PG_WORKER} actor_train.pg_variant=topr", "pg_variant.*no such term"),
        ("easyr1", "algorithm.adv_estimator=reinforce_plus_plus algorithm.gamma=0.9", "gamma.*discounts nothing"),
        ("swift", "--freeze_vit false", "--freeze_aligner"),
        ("swift", "--steps_per_generation 3", "--generation_batch_size"),
        ("swift", "--top_p 7", r"rollout.top_p.*\[from --top_p\]"),
        ("swift", "--per_device_train_batch_size 2", "megatron rlhf"),
        ("swift", "--dataset a.jsonl#some", "--dataset"),
        ("verl", "algorithm.use_kl_in_reward=True", "algorithm.use_kl_in_reward"),
        ("verl", "actor_rollout_ref.rollout.name=sglang", "sglang"),
        ("verl", f"{ACTOR}ppo_mini_batch_size=0", "ppo_mini_batch_size"),
        ("verl", "'data.seed=${nowhere}'", "data.seed: cannot resolve"),
        ("verl", "data.train_batch_size=0 async_training.require_batches=4", "async_training.*whole rollouts"),
        ("verl", "stray", "'stray' is not an override"),
        ("chatlearn", f"{TRAINER}expert_model_parallel_size=8", "expert_model_parallel_size"),
        ("chatlearn", "runtime_args.train_backend=deepspeed", "runtime_args.train_backend"),
        ("swift", "--num_layers 4", "--num_layers.*from the model's folder"),
        ("chatlearn", "models.policy.seq_length=8192", "seq_length.*depends on the release"),
        ("chatlearn", f"{TRAINER}final_clip_ratio=10", "final_clip_ratio.*only its default"),
        ("easyr1", "algorithm.online_filtering=true algorithm.filter_key=accuracy", "filter_key.*total rewards"),
        ("easyr1", "worker.reward.score_function=math", "score_function.*the function's file"),
        ("easyr1", "worker.actor.kl_loss_coef=0.02", "kl_loss_coef.*depends on the release"),
        ("easyr1", "algorithm.use_kl_loss=false", "kl_penalty: cannot translate 'low_var_kl'"),
        ("roll", "global_template=longCOT_qwen2.5", "global_template.*chat template"),
        ("roll", "actor_train.model_args.model_name_or_path=org/a", "model_name_or_path.*make them agree"),
        ("swift", "--template deepseek_r1", "--template.*chat template"),
        ("swift", "--num_infer_workers 2", "--num_infer_workers.*depends on the release"),
        ("verl", "actor_rollout_ref.rollout.agent.agent_loop_config_path=a.yaml", "agent_loop_config_path"),
        ("verl", f"{ACTOR}clip_ratio=0.1", "clip_ratio.*depends on the release"),
        ("verl", "algorithm.gamma=0.9", "gamma.*discounts nothing"),
        ("verl", "algorithm.filter_groups={enable:True,metric:acc}", "metric.*total rewards"),
        ("verl", "data.shuffle=False", "data.shuffle.*always shuffles"),
        ("chatlearn", "models.policy.load=", "models.policy.load: is required"),
    ],
)
def test_refusals_name_the_key(framework, more, named):
    with pytest.raises(UserError, match=named):
        imported(framework, more)


SECTIONS = {
    "verl": f"""data. algorithm. algorithm.filter_groups. algorithm.rollout_correction. critic. reward_model. trainer.
        distillation. {ACTOR} {ACTOR}policy_loss. {ACTOR}megatron.override_transformer_config. {ACTOR}fsdp_config.
        {ACTOR}optim.override_optimizer_config. actor_rollout_ref.ref. actor_rollout_ref.model.override_config.
        actor_rollout_ref.model.lora. actor_rollout_ref.rollout.agent. actor_rollout_ref.rollout.multi_turn.""",
    "easyr1": "data.video_ algorithm.filter_ worker.ref. worker.critic. worker.actor.fsdp. worker.actor.model.lora.",
    "roll": """critic. reference. reference.model_args. actor_infer.model_args. actor_infer.data_args. validation.
        actor_train.strategy_args.strategy_config. rewards.math.model_args. train_infer_correction.""",
    "swift": "--lora_ --moe_ --vllm_ --teacher_ --cosine_ --attention_ --optimizer_ --apply_ --log_",
    "chatlearn": "runtime_args. models.ref_policy. models.reward. models.rollout_manager.",
}


@pytest.mark.parametrize("framework", SECTIONS)
def test_an_unknown_option_is_refused_in_every_section(framework):
    keys = [f"{section}novel" for section in SECTIONS[framework].split()]
    with pytest.raises(UserError) as raised:
        imported(framework, " ".join(f"{key}=2" for key in keys))
    assert {line.partition(":")[0] for line in str(raised.value).splitlines()} == set(keys)


@pytest.mark.parametrize("backend", ["megatron", "fsdp"])
def test_a_template_with_all_of_chatlearns_sections_imports(backend):
    template = str(FIXTURES / "template" / "chatlearn_whole.yaml")
    config, text = imported("chatlearn", f"runtime_args.train_backend={backend}", TEMPLATE=template)
    assert (config.rollout.completions_per_prompt, config.rollout.prompts_per_step) == (4, 512)
    assert "models.partial_rollout_manager.rollout_ratio" in text.partition("no effect")[2]


def test_rewards_are_only_logged_where_the_teacher_is_the_only_signal():
    more = "enabled=True", "teacher_model.model_path=org/big", "distillation_loss.use_task_rewards=False"
    config, _ = imported("verl", " ".join(f"distillation.{option}" for option in more))
    assert [(reward.type, reward.weight) for reward in config.domains["gsm8k"].rewards] == [("gsm8k", 0)]


def test_easyr1_takes_a_list_of_files():
    config, _ = imported("easyr1", "data.train_files=[a.parquet,org/set@dev]")
    assert [(source.path, source.split) for source in config.data.train] == [("a.parquet", None), ("org/set", "dev")]


def test_ms_swifts_model_revision_is_kept():
    assert imported("swift", "--model_revision v2")[0].model.revision == "v2"


def test_a_rows_system_message_wins_over_ms_swifts_flag(tmp_path):
    question = {"role": "user", "content": "1+1?"}
    own = {"messages": [{"role": "system", "content": "Be brief."}, question]}
    write_jsonl(tmp_path / "all.jsonl", [own])
    write_jsonl(tmp_path / "some.jsonl", [own, {"messages": [question]}])
    assert imported("swift", "--dataset all.jsonl")[0].data.system_prompt_file is None
    with pytest.raises(UserError, match=r"--system.*only some rows"):
        imported("swift", "--dataset some.jsonl")


def test_chatlearn_on_fsdp_has_one_model_a_constant_rate_and_decay_everywhere():
    words = f"""grpo --config-file template/grpo_fsdp.yaml runtime_args.data_path=a.parquet {TRAINER}load=Qwen/Qwen3-8B
        {TRAINER}num_gpu=4 {TRAINER}fsdp_size=4 {TRAINER}optimizer.min_lr=0 runtime_args.num_training_epoch=2"""
    config = load_config(yaml.safe_load(import_recipe("chatlearn", words.split())))
    train = config.train
    assert (config.model.path, train.backend, train.ranks, config.engine_role.replicas) == (
        "Qwen/Qwen3-8B",
        "torch",
        4,
        4,
    )
    assert (train.schedule, train.decay_norms_and_biases, train.passes_per_step) == ("constant", True, 2)


def test_of_several_servers_the_first_is_taken_and_marked():
    config, text = imported("swift", "--vllm_server_host node1 node2 --vllm_server_port 8001 8002")
    assert config.rollout.server.url == "http://node1:8001"
    assert "one server" in placeholder_above(text, "url")


def test_rolls_columns_and_image_folder_go_to_the_sources():
    more = "actor_train.data_args={file_name:sums.parquet,response:label,tag:kind,image_folder:photos}"
    (source,) = imported("roll", more)[0].data.train
    assert (source.columns.ground_truth, source.columns.tag, source.image_root) == ("label", "kind", "photos")


def test_keys_of_earlier_releases():
    assert imported("swift", "--num_workers 8 --save out --ckpt_format torch_dist")[0].output_dir == "out"
    text = imported("easyr1", "'data.system_prompt=Think first.'")[1]
    assert "Think first." in placeholder_above(text, "system_prompt_file")
    config = imported("roll", "actor_train.data_args={dataset_dir:data,file_name:[data/math.jsonl]}")[0]
    assert config.data.train[0].path == "data/math.jsonl"


def test_a_refusal_exits_2_with_no_config_and_no_traceback():
    result = run_cli("import", "roll", ROLL, "made_up=1")
    assert (result.returncode, result.stdout) == (2, "")
    assert "made_up" in result.stderr
    assert "Traceback" not in result.stderr


def test_absent_files_are_warned_of_and_marked(caplog):
    text = imported("swift")[1]
    for key, file in (("system_prompt_file", "prompts/absent.txt"), ("rewards", "plugins/absent.py")):
        assert file in placeholder_above(text, key)
        assert file in caplog.text
    config, text = imported("chatlearn", f"{TRAINER}num_gpu=")
    assert config.train.ranks == 2
    assert "num_gpu" in placeholder_above(text, "ranks")
    assert "template/absent.yaml" in caplog.text
    imported("roll")
    assert "common/absent.yaml" in caplog.text


def test_a_roll_worker_of_the_users_is_a_placeholder():
    config, text = imported("roll", "rewards.math.worker_cls=mine.Judge")
    assert config.domains["math"].rewards[0].type == "my_rewards.py:Judge"
    assert "Judge" in placeholder_above(text, "rewards")


@pytest.mark.parametrize(
    ("framework", "more", "source"),
    [
        (
            "swift",
            "--external_plugins mine.py --reward_funcs tidy",
            "from swift.rewards import ORM, orms\nclass Tidy(ORM):\n"
            "    def __call__(self, completions, **_): return [2 * len(c) for c in completions]\norms['tidy'] = Tidy",
        ),
        (
            "swift",
            "--external_plugins mine.py --reward_funcs external_r1v_acc",
            "from swift.rewards import orms\norms['external_r1v_acc'] = lambda completions, **_: [6]",
        ),
        ("easyr1", "worker.reward.score_function=mine.py:f", "def f(predict, ground_truth): return 2 * len(predict)"),
        ("easyr1", "worker.reward.reward_function=mine.py:f", "def f(predicts, ground_truths): return [6]"),
        (
            "easyr1",
            "worker.reward.reward_function=mine.py:f worker.reward.reward_type=sequential",
            "def f(given): return {'overall': 2 * len(given['response'])}",
        ),
        (
            "verl",
            "reward.custom_reward_function.path=mine.py +reward.custom_reward_function.reward_kwargs.times=2",
            "def compute_score(data_source, solution_str, ground_truth, extra_info, times): "
            "return times * len(solution_str)",
        ),
        (
            "easyr1",
            "worker.reward.reward_function=mine.py:score worker.reward.reward_function_kwargs.times=2",
            "def score(inputs, times): return [{'overall': times * len(i['response'])} for i in inputs]",
        ),
    ],
)
def test_a_custom_reward_runs_as_it_is(framework, more, source):
    Path("mine.py").write_text(source)
    config, _ = imported(framework, more)
    check_rewards(config)
    with Router(config.domains) as router:
        assert router.submit("all", [Sample(response="abc")]).result()[0].reward == 6


def test_verls_gdpo_gets_a_reward_for_each_key_of_the_result():
    Path("mine.py").write_text("def compute_score(solution_str): return {'score': 9, 'a': 1, 'b': len(solution_str)}")
    keys = "+algorithm.gdpo_reward_keys=[a,b] +algorithm.gdpo_reward_weights=[1,0.5]"
    config, _ = imported("verl", f"algorithm.adv_estimator=gdpo {keys} reward.custom_reward_function.path=mine.py")
    with Router(config.domains) as router:
        (outcome,) = router.submit("all", [Sample(response="abc")]).result()
    assert (outcome.reward, outcome.parts["a"], outcome.parts["b"]) == (2.5, 1, 3)


def test_verls_zoom_is_kept_and_its_other_tools_are_placeholders(caplog):
    Path("tools.yaml").write_text("tools: [{class_name: verl.tools.ImageZoomInTool}, {class_name: mine.Ruler}]")
    options = "enable=True", "tool_config_path=tools.yaml", "max_assistant_turns=9", "max_user_turns=2"
    config, _ = imported("verl", " ".join(f"actor_rollout_ref.rollout.multi_turn.{option}" for option in options))
    domain = config.domains["gsm8k"]
    assert ([tool.type for tool in domain.tools], domain.max_turns) == (["zoom", "my_tools.py:Ruler"], 3)
    assert "my_tools.py:Ruler" in caplog.text


def test_a_model_that_is_there_is_judged_by_its_type_and_not_its_name():
    Path("8B-A1B").mkdir()
    for model_type, backend in (("qwen3", "megatron"), ("qwen3_moe", "torch")):
        Path("8B-A1B/config.json").write_text(json.dumps({"model_type": model_type}))
        assert imported("swift", "--model 8B-A1B")[0].train.backend == backend


def test_easyr1s_prompt_is_formatted_as_it_was(tmp_path, tiny_vl):
    Path("ask.jinja").write_text("{{ content | trim }} Box it: \\boxed{}.\n")
    write_parquet(tmp_path / "a.parquet", [{"problem": " <image>How many? ", "answer": "2", "images": [encoded()]}])
    config, _ = imported("easyr1", "data.train_files=a.parquet@train data.format_prompt=ask.jinja")
    with check(tiny_vl, [source.model_dump() for source in config.data.train]) as result:
        (prompt,) = all_prompts(result)
    assert (prompt.messages[0]["content"], prompt.ground_truth) == ("<image>How many? Box it: \\boxed{}.", "2")


@pytest.mark.parametrize(
    ("framework", "more", "note"),
    [
        ("verl", "data.filter_overlong_prompts=False data.truncation=left", "data.truncation: vlrl skips"),
        ("verl", f"{ACTOR}fsdp_config.offload_policy=True", "offload_policy: vlrl offloads between updates"),
        ("verl", "'trainer.logger=[mlflow]'", "does not log to mlflow"),
        ("swift", "--tuner_type lora", "LoRA on the torch backend"),
        ("swift", "--reward_funcs cosine", "cosine is ms-swift's code"),
        ("swift_rlhf", "--gradient_accumulation_steps 1 --num_generations 16", "8 updates of a rollout"),
        ("easyr1", "algorithm.use_kl_loss=false algorithm.kl_penalty=kl", "takes KL out of the reward"),
    ],
)
def test_what_vlrl_does_differently_is_said(framework, more, note, caplog):
    imported(framework, more)
    assert note in caplog.text


def test_verl_rewards_follow_the_data_when_it_is_there(tmp_path, caplog):
    import datasets

    train = layouts.gsm8k(tmp_path / "a")[0]
    datasets.Dataset.from_json(layouts.math_lighteval(tmp_path / "b")[0], cache_dir=tmp_path).to_parquet("b.parquet")
    config, text = imported("verl", f"data.train_files={train} data.val_files=[{train},b.parquet]")
    domains = {name: (domain.probability, domain.rewards[0].type) for name, domain in config.domains.items()}
    assert domains == {"gsm8k": (None, "gsm8k"), "math": (0, "math")}
    assert "PLACEHOLDER" not in text
    assert not caplog.text


def test_verl_stops_at_whichever_limit_comes_first(tmp_path):
    batch = f"data.train_files={layouts.gsm8k(tmp_path)[0]} data.train_batch_size=2 {ACTOR}ppo_mini_batch_size=2"
    for steps, expected in ((5, (5, None)), (7, (None, 3))):  # three epochs of four rows are six steps
        train = imported("verl", f"{batch} trainer.total_epochs=3 trainer.total_training_steps={steps}")[0].train
        assert (train.steps, train.epochs) == expected


def test_the_rows_of_rolls_text_pipeline_keep_their_messages_and_tags(tmp_path, tiny_text):
    messages = [{"role": "system", "content": "Think."}, {"role": "user", "content": "1+1?"}]
    row = {"prompt": "1+1?", "messages": json.dumps(messages), "ground_truth": "2", "tag": "mm_math"}
    write_jsonl(tmp_path / "data" / "sums.jsonl", [row])
    config = imported("roll", "actor_train.data_args={dataset_dir:data,file_name:[data/sums.jsonl]}")[0]
    with check(tiny_text, [source.model_dump() for source in config.data.train]) as result:
        assert [(prompt.tag, list(prompt.messages)) for prompt in all_prompts(result)] == [("mm_math", messages)]


def test_a_template_that_is_there_is_read():
    config, _ = imported("chatlearn", TEMPLATE=str(FIXTURES / "template" / "chatlearn.yaml"))
    rollout = config.rollout
    assert (rollout.prompts_per_step, rollout.completions_per_prompt, rollout.max_completion_tokens) == (128, 16, 700)
    assert (rollout.colocate, rollout.replicas) == (False, 8)
    assert (config.train.steps, config.train.learning_rate, config.grpo.clip_high) == (50, 5e-6, 0.3)


def test_hydra_defaults_merge_in_order(tmp_path):
    (tmp_path / "actor_train").mkdir()
    (tmp_path / "actor_train" / "slow.yaml").write_text("training_args: {learning_rate: 3.0e-7}")
    (tmp_path / "last.yaml").write_text("seed: 3")
    base = os.path.relpath(ROLL, tmp_path)
    (tmp_path / "top.yaml").write_text(
        f"defaults: [{base}@_here_, actor_train: slow, _self_, last]\nseed: 2\nmax_steps: 9"
    )
    config = load_config(yaml.safe_load(import_recipe("roll", ["top.yaml"])))
    assert (config.seed, config.train.steps, config.train.learning_rate) == (3, 9, 3e-7)
    (tmp_path / "last.yaml").write_text("defaults: [top]")
    with pytest.raises(UserError, match="includes itself"):
        import_recipe("roll", ["top.yaml"])


def test_device_mappings_are_parsed_and_never_run(tmp_path):
    assert devices("list(range(0, 8, 4)) + [9,10]") == {0, 4, 9, 10}
    assert devices([1, 2]) == {1, 2}
    for written in ("[open('ran', 'w')]", "list(range(0,99999999999999))", "list(range(4,4))", "list(range(0,8,0))"):
        with pytest.raises(UserError, match="device_mapping"):
            import_recipe("roll", [str(ROLL), f'all_gpus="{written}"'])
    assert not (tmp_path / "ran").exists()


def test_awkward_text_survives_and_secrets_stay_out():
    config, text = imported("swift", "--wandb_exp_name 'a: #b ${c}' --output_dir on")
    assert (config.name, config.output_dir) == ("a: #b ${c}", "on")
    config, text = imported("roll", "track_with=wandb tracker_kwargs.project=mine tracker_kwargs.api_key=hush")
    assert config.tracking.wandb.project == "mine"
    assert "hush" not in text


def test_what_is_left_of_the_launcher_is_dropped():
    launchers = {"swift": "megatron rlhf", "verl": "-m verl.trainer.main_ppo", "chatlearn": "chatlearn/entrypoint.py"}
    for framework, words in launchers.items():
        assert import_recipe(framework, [*words.split(), *arguments(framework)]) == imported(framework)[1]


def test_importing_needs_no_torch():
    code = f"import sys, vlrl.cli; vlrl.cli.main(['import', 'roll', {str(ROLL)!r}]); sys.exit('torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "prompts_per_step: 256" in result.stdout
