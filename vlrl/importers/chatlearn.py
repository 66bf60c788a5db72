"""ChatLearn: the arguments of `python chatlearn/entrypoint.py grpo`, over its template."""

import re
from collections.abc import Sequence
from pathlib import Path

from vlrl.errors import UserError
from vlrl.importers import common, shared
from vlrl.importers.reading import read_template, split_options, without_launcher
from vlrl.importers.translation import Table, To, Translation, count, flag, number, positive_or_off, same

RELEASE = "of October 2025"
RUN = "runtime_args."
LOGS = "runtime_args.log_args_dict."
ENGINE = "models.policy."
TRAINER = "models.policy_trainer."
REFERENCE = "models.ref_policy."
OPTIMIZER = TRAINER + "optimizer."

# Defaults are those of ChatLearn's template/grpo_megatron.yaml, for when that file is absent.
TABLE = Table(
    direct={
        RUN + "exp_name": To("name"),
        ENGINE + "seed": To("seed"),
        RUN + "output_dir": To("output_dir"),
        TRAINER + "bf16": To("model.dtype", True, {True: "bfloat16", False: "float32"}),
        ENGINE + "max_prompt_tokens_length": To("data.max_prompt_tokens", 1024),
        ENGINE + "enable_thinking": To("data.chat_template_args.enable_thinking", False, flag),
        RUN + "rollout_backend": To("rollout.engine", "vllm", same("vllm")),
        RUN + "num_inference_per_prompt": To("rollout.completions_per_prompt", 32, count),
        ENGINE + "num_inference_per_prompt": To("rollout.completions_per_prompt", conversion=count),
        ENGINE + "max_response_tokens_length": To("rollout.max_completion_tokens", 2048),
        ENGINE + "temperature": To("rollout.temperature", 1.0),
        ENGINE + "top_p": To("rollout.top_p", 1.0),
        ENGINE + "top_k": To("rollout.top_k", -1, positive_or_off),
        ENGINE + "gpu_memory_utilization": To("rollout.vllm.gpu_memory_utilization", 0.8),
        ENGINE + "enforce_eager": To("rollout.vllm.args.enforce_eager"),
        ENGINE + "max_num_batched_tokens": To("rollout.vllm.args.max_num_batched_tokens"),
        TRAINER + "use_group_sequence_policy": To("grpo.ratio_level", False, {False: "token", True: "sequence"}),
        TRAINER + "neg_clip_ratio": To("grpo.clip_low", 0.2),
        TRAINER + "pos_clip_ratio": To("grpo.clip_high", 0.2),
        TRAINER + "kl_coef": To("grpo.kl_coef", 0.0),
        TRAINER + "entropy_coef": To("grpo.entropy_coef", 0.0),
        RUN + "num_episode": To("train.steps", 200),
        RUN + "num_training_epoch": To("train.passes_per_step"),
        OPTIMIZER + "lr": To("train.learning_rate", 2e-6, number),
        OPTIMIZER + "weight_decay": To("train.weight_decay", 0.01),
        OPTIMIZER + "clip_grad": To("train.max_grad_norm", 1.0, positive_or_off),
        TRAINER + "max_token_in_packing": To("train.max_tokens_per_pack"),
        RUN + "eval_episode_interval": To("eval.every_steps", 5),
        RUN + "enable_eval_before_training": To("eval.before_training", False),
        ENGINE + "eval_temperature": To("eval.temperature", 0.6),
        ENGINE + "eval_top_p": To("eval.top_p", 0.95),
        ENGINE + "eval_top_k": To("eval.top_k", 20, positive_or_off),
        RUN + "save_episode_interval": To("checkpoint.every_steps", 200),
        RUN + "enable_resume_training": To("checkpoint.resume", conversion={True: "auto", False: "never"}),
    },
    constants={
        "data.on_overlong": "skip",
        "domains.math.rewards": [shared.BOXED_MATH],
        "grpo.advantage.std": "population",
        "grpo.advantage.eps": 1e-5,
        "grpo.dual_clip": None,
        "grpo.aggregation": "token_mean",
        "train.warmup_steps": 0,
        "train.adam_eps": 1e-8,
    },
    refused={
        "vlrl gives each rank one GPU": "*.gpu_per_process=1",
        "vlrl trains language and vision-language models": f"{RUN}model_type=llm|vlm",
        "name the column in the source's `columns`": f"{ENGINE}vllm_prompt_key=prompt",
        "vlrl finishes each completion within its step": f"""{ENGINE}enable_stage_resume=false
            {RUN}: use_partial_rollout=false use_rollout_manager=false""",
        "vlrl cannot run ChatLearn's agents; rewrite their tools as functions": f"{RUN}task_type=chat",
        "vlrl mixes data by its domains' probabilities": f"{RUN}data_ratio",
        common.MODELS_FILES: "*.megatron_model_cfg.* *.tokenizer_type=HuggingFaceTokenizer *.model_provider_module",
        common.NO_RESUME: f"*.finetune=true {RUN}: consumed_samples=0 load_data_checkpoint_iteration",
        common.ONLY_DEFAULT: f"""{TRAINER}: final_clip_ratio=3 diff_clip_ratio=10 calculate_per_token_loss=true
            trainable=true {RUN}: max_replay_episode=0|1|2 replay_episode_offset=0 stream_data_loader_type=fixed
            raw_chat=false""",
    },
    no_effect={
        "ChatLearn overwrites it with the sum of the prompt and response limits": "*.seq_length",
        common.FEATURE_IS_OFF: """models.*rollout_manager.: mini_response_per_prompt max_rollout_round rollout_ratio
            max_gen_len num_inference_per_prompt enable_thinking max_prompt_tokens_length max_response_tokens_length""",
        common.CHECKPOINT_FORMAT: """*.: load tokenizer_model save_hf no_load_optim no_load_rng no_load_scheduler
            use_checkpoint_opt_param_scheduler max_data_ckpt_nums""",
        common.PROCESSES: f"""env_args.* *.: trainable cpu_per_process num_cpu num_gpu num_replica replica_dp_size
            {RUN}: data_checkpoint_path data_rerank concurrent_setup cpu_schedule_strategy policy_to_regroup_queue
            {ENGINE}: vllm_input_ids_key is_sync_mode""",
        common.PACKING: "*.generation_batch_size *.packing *.max_token_in_packing",
        common.KERNELS: f"""{REFERENCE}bf16 *.: free_gpu_memory.* max_seq_len_to_capture meta_init groupgemm
            use_expandable_segments bucket_size_mb_in_memory_manager""",
        common.LOGGING: f"{LOGS}: log_dir wandb_* tensorboard_dir {RUN}: debug nsys profiler_dir",
    },
)
BACKENDS = {
    "megatron": Table(
        direct={
            ENGINE + "tensor_model_parallel_size": To("rollout.parallel.tensor", 2, count),
            TRAINER + "recompute_granularity": To("train.recompute", "none", shared.RECOMPUTE),
        },
        constants={"train.decay_norms_and_biases": False},
    ),
    "torch": Table(
        direct={
            ENGINE + "tensor_model_parallel_size": To("rollout.parallel.tensor", 1, count),
            TRAINER + "gradient_checkpointing": To("train.recompute", True, {True: "full", False: "none"}),
        },
        constants={"train.decay_norms_and_biases": True, "train.schedule": "constant"},
        no_effect={"ChatLearn's FSDP trainer has no schedule": OPTIMIZER + "min_lr"},
    ),
}


