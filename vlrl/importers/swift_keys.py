"""What becomes of each of ms-swift's arguments."""

from vlrl.importers import common, shared
from vlrl.importers.translation import Table, To, count, positive_or_off, same

RELEASE = "4.6"
# Flags that only one of the two launchers has.
MEGATRON_FLAGS = """--lr --lr_* --min_lr --global_batch_size --micro_batch_size --train_iters --finetune --recompute_*
    --*_model_parallel_size --context_parallel_size --sequence_parallel --save_interval --no_save_* --attention_backend
    --clip_grad --log_interval --*_safetensors --wandb_exp_name"""
TRANSFORMERS_FLAGS = """--learning_rate --per_device_* --gradient_* --deepspeed --fsdp --warmup_* --lr_scheduler_*
    --max_steps --max_grad_norm --save_only_model --optim --run_name --eval_strategy"""
_SCHEDULES = shared.SCHEDULES | {"constant_with_warmup": "constant", "cosine_with_min_lr": "cosine"}
_RATIO_LEVELS = same("token", "sequence") | {"sequence_token": "sequence"}
_VLLM_ARGUMENTS = "enforce_eager max_num_seqs disable_custom_all_reduce disable_cascade_attn"


def _pixels_of_tokens(tokens: int) -> int:
    """Qwen3-VL's limits are given in tokens, of 32 x 32 pixels each."""
    return count(tokens) * 32**2


