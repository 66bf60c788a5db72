# ChatLearn's recipe: Qwen3-8B on MATH. Megatron and vLLM share 8 GPUs, which have 140 GB each in the original.
# On smaller ones, add train.recompute=full.
#   python pipelines/prepare_data.py math data/math
#   pipelines/local.sh yamls/math_8b.yaml
name: math-8b
model: {path: Qwen/Qwen3-8B, dtype: bfloat16}
data:
  train: data/math/train.parquet
  eval: data/math/test.parquet
  max_prompt_tokens: 1024
  on_overlong: skip   # as ChatLearn does
  chat_template_args: {enable_thinking: false}
domains:
  math:
    on_error: zero   # as the source scores a failed reward
    rewards: [{type: math, require_boxed: true}]
rollout:
  engine: vllm
  prompts_per_step: 64
  completions_per_prompt: 32
  max_completion_tokens: 2048
  vllm: {gpu_memory_utilization: 0.75}
grpo:
  advantage: {std: population, eps: 1.0e-5}
  aggregation: token_mean
train:
  backend: megatron
  ranks: 8
  parallel: {tensor: 2, sequence: true}
  steps: 50
  learning_rate: 2.0e-6
  betas: [0.9, 0.95]
  weight_decay: 0.01
  max_tokens_per_pack: 8192
eval: {every_steps: 1, temperature: 0.6, top_p: 0.95, top_k: 20}
checkpoint: {every_steps: null}   # only at the end
