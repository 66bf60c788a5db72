# A template with the sections and kinds of keys that ChatLearn's own have, and values of its own.
runtime_args:
  rollout_backend: vllm
  use_partial_rollout: false
  colocation: [policy, policy_trainer, ref_policy]
  output_dir: runs/whole
  data_checkpoint_path: ${runtime_args.output_dir}/rows
  num_inference_per_prompt: 4
  train_micro_batch_size: 2
  data_shuffle: true
  data_rerank: false
  max_replay_episode: 2
  log_args_dict: {log_dir: logs, enable_wandb: false, wandb_project: sums, wandb_id: one, wandb_resume: never}
models:
  policy_trainer:
    load: Qwen/Qwen3-8B
    trainable: true
    gpu_per_process: 1
    free_gpu_memory: {offload_weights: false, offload_optimizer_states: true, free_grad_buffers: true}
    optimizer: {lr: 1e-6, clip_grad: 2}
    tokenizer_type: HuggingFaceTokenizer
    tokenizer_model: ${models.policy.load}
    expert_model_parallel_size: 1
    moe_router_force_load_balancing: false
    use_distributed_optimizer: true
    use_expandable_segments: true
    fsdp_size: 4
    packing: true
    save_hf: false
  ref_policy:
    load: ${models.policy_trainer.load}
    trainable: false
    bf16: true
    num_gpu: ${models.policy_trainer.num_gpu}
    tensor_model_parallel_size: 1
    context_parallel_size: 1
    sequence_parallel: false
    max_token_in_packing: 4096
    meta_init: true
    groupgemm: false
  policy:
    num_inference_per_prompt: ${runtime_args.num_inference_per_prompt}
    max_prompt_tokens_length: 300
    max_response_tokens_length: 900
    vllm_prompt_key: prompt
    vllm_input_ids_key: input_ids
    enable_stage_resume: false
  reward: {num_cpu: 3, cpu_per_process: 1, generation_batch_size: 32}
  rollout_manager: {num_cpu: 2, cpu_per_process: 2, generation_batch_size: 32}
  partial_rollout_manager:
    load: ${models.policy_trainer.load}
    num_cpu: 2
    mini_response_per_prompt: 2
    max_rollout_round: 2
    rollout_ratio: [0.25, 0.75]
