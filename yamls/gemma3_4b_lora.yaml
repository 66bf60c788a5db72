# Gemma 3 4B on Geometry3K, with LoRA, on one 80 GB GPU.
#   pip install ".[lora]"
#   hf auth login   # after accepting the model's terms on its page
#   vlrl train yamls/gemma3_4b_lora.yaml
name: gemma3-4b-lora
model:
  path: google/gemma-3-4b-it
  dtype: bfloat16
  freeze_vision: true
  lora: {rank: 32, alpha: 64}
data:
  train: [{path: hiyouga/geometry3k, split: train}]
  eval: [{path: hiyouga/geometry3k, split: test}]
  max_prompt_tokens: 1024   # Gemma 3 sees every image at 896 x 896, as 256 tokens
  prompt_suffix: Reason step by step, and put the final answer in \boxed{}.
domains:
  geometry:
    rewards: [math]
rollout:
  prompts_per_step: 32
  completions_per_prompt: 8
  max_completion_tokens: 2048
grpo: {clip_high: 0.28, aggregation: token_mean}
train:
  epochs: 3
  learning_rate: 1.0e-5
  recompute: full   # so that a pack holds whole groups
eval: {every_steps: 20}