TABLE = Table(
    direct={
        "--wandb_exp_name": To("name"),
        "--swanlab_exp_name": To("name"),
        "--run_name": To("name"),
        "--model_revision": To("model.revision", conversion=str),
        "--seed": To("seed", 42),
        "--data_seed": To("data.seed", 42),
        "--save": To("output_dir"),
        "--output_dir": To("output_dir"),
        "--torch_dtype": To("model.dtype", "bfloat16", shared.DTYPES),
        "$MIN_PIXELS": To("data.min_pixels", 3136),
        "$MAX_PIXELS": To("data.max_pixels"),
        "$IMAGE_MIN_TOKEN_NUM": To("data.min_pixels", conversion=_pixels_of_tokens),
        "$IMAGE_MAX_TOKEN_NUM": To("data.max_pixels", conversion=_pixels_of_tokens),
        "$FPS": To("data.video.fps"),
        "$FPS_MIN_FRAMES": To("data.video.min_frames"),
        "$FPS_MAX_FRAMES": To("data.video.max_frames"),
        "$VIDEO_MIN_PIXELS": To("data.video.min_pixels"),
        "$VIDEO_MAX_PIXELS": To("data.video.max_pixels"),
        "$VIDEO_MIN_TOKEN_NUM": To("data.video.min_pixels", conversion=_pixels_of_tokens),
        "$VIDEO_MAX_TOKEN_NUM": To("data.video.max_pixels", conversion=_pixels_of_tokens),
        "--model_kwargs.fps": To("data.video.fps"),
        "--model_kwargs.fps_min_frames": To("data.video.min_frames"),
        "--model_kwargs.fps_max_frames": To("data.video.max_frames"),
        "--model_kwargs.video_min_pixels": To("data.video.min_pixels"),
        "--model_kwargs.video_max_pixels": To("data.video.max_pixels"),
        "--max_pixels": To("data.max_pixels"),
        "--model_kwargs.max_pixels": To("data.max_pixels"),
        "--model_kwargs.min_pixels": To("data.min_pixels"),
        "--max_length": To("data.max_prompt_tokens"),
        "--vllm_limit_mm_per_prompt.image": To("data.max_images_per_prompt"),
        "--enable_thinking": To("data.chat_template_args.enable_thinking"),
        "--num_generations": To("rollout.completions_per_prompt", 8, count),
        "--max_completion_length": To("rollout.max_completion_tokens", 512),
        "--temperature": To("rollout.temperature", 0.9),
        "--top_p": To("rollout.top_p", 1.0),
        "--top_k": To("rollout.top_k", -1, positive_or_off),
        "--async_generate": To("rollout.max_lag_steps", False, {False: 0, True: 1}),
        "--importance_sampling_level": To("grpo.ratio_level", "token", _RATIO_LEVELS),
        "--epsilon": To("grpo.clip_low", 0.2),
        "--beta": To("grpo.kl_coef", 0.04),
        "--overlong_filter": To("grpo.overlong_filter", False),
        "--num_iterations": To("train.passes_per_step", 1, count),
        "--weight_decay": To("train.weight_decay", 0.1),
        "--ref_model": To("reference.path"),
        "--save_total_limit": To("checkpoint.keep"),
        "--log_completions": To("tracking.rollout_groups_per_step", False, {True: "all", False: 0}),
    },
    constants={
        "data.on_overlong": "skip",
        "grpo.advantage.std": "sample",
        "grpo.advantage.eps": 1e-4,
        "grpo.dual_clip": None,
        "grpo.kl_estimator": "k3",
        "grpo.count_empty_sequences": True,
        "train.decay_norms_and_biases": False,
    },
    repeats=dict.fromkeys(("--max_new_tokens", "--response_length"), "rollout.max_completion_tokens"),
    refused={
        common.NO_REWARD_MODEL: "--reward_model --reward_model_plugin",
        common.NO_QUANTIZATION: "--bf16=true --quant_method --quant_bits --fp?_format",
        common.ADAMW_ONLY: """--optimizer=adam|default --optim=adamw_torch|adamw_torch_fused|adamw_hf --use_galore=false
            --lisa_activated_layers=0 --vit_lr --aligner_lr --lorap_lr_ratio --weight_decay_incr_style=constant""",
        common.PLAIN_SAMPLING: "--response_prefix --structured_outputs_regex",
        common.PLAIN_LORA: """--use_dora=false --use_rslora=false --lora_bias=none --init_weights=true --modules_to_save
            --target_regex --target_parameters --adapters --ref_adapters --mcore_adapter --mcore_ref_adapter
            --*adapter_load""",
        common.MODELS_FILES: """--new_special_tokens --rope_scaling --use_chat_template=true
            --mcore_*model --init_strategy --task_type=causal_lm --load --ref_load --num_layers --max_model_len
            --template_backend=swift|jinja --add_non_thinking_prefix=true""",
        "vlrl trains the language model, and the tower too or not": """--freeze_llm=false --freeze_parameters
            --freeze_parameters_regex --freeze_parameters_ratio=0 --trainable_parameters*""",
        "vlrl's loss has no such term or mask; grpo.loss takes a function of yours": """--delta --top_entropy_quantile=1
            --off_policy_sequence_mask_delta --chord_sft_dataset --sft_alpha=0 --advantage_reweight --sdar_loss_coef=0
            --enable_dft_loss=false --neftune_noise_alpha --label_smoothing*=0 --mtp_num_layers
            --loss_scale=default|last_round|ignore_empty_think|last_round+ignore_empty_think""",
        "vlrl generates with vLLM; set --use_vllm true in its place": "--use_lmdeploy=false",
        "vlrl's reference stays as it starts": "--sync_ref_model=false",
        "vlrl cannot run ms-swift's schedulers and environments; rewrite them as tools": """--multi_turn_scheduler
            --multi_turn_func --use_gym_env=false --gym_env""",
        "vlrl loads a teacher itself; give --teacher_model": "--teacher_model_server --teacher_adapters",
        "vlrl mixes data by its domains' probabilities, and reads the files themselves": """--interleave_prob
            --cached_dataset --cached_val_dataset --custom_dataset_info --custom_register_path""",
        common.NO_RESUME: "--resume_from_checkpoint=false",
        common.BY_RELEASE + "use --vllm_mode": "--num_infer_workers --vllm_device",
        common.ONLY_DEFAULT: """$VIDEO_* $FPS* $MAX_NUM --: lora_dropout=0|0.05 packing=false streaming=false callbacks
            group_by_length=false remove_unused_columns=false disable_auto_column_mapping=false agent_template norm_bbox
            load_best_model_at_end=false early_stop_interval eval_iters=-1""",
    },
    differs={
        common.NEVER_CUT: "--truncation_strategy=delete",
        "vlrl evaluates on data.eval alone, and uploads nothing": "--eval_use_evalscope=false --push_to_hub=false",
    },
    no_effect={
        common.FEATURE_IS_OFF: """--: tau_pos tau_neg teacher_kl_coef max_turns completion_length_limit_scope
            rollout_importance_sampling_threshold""",
        common.CHECKPOINT_FORMAT: """--: save_safetensors load_safetensors no_save_rng no_load_rng no_load_optim use_hf
            offload_bridge model_type safe_serialization max_shard_size add_version create_checkpoint_symlink merge_lora
            async_save ckpt_format save_on_each_node check_model local_repo_path hub_token hub_model_id""",
        common.PROCESSES: """$: MASTER_* NODE_RANK CUDA_* NCCL_* PYTORCH_* OMP_NUM_THREADS --: *num_workers local_rank
            dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor dataloader_drop_last strict
            dataset_num_proc load_from_cache_file download_mode lazy_tokenize val_dataset_shuffle ddp_timeout use_ray
            ddp_backend ddp_find_unused_parameters device_map max_memory distributed_timeout_minutes""",
        common.PACKING: "--per_device_eval_batch_size --padding_side",
        common.KERNELS: """--: attn_impl experts_impl *gradient_checkpointing_kwargs* vit_gradient_checkpointing fsdp
            zero_hpz_partition_size deepspeed_autotp_size ds3_gather_for_generation use_liger_kernel use_logits_to_keep
            tf32 torch_compile torch_empty_cache_steps manual_gc sleep_level offload_model offload_optimizer
            offload_teacher_model teacher_deepspeed gc_collect_after_offload move_model_batches
            --vllm_: enable_lora max_lora_rank use_async_engine mm_processor_cache_gb data_parallel_size
            pipeline_parallel_size enable_expert_parallel limit_mm_per_prompt.video server_group_port
            server_pass_dataset server_host server_port server_base_url server_timeout""",
        common.LOGGING: """$WANDB_* --: logging_* wandb_* swanlab_* tensorboard_* log_interval log_level log_entropy
            log_rollout_offpolicy_metrics disable_tqdm""",
    },
)
MEGATRON = Table(
    direct={
        "--lr_decay_style": To("train.schedule", "cosine", shared.SCHEDULES),
        "--min_lr": To("train.min_learning_rate", 0.0),
        "--adam_eps": To("train.adam_eps", 1e-8),
        "--clip_grad": To("train.max_grad_norm", 1.0, positive_or_off),
        "--recompute_granularity": To("train.recompute", "selective", shared.RECOMPUTE),
        "--no_save_optim": To("checkpoint.optimizer", False, {True: False, False: True}),
        "--finetune": To("checkpoint.resume", True, {True: "never", False: "auto"}),
    },
    constants={"train.backend": "megatron", "eval.before_training": False},
)
TRANSFORMERS = Table(
    direct={
        "--lr_scheduler_type": To("train.schedule", "cosine", _SCHEDULES),
        "--lr_scheduler_kwargs.min_lr": To("train.min_learning_rate", 0.0),
        "--adam_epsilon": To("train.adam_eps", 1e-8),
        "--max_grad_norm": To("train.max_grad_norm", 1.0, positive_or_off),
        "--gradient_checkpointing": To("train.recompute", True, {True: "full", False: "none"}),
        "--eval_on_start": To("eval.before_training", False),
        "--save_only_model": To("checkpoint.optimizer", False, {True: False, False: True}),
    },
    constants={"checkpoint.resume": "never"},
)
COLOCATED = Table(
    direct={
        "--vllm_tensor_parallel_size": To("rollout.parallel.tensor", 1),
        "--tensor_parallel_size": To("rollout.parallel.tensor"),
        "--vllm_gpu_memory_utilization": To("rollout.vllm.gpu_memory_utilization", 0.9),
        "--vllm_max_model_len": To("rollout.vllm.max_model_len"),
        "--vllm_enable_prefix_caching": To("rollout.vllm.prefix_caching"),
        **{f"--vllm_{name}": To(f"rollout.vllm.args.{name}") for name in _VLLM_ARGUMENTS.split()},
    },
    passed_on={"--vllm_engine_kwargs.": "rollout.vllm.args"},
)
SERVED = Table(
    direct={"--vllm_server_timeout": To("rollout.server.timeout_seconds")},
    no_effect={"it applies to a colocated engine, and this one is a server": " ".join(COLOCATED.direct)},
)