def translate(words: Sequence[str]) -> Translation:
    rest = without_launcher(words, r"python[\d.]*|.*entrypoint\.py|grpo")
    options, overrides = split_options(rest, ("--config-file",))
    if overrides and overrides[0].isalpha():
        raise UserError(f"{overrides[0]}: vlrl imports ChatLearn's grpo only")
    path = Path(options["--config-file"]) if options else None
    given = read_template(path, overrides)
    given.values |= options
    translation = Translation("ChatLearn", RELEASE, given)
    usual = "fsdp" if path and "fsdp" in path.name else "megatron"
    backend = translation.read(RUN + "train_backend", usual, {"megatron": "megatron", "fsdp": "torch"})
    translation.write("train.backend", backend, RUN + "train_backend", "--config-file")
    # Under FSDP, the trainer's `load` is a Hugging Face model too.
    loader = TRAINER if backend == "torch" and translation.read(TRAINER + "load") else ENGINE
    shared.write_model(translation, "model.path", loader + "load")
    translation.apply(TABLE)
    translation.apply(BACKENDS[backend])
    for step in (_data, _reference, _batches, _devices, _optimizer, _records):
        step(translation)
    return translation


def _data(translation: Translation) -> None:
    translation.require(RUN + "data_path")
    for target, key in (("data.train", RUN + "data_path"), ("data.eval", RUN + "eval_data_path")):
        paths = translation.read(key, "", lambda value: value if isinstance(value, list) else str(value).split(","))
        shared.write_data(translation, target, [{"path": str(path).strip()} for path in paths if path], key)
    is_limited = translation.read(ENGINE + "max_response_tokens_length")
    if not is_limited and translation.read(ENGINE + "seq_length", 2048) != 2048:
        fix = "give max_prompt_tokens_length and max_response_tokens_length"
        translation.refuse(ENGINE + "seq_length", common.BY_RELEASE + fix)
    translation.write("domains.math.workers", translation.read("models.reward.num_cpu", 2), "models.reward.num_cpu")


