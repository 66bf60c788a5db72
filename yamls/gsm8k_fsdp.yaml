# verl's recipe, with FSDP: Qwen2.5-0.5B on GSM8K. The trainer and vLLM share 8 GPUs.
#   python pipelines/prepare_data.py gsm8k data/gsm8k
#   pipelines/local.sh yamls/gsm8k_fsdp.yaml
name: gsm8k-fsdp
model: {path: Qwen/Qwen2.5-0.5B-Instruct, dtype: bfloat16}
data:
  train: data/gsm8k/train.parquet
  eval: data/gsm8k/test.parquet
  max_prompt_tokens: 512
  on_overlong: skip   # as verl does
domains:
  gsm8k:
    tags: [openai/gsm8k]
    on_error: zero   # as the source scores a failed reward
    rewards: [gsm8k]
rollout:
  engine: vllm
  prompts_per_step: 128
  completions_per_prompt: 5
  max_completion_tokens: 1024
  vllm: {args: {max_num_batched_tokens: 10240}}
grpo: {clip_high: 0.28, dual_clip: 10, aggregation: token_mean}
train:
  backend: torch
  ranks: 8
  steps: 2              # the recipe is a trial run; to learn, add train.steps=null train.epochs=15 checkpoint.every_steps=50
  updates_per_step: 4   # of 32 prompts
  learning_rate: 1.0e-6
  weight_decay: 0.1
  decay_norms_and_biases: true
  recompute: full
  offload: none         # a model this small fits beside vLLM
eval: {temperature: 1.0, top_p: 0.7}
checkpoint: {every_steps: 0}
