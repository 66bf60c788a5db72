# The CLEVR recipe on one 80 GB GPU, with no extras installed: full fine-tuning of Qwen2.5-VL-3B's language model.
#   vlrl train yamls/clevr_3b_one_gpu.yaml
name: clevr-3b-one-gpu
model: {path: Qwen/Qwen2.5-VL-3B-Instruct, dtype: bfloat16, freeze_vision: true}
data:
  train: [{path: leonardPKU/clevr_cogen_a_train, limit: 10000}]
  min_pixels: 3136
  max_pixels: 602112
  max_prompt_tokens: 1024
  system_prompt_file: assets/prompts/think_answer.txt
  prompt_suffix: Reason inside <think> </think>, then give just the number inside <answer> </answer>.
domains:
  counting:
    rewards: [accuracy, format]
rollout:
  engine: embedded   # generates with the trainer's own weights, so there is no second copy
  prompts_per_step: 48
  completions_per_prompt: 8
  max_completion_tokens: 512
grpo:
  advantage: {eps: 1.0e-4}
  kl_coef: 0.001
  overlong_filter: true
  count_empty_sequences: true
train:
  backend: torch
  epochs: 1
  updates_per_step: 4
  learning_rate: 1.0e-6
  schedule: cosine
  betas: [0.9, 0.95]
  weight_decay: 0.1
  master_weights: compensated   # no float32 copy of the weights
