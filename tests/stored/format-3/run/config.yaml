name: run
seed: 7
output_dir: run
model:
  path: base
  revision: null
  dtype: auto
  box_frame: null
  processor_args: {}
  freeze_vision: false
  vision_cache_gib: 4.0
  lora: null
data:
  train:
  - path: rows.jsonl
    seeds: null
    tag: null
    limit: null
    split: null
    image_root: null
    template: null
    holdout: 0.25
    decimal_comma: null
    keep: null
    columns:
      prompt: null
      images: null
      videos: null
      ground_truth: null
      tag: null
      options: null
      system: null
      response: null
      context: null
      history: null
      tools: null
      unused: []
  eval: []
  seed: 42
  min_pixels: null
  max_pixels: null
  video:
    fps: null
    min_frames: null
    max_frames: null
    min_pixels: null
    max_pixels: null
  max_prompt_tokens: 128
  max_images_per_prompt: 16
  on_overlong: error
  on_bad_row: error
  taught_turns: all
  system_prompt_file: null
  prompt_suffix: null
  chat_template_args: {}
  workers: 1
  timeout_seconds: 60.0
  cache_dir: null
domains:
  toy:
    probability: null
    tags: []
    system_prompt_file: null
    prompt_suffix: null
    chat_template_args: null
    min_pixels: null
    max_pixels: null
    video: null
    max_completion_tokens: null
    workers: 0
    concurrency: 1
    timeout_seconds: 10.0
    retries: 0
    on_error: mask
    rewards:
    - type: rewards.py:letters
      name: null
      weight: 1.0
      per: sample
      only_if_correct: false
    tools: []
    environment: null
    max_turns: 5
    max_turn_tokens: null
    max_tool_images: 8
rollout:
  engine: embedded
  prompts_per_step: 3
  completions_per_prompt: 6
  max_completion_tokens: 4
  temperature: 1.0
  top_p: 1.0
  top_k: null
  max_lag_steps: 0
  colocate: true
  replicas: auto
  parallel:
    tensor: 1
  weight_transfer: auto
  vllm:
    gpu_memory_utilization: 0.8
    max_model_len: null
    prefix_caching: true
    sleep_level: 2
    args: {}
  server:
    url: http://127.0.0.1:8000
    token_env: VLRL_SERVER_TOKEN
    timeout_seconds: 600.0
    concurrency: 16
grpo:
  loss:
    type: sapo
    tau_pos: 1.0
    tau_neg: 1.05
  advantage:
    estimator: grpo
    scale: group
    std: sample
    eps: 1.0e-06
    reward_clip: null
    whiten: false
    clip: null
  ratio_level: token
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: null
  kl_coef: 0.01
  kl_estimator: k3
  entropy_coef: 0.0
  aggregation: seq_mean_token_mean
  overlong_filter: false
  count_empty_sequences: false
  overlong_buffer: null
  dynamic_sampling_attempts: 1
  importance_cap: auto
  importance_mode: truncate
  distill: null
train:
  backend: torch
  ranks: 1
  parallel:
    tensor: 1
    pipeline: 1
    context: 1
    sequence: false
  steps: 2
  epochs: null
  updates_per_step: 1
  passes_per_step: 1
  learning_rate: 0.01
  schedule: constant
  warmup_steps: 0
  min_learning_rate: 0.0
  betas:
  - 0.9
  - 0.999
  adam_eps: 1.0e-08
  weight_decay: 0.0
  decay_norms_and_biases: false
  max_grad_norm: 1.0
  master_weights: auto
  max_tokens_per_pack: auto
  recompute: none
  offload: auto
  compile: auto
reference:
  backend: null
  parallel: null
  path: null
  colocate: true
  ranks: null
  max_tokens_per_pack: null
  offload: auto
placement:
  device: auto
  ray_address: null
  timeout_seconds: 1800.0
  max_restarts: 3
eval:
  every_steps: null
  before_training: true
  completions_per_prompt: 2
  max_completion_tokens: null
  temperature: null
  top_p: 1.0
  top_k: null
  blind: false
checkpoint:
  dir: null
  every_steps: 50
  keep: 2
  keep_best: null
  optimizer: true
  resume: auto
tracking:
  tensorboard: false
  wandb: false
  rollout_groups_per_step: 1
guards:
  max_reward_error_rate: null
  max_logprob_gap: auto
  patience: 3