def _reference(translation: Translation) -> None:
    key = REFERENCE + "load"
    if translation.read(key) in (None, translation.read(TRAINER + "load")):
        return
    if translation.value("train.backend") == "megatron" and translation.value("grpo.kl_coef"):
        translation.refuse(key, "vlrl reads no Megatron checkpoint; remove it, and set reference.path to an export")
    else:
        shared.write_model(translation, "reference.path", key)


def _batches(translation: Translation) -> None:
    """ChatLearn's batch sizes count completions."""
    rollout = RUN + "sample_per_episode"
    update = RUN + "train_global_batch_size"
    group = ENGINE + "num_inference_per_prompt"
    completions = translation.read(rollout, 512, count)
    prompts = shared.divide(completions, translation.value("rollout.completions_per_prompt"), rollout, group)
    translation.write("rollout.prompts_per_step", prompts, rollout, group)
    updates = shared.divide(completions, translation.read(update, 512, count), rollout, update)
    translation.write("train.updates_per_step", updates, rollout, update)


def _devices(translation: Translation) -> None:
    is_megatron = translation.value("train.backend") == "megatron"
    ranks_per_model = shared.write_parallel(translation, "train", TRAINER, sequence_default=True) if is_megatron else 1
    tensor = translation.value("rollout.parallel.tensor")
    key = TRAINER + "num_gpu"
    ranks = translation.read(key, None, count)
    translation.write("train.ranks", ranks or max(ranks_per_model, tensor), key)
    if not ranks:
        translation.mark("train.ranks", f"{key} has no value; give the number of GPUs. This is the fewest that fit")
    key = RUN + "colocation"
    roles = translation.read(key, "policy policy_trainer", str)
    translation.write("rollout.colocate", {"policy", "policy_trainer"} <= set(re.findall(r"\w+", roles)), key)
    key = ENGINE + "num_gpu"
    engine_gpus = translation.read(key, None, count)
    if engine_gpus:
        replicas = shared.divide(engine_gpus, tensor, key, "its tensor_model_parallel_size")
        translation.write("rollout.replicas", replicas, key)


def _optimizer(translation: Translation) -> None:
    shared.write_betas(translation, OPTIMIZER, (0.9, 0.95))
    if translation.value("train.backend") != "megatron":
        return
    lowest_key = OPTIMIZER + "min_lr"
    style_key = OPTIMIZER + "lr_decay_style"
    lowest = translation.read(lowest_key, 2e-6, number)
    decays = lowest < translation.value("train.learning_rate")
    schedule = translation.read(style_key, "linear", shared.SCHEDULES) if decays else "constant"
    translation.write("train.schedule", schedule, lowest_key, style_key)
    if decays and style_key not in translation.given:
        translation.mark("train.schedule", "min_lr is below lr, and no lr_decay_style is given; check this choice")
    translation.write("train.min_learning_rate", 0.0 if schedule == "constant" else lowest, lowest_key)


def _records(translation: Translation) -> None:
    switch = LOGS + "enable_tensorboard"
    folder = LOGS + "tensorboard_dir"
    board = translation.read(switch, False, flag) and translation.read(folder, True)
    translation.write("tracking.tensorboard", board, switch, folder)
    switch = LOGS + "enable_wandb"
    project = LOGS + "wandb_project"
    wandb = translation.read(switch, False, flag) and {"project": translation.read(project, "vlrl")}
    translation.write("tracking.wandb", wandb, switch, project)
