"""What becomes of each of verl's options."""

from vlrl.importers import common, shared
from vlrl.importers.translation import Table, To, count, number, positive_or_off, same, under, whole

RELEASE = "0.9"
MODEL, ACTOR, ROLLOUT, REFERENCE = under("actor_rollout_ref.", "model.", "actor.", "rollout.", "ref.")
OPTIMIZER = ACTOR + "optim."
VALIDATION = ROLLOUT + "val_kwargs."
CORRECTION = "algorithm.rollout_correction."
OVERRIDES = OPTIMIZER + "override_optimizer_config."
_BY_TOKEN = {True: "token_mean", False: "seq_mean_token_mean"}
_TRANSFORMER = ACTOR + "megatron.override_transformer_config."
_VLLM_ARGUMENTS = "max_num_batched_tokens max_num_seqs enable_chunked_prefill enforce_eager scheduling_policy"
_PASSED_TO_VLLM = {ROLLOUT + name: To(f"rollout.vllm.args.{name}") for name in _VLLM_ARGUMENTS.split()}

TABLE = Table(
    direct={
        "trainer.experiment_name": To("name"),
        "data.seed": To("seed"),
        "trainer.default_local_dir": To("output_dir"),
        ROLLOUT + "dtype": To("model.dtype", "bfloat16", shared.DTYPES),
        ACTOR + "freeze_vision_tower": To("model.freeze_vision", False),
        "data.mm_processor_kwargs.min_pixels": To("data.min_pixels"),
        "data.mm_processor_kwargs.max_pixels": To("data.max_pixels"),
        "data.max_prompt_length": To("data.max_prompt_tokens", 512),
        ROLLOUT + "limit_images": To("data.max_images_per_prompt"),
        ROLLOUT + "name": To("rollout.engine", "vllm", {"vllm": "vllm", "hf": "embedded"}),
        "data.train_batch_size": To("rollout.prompts_per_step", 1024, count),
        ROLLOUT + "n": To("rollout.completions_per_prompt", 1),
        "data.max_response_length": To("rollout.max_completion_tokens", 512),
        ROLLOUT + "response_length": To("rollout.max_completion_tokens"),
        ROLLOUT + "temperature": To("rollout.temperature", 1.0),
        ROLLOUT + "top_p": To("rollout.top_p", 1.0),
        ROLLOUT + "top_k": To("rollout.top_k", -1, positive_or_off),
        ROLLOUT + "tensor_model_parallel_size": To("rollout.parallel.tensor", 2),
        ROLLOUT + "gpu_memory_utilization": To("rollout.vllm.gpu_memory_utilization", 0.5),
        ROLLOUT + "max_model_len": To("rollout.vllm.max_model_len"),
        ROLLOUT + "enable_prefix_caching": To("rollout.vllm.prefix_caching"),
        **_PASSED_TO_VLLM,
        "algorithm.norm_adv_by_std_in_grpo": To("grpo.advantage.scale", True, {True: "group", False: "none"}),
        REFERENCE + "model.path": To("reference.path"),
        ACTOR + "clip_ratio_c": To("grpo.dual_clip", 3.0),
        ACTOR + "kl_loss_type": To("grpo.kl_estimator", "low_var_kl", shared.KL_ESTIMATORS),
        ACTOR + "entropy_coeff": To("grpo.entropy_coef", 0.0),
        ACTOR + "loss_agg_mode": To("grpo.aggregation", "token-mean", shared.AGGREGATIONS),
        ACTOR + "use_token_level_loss": To("grpo.aggregation", conversion=_BY_TOKEN),
        ACTOR + "ppo_epochs": To("train.passes_per_step", 1),
        OPTIMIZER + "lr": To("train.learning_rate", 1e-6, number),
        OPTIMIZER + "betas": To("train.betas", [0.9, 0.999]),
        OPTIMIZER + "eps": To("train.adam_eps", 1e-8),
        OVERRIDES + "eps": To("train.adam_eps"),
        OVERRIDES + "adam_eps": To("train.adam_eps"),
        OVERRIDES + "betas": To("train.betas"),
        OPTIMIZER + "weight_decay": To("train.weight_decay", 0.01),
        ACTOR + "ppo_max_token_len_per_gpu": To("train.max_tokens_per_pack"),
        "trainer.val_before_train": To("eval.before_training", True),
        VALIDATION + "n": To("eval.completions_per_prompt", 1),
        VALIDATION + "top_p": To("eval.top_p", 1.0),
        VALIDATION + "top_k": To("eval.top_k", -1, positive_or_off),
        "trainer.save_freq": To("checkpoint.every_steps", -1, lambda steps: max(0, whole(steps))),
        "trainer.resume_mode": To("checkpoint.resume", "auto", {"auto": "auto", "disable": "never"}),
        "trainer.max_actor_ckpt_to_keep": To("checkpoint.keep"),
        ACTOR + "checkpoint.save_contents": To("checkpoint.optimizer", conversion=lambda parts: "optimizer" in parts),
    },
    constants={"grpo.advantage.std": "sample", "grpo.advantage.eps": 1e-6},
    passed_on={
        "data.apply_chat_template_kwargs.": "data.chat_template_args",
        ROLLOUT + "engine_kwargs.vllm.": "rollout.vllm.args",
    },
    repeats={
        ROLLOUT + "prompt_length": "data.max_prompt_tokens",
        "reward_model.reward_kwargs.max_resp_len": "rollout.max_completion_tokens",
        "reward.reward_kwargs.max_resp_len": "rollout.max_completion_tokens",
    },
    refused={
        "vlrl has KL as a term of the loss only; set it to False, and actor.use_kl_loss to True": """
            algorithm.use_kl_in_reward=false algorithm.kl_ctrl.type=fixed""",
        common.NO_CRITIC: "critic.enable=false algorithm.use_pf_ppo=false",
        common.NO_REWARD_MODEL: "*reward_model.enable=false *sandbox_fusion.url",
        "vlrl cannot run verl's classes; rewrite a reward or a tool as a function (docs/rewards.md)": f"""
            reward_model.reward_manager=naive|dapo|prime|remote|rate_limited *reward_manager.source=register
            *reward_manager.name=naive|dapo|gdpo|prime|remote|rate_limited data.custom_cls.path {MODEL}external_lib
            {ROLLOUT}agent.: default_agent_loop=single_turn_agent|tool_agent agent_loop_config_path""",
        common.ADAMW_ONLY: f"{OPTIMIZER}: optimizer=AdamW|adamw|adam name=AdamW weight_decay_incr_style=constant",
        common.MODELS_FILES: f"data.tokenizer {MODEL}: hf_config_path custom_chat_template override_config.*rope*",
        common.PLAIN_LORA: f"{MODEL}: lora.type=lora lora_adapter_path lora.adapter_path",
        "vlrl weights tokens by their importance, and rejects no sequence": f"""
            {CORRECTION}: rollout_rs bypass_mode=false rollout_is_batch_normalize=false loss_type=ppo_clip""",
        common.NO_EXTRA_HEADS: "*.: mtp.enable*=false freeze_moe_router=false enable_rollout_routing_replay=false",
        common.BY_TOTAL_REWARD: "algorithm.filter_groups.metric=score|seq_reward|seq_final_reward",
        common.ONLY_DEFAULT: f"""*.qat.enable=false *.load_weight=true trainer.v1.trainer_mode=sync
            {ACTOR}: loss_scale_factor optim.total_training_steps=-1
            data.: image_patch_size=14|16 return_multi_modal_inputs=true
            {ROLLOUT}: logprobs_mode=processed_logprobs skip_rollout=false over_sample_rate=0 nnodes=0
            {ROLLOUT}multi_turn.: format=hermes max_parallel_calls=1 max_tool_response_length=256
            tool_response_truncate_side=middle use_inference_chat_template=false""",
    },
    differs={
        "vlrl runs on CUDA GPUs": "trainer.device=cuda",
        "vlrl generates on the trainer's GPUs unless rollout.colocate is false": "actor_rollout_ref.hybrid_engine=true",
        common.OFFLOAD: f"{ACTOR}fsdp_config.offload_policy=false {MODEL}enable_activation_offload=false",
    },
    no_effect={
        common.FEATURE_IS_OFF: f"""distillation.enabled trainer.resume_from_path *custom_reward_function.name
            algorithm.: kl_ctrl.kl_coef kl_ctrl.horizon kl_ctrl.target_kl kl_penalty *.rollout_is_threshold
            critic.: optim.lr model.path model.enable_gradient_checkpointing ppo_max_token_len_per_gpu
            {ACTOR}: tau_pos tau_neg {MODEL}: lora.rank lora.alpha
            {ACTOR}policy_loss.: clip_cov_ratio clip_cov_lb clip_cov_ub kl_cov_ratio ppo_kl_coef
            {ROLLOUT}multi_turn.: enable tool_config_path max_assistant_turns max_user_turns""",
        "verl's async mode is still on-policy, as is vlrl at rollout.max_lag_steps 0": ROLLOUT + "mode",
        "vlrl always mixes the groups of a step's updates": ACTOR + "shuffle",
        common.PROCESSES: f"""ray_kwargs.* ray_init.* hydra.* transfer_queue.enable {ROLLOUT}n_gpus_per_node
            *.: use_shm num_workers launch_reward_fn_async _target_ nccl_timeout
            data.: filter_overlong_prompts_workers dataloader_num_workers val_batch_size validation_shuffle
            return_raw_chat return_raw_input_ids return_full_prompt
            trainer.: use_v1 ray_wait_register_center_timeout use_legacy_worker_impl esi_redundant_time""",
        common.CHECKPOINT_FORMAT: """*.: checkpoint.load_contents checkpoint.async_save use_mbridge vanilla_mbridge
            use_dist_checkpointing dist_checkpointing_path use_checkpoint_opt_param_scheduler default_hdfs_dir
            del_local_ckpt_after_load max_critic_ckpt_to_keep remove_previous_ckpt_in_save""",
        common.PACKING: """*micro_batch_size_per_gpu *use_dynamic_bsz *.log_prob_max_token_len_per_gpu
            trainer.balance_batch *.use_prefix_grouper *.ulysses_parallel_size""",
        common.KERNELS: f"""*.: strategy param_offload optimizer_offload grad_offload offload_policy forward_prefetch
            forward_only data_parallel_size data_parallel_shard_size tensor_parallel_size expert_parallel_size
            use_fused_kernels impl_backend tiled_mlp.* use_liger entropy_checkpointing entropy_from_logits_with_chunking
            optimizer_impl foreach fused {ROLLOUT}: load_format layered_summon multi_stage_wake_up enable_sleep_mode
            *update_weights_bucket_megabytes checkpoint_engine.backend cudagraph_capture_sizes calculate_log_probs""",
        common.LOGGING: f"""*profiler.* {ACTOR}calculate_entropy {ROLLOUT}: disable_log_stats trace.* prometheus.*
            trainer.: project_name log_val_generations val_generations_to_log_to_wandb rollout_data_dir
            validation_data_dir profile_steps npu_profile.*""",
    },
)
FSDP = Table(
    direct={
        MODEL + "enable_gradient_checkpointing": To("train.recompute", True, {True: "full", False: "none"}),
        OPTIMIZER + "lr_scheduler_type": To("train.schedule", "constant", same("constant", "cosine")),
        OPTIMIZER + "warmup_style": To("train.schedule", conversion=same("constant", "cosine")),
    },
    constants={"train.decay_norms_and_biases": True},
    no_effect={"it belongs to the Megatron strategy": f"{OPTIMIZER}: lr_decay_style min_lr"},
)
# Two more engines on FSDP2, each with names of its own for the schedule.
ON_FSDP = {
    "veomni": Table(
        direct={
            OPTIMIZER + "lr_scheduler_type": To("train.schedule", "cosine", shared.SCHEDULES),
            OPTIMIZER + "lr_min": To("train.min_learning_rate"),
        },
    ),
    "torchtitan": Table(direct={OPTIMIZER + "decay_type": To("train.schedule", "linear", shared.SCHEDULES)}),
}
MEGATRON = Table(
    direct={
        OPTIMIZER + "lr_decay_style": To("train.schedule", "constant", shared.SCHEDULES),
        OPTIMIZER + "min_lr": To("train.min_learning_rate", 0.0),
        _TRANSFORMER + "recompute_granularity": To("train.recompute", "none", shared.RECOMPUTE),
    },
    constants={"train.decay_norms_and_biases": False},
    no_effect={"it belongs to the FSDP strategy": MODEL + "enable_gradient_checkpointing"},
)
