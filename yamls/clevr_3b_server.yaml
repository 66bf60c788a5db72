# ms-swift's recipe: Qwen2.5-VL-3B counts CLEVR objects. Megatron on 6 GPUs, a vLLM server on 2 more.
#   SERVER_GPUS=6,7 TRAIN_GPUS=0,1,2,3,4,5 pipelines/local.sh yamls/clevr_3b_server.yaml
name: clevr-3b
model: {path: Qwen/Qwen2.5-VL-3B-Instruct, dtype: bfloat16, freeze_vision: true}
data:
  train: [{path: leonardPKU/clevr_cogen_a_train, limit: 10000}]
  min_pixels: 3136
  max_pixels: 602112
  max_prompt_tokens: 8192
  on_overlong: skip
  system_prompt_file: assets/prompts/think_answer.txt
  prompt_suffix: Reason inside <think> </think>, then give just the number inside <answer> </answer>.
domains:
  counting:
    on_error: zero   # as the source scores a failed reward
    rewards: [accuracy, format]
rollout:
  engine: vllm_server
  replicas: 2
  prompts_per_step: 48
  completions_per_prompt: 8
  max_completion_tokens: 2048
grpo:
  advantage: {eps: 1.0e-4}
  kl_coef: 0.001
  overlong_filter: true
  count_empty_sequences: true
train:
  backend: megatron
  ranks: 6
  epochs: 1             # 208 rollouts
  updates_per_step: 4   # of 96 completions
  learning_rate: 1.0e-6
  schedule: cosine
  betas: [0.9, 0.95]
  weight_decay: 0.1
eval: {every_steps: 0, before_training: false}   # the data set has no held-out split
checkpoint: {every_steps: 250, optimizer: false}
tracking: {tensorboard: false, wandb: true, rollout_groups_per_step: all}
