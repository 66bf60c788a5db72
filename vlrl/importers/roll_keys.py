"""What becomes of each option of ROLL's RLVR pipelines."""

from vlrl.importers import common, shared
from vlrl.importers.translation import Table, To, count, positive_or_off, whole

RELEASE = "0.3"
TRAINING = "actor_train.training_args."
TRAIN_STRATEGY = "actor_train.strategy_args.strategy_config."
ENGINE = "actor_infer.strategy_args.strategy_config."
SAMPLING = "actor_infer.generating_args."
TRAINERS = {"megatron_train": "megatron", "deepspeed_train": "torch", "fsdp2_train": "torch", "veomni_train": "torch"}
PG_WORKER = "roll.pipeline.rlvr.actor_pg_worker.ActorPGWorker"
_WORKERS = f"{PG_WORKER}|roll.pipeline.rlvr.actor_worker.ActorWorker|roll.pipeline.base_worker.InferWorker"
_OWN_TEMPLATES = "native|qwen2_5|qwen3|qwen2-vl"  # These apply the model's own chat template.
_ENGINES = {"vllm": "vllm", "hf_infer": "embedded"}
SCHEDULES = {**shared.SCHEDULES, "constant_with_warmup": "constant", "cosine_with_min_lr": "cosine"}

TABLE = Table(
    direct={
        "exp_name": To("name"),
        "seed": To("seed", 42),
        "output_dir": To("output_dir"),
        "actor_train.model_args.dtype": To("model.dtype", "bf16", shared.DTYPES),
        "actor_train.model_args.min_pixels": To("data.min_pixels", 3136),
        "actor_train.model_args.max_pixels": To("data.max_pixels", 1_048_576),
        "actor_train.data_args.image_min_pixels": To("data.min_pixels"),
        "actor_train.data_args.image_max_pixels": To("data.max_pixels"),
        "actor_train.data_args.enable_thinking": To("data.chat_template_args.enable_thinking"),
        "prompt_length": To("data.max_prompt_tokens", 1024, count),
        "actor_infer.strategy_args.strategy_name": To("rollout.engine", "vllm", _ENGINES),
        "rollout_batch_size": To("rollout.prompts_per_step", 128, count),
        "num_return_sequences_in_group": To("rollout.completions_per_prompt", 1, count),
        SAMPLING + "temperature": To("rollout.temperature", 0.95),
        SAMPLING + "top_p": To("rollout.top_p", 0.7),
        SAMPLING + "top_k": To("rollout.top_k", 50, positive_or_off),
        "async_generation_ratio": To("rollout.max_lag_steps", 0, whole),
        ENGINE + "gpu_memory_utilization": To("rollout.vllm.gpu_memory_utilization"),
        ENGINE + "max_model_len": To("rollout.vllm.max_model_len"),
        ENGINE + "enable_prefix_caching": To("rollout.vllm.prefix_caching"),
        ENGINE + "sleep_level": To("rollout.vllm.sleep_level"),
        "reward_clip": To("grpo.advantage.reward_clip", None, positive_or_off),
        "whiten_advantages": To("grpo.advantage.whiten", False),
        "advantage_clip": To("grpo.advantage.clip", None, positive_or_off),
        "importance_sampling": To("grpo.ratio_level", "token", {"token": "token", "seq": "sequence"}),
        "max_len_mask": To("grpo.overlong_filter"),
        "entropy_loss_coef": To("grpo.entropy_coef", 0.0),
        "loss_agg_mode": To("grpo.aggregation", "seq-mean-token-mean", shared.AGGREGATIONS),
        "actor_train.strategy_args.strategy_name": To("train.backend", "fsdp2_train", TRAINERS),
        "max_steps": To("train.steps", 500, count),
        "ppo_epochs": To("train.passes_per_step", 1, count),
        TRAINING + "learning_rate": To("train.learning_rate", 5e-5),
        TRAINING + "lr_scheduler_type": To("train.schedule", "linear", SCHEDULES),
        TRAINING + "weight_decay": To("train.weight_decay", 0.0),
        TRAINING + "adam_epsilon": To("train.adam_eps"),
        TRAINING + "lr_scheduler_kwargs.min_lr": To("train.min_learning_rate"),
        "checkpoint_config.output_dir": To("checkpoint.dir"),
        "save_steps": To("checkpoint.every_steps", 50),
    },
    constants={
        "data.on_overlong": "skip",
        "grpo.advantage.std": "sample",
        "grpo.advantage.eps": 1e-6,
        "grpo.kl_estimator": "k3",
        "train.min_learning_rate": 0.0,
        "train.adam_eps": 1e-8,
        "train.decay_norms_and_biases": False,
    },
    passed_on={ENGINE: "rollout.vllm.args"},
    repeats={
        SAMPLING + "max_new_tokens": "rollout.max_completion_tokens",
        SAMPLING + "num_return_sequences": "rollout.completions_per_prompt",
    },
    refused={
        common.NO_EXTRA_HEADS: "*.mtp_training_mode=disabled",
        common.NO_REWARD_MODEL: "reward.* reward_model.* reward_system_config.* rewards.*.reward_manager_config",
        common.MODELS_FILES: f"""*.model_config_kwargs.* *.data_args.template={_OWN_TEMPLATES}
            global_template={_OWN_TEMPLATES} tag_to_template.*={_OWN_TEMPLATES}""",
        common.ADAMW_ONLY: f"{TRAIN_STRATEGY}optimizer=adam",
        "vlrl's one teacher scores every row, under the student's prompt": "opsd_mode=false teacher.tag_included",
        "vlrl imports ROLL's RLVR pipelines only": "pure_opd_pipeline_type=rlvr|rlvr_vlm",
        "vlrl replays no stored rollouts": "rollout_mock.enable=false",
        common.NO_QUANTIZATION: "*_config.bf16=true *.fp16.enabled=false",
        common.PLAIN_LORA: "*.model_args.additional_target *.model_args.adapter_name_or_path",
        common.NO_CRITIC: "actor_train.model_args.model_type lambd=0.95|1",
        "vlrl has KL as a term of the loss only; set use_kl_loss in its place": "add_token_level_kl=false",
        "vlrl's advantages compare a group's rewards; grpo.advantage.estimator takes a function of yours": """
            whiten_rewards=false reward_scale=false add_len_reward=false rewards.*.response_length_penalty_coef=0""",
        "vlrl's loss has no such term, mask or weight; grpo.loss takes a function of yours": """difficulty_mask=false
            error_max_len_clip=false difficulty_loss_weight=false length_loss_weight=false postive_loss_coef=0
            use_topr_neg_loss_coef=0 use_topr_loss=false use_policy_loss_type=PPO rl_loss_coef=1 l2=0
            *.pg_variant=ppo train_infer_correction.filters train_infer_correction.is_weight.detach=true
            rewards.*.response_filter_config.type=no_filter""",
        "vlrl cannot run ROLL's classes": f"""actor_*.worker_cls={_WORKERS} reference.worker_cls={_WORKERS}
            teacher.worker_cls={_WORKERS}
            user_defined_rollout_loop_cls=roll.distributed.scheduler.user_defined_rollout_loop.UserDefinedRolloutLoop""",
        "filter the files, or use a source's `keep`": "dataset_filter.source dataset_filter.*_difficulty",
        common.BY_TOTAL_REWARD: "*.filter_args.threshold_up=1 *.filter_args.threshold_down=0",
        common.ONLY_DEFAULT: """opd_token_kld_clip use_reward_scaling=false use_reward_norm=false
            *.: custom_data_kwargs_func format_pattern reward_type length_penalty=1 interleave_probs=1.0""",
    },
    differs={
        "vlrl saves to a folder, and uploads nothing": "checkpoint_config.type=file_system",
        common.OFFLOAD: f"{TRAIN_STRATEGY}offload_policy=false",
    },
    no_effect={
        "ROLL overwrites it": f"validation.eval_steps {TRAINING}: num_train_epochs output_dir",
        common.FEATURE_IS_OFF: """value_clip reward_pretrain init_kl_coef kl_penalty target_kl kl_horizon
            enable_reference difficulty_low_threshold difficulty_high_threshold error_max_len_threshold
            *.: lora_rank lora_alpha lora_target is_weight.enabled is_weight.weight_type is_weight.upper_bound""",
        common.CHECKPOINT_FORMAT: f"{TRAINING}save_hf_model max_ckpt_to_keep",
        common.PROCESSES: """hydra.* deepspeed_zero* *system_envs* rpc_timeout num_nodes base_dir num_gpus_per_node
            model_download_type max_additional_running_prompts is_use_additional_prompts alive_check_interval
            *.: backend_timeout preprocessing_num_workers max_concurrency num_gpus_per_worker dataloader_num_workers
            dataset_type cache_path world_size device_mapping""",
        "vlrl's rewards need no model": "rewards.*.model_args.model_name_or_path",
        common.PACKING: """val_batch_size *.: infer_batch_size use_dynamic_batching_in_* use_sequence_packing
            max_tokens_per_microbatch_in_* sequence_length_round_in_* sequence_packing_args.*""",
        common.KERNELS: f"""*old_logprobs_recompute is_num_return_sequences_expand generate_opt_level offload_backend
            max_running_requests model_update_buffer_size_mb is_offload_states is_offload_optimizer_states_in_train_step
            {TRAINING}: bf16 tf32 *.: strategy_config flash_attn disable_gradient_checkpointing offload_nccl
            gradient_checkpointing_use_reentrant logits_in_fp32 use_logits_chunking logits_chunk_size offload_policy
            zero_optimization.* train_micro_batch_size_per_gpu bf16.enabled
            *.fp16.: *loss_scale* initial_scale_power hysteresis""",
        common.LOGGING: """logging_dir logging_steps tracker_kwargs.* rollout_dump_dir save_logging_board_dir
            profiler_* report_length_and_rewards dump_run_name otlp_output_dir""",
    },
)
