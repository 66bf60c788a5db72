# InternVL3.5-2B on Geometry3K, on one 80 GB GPU: full fine-tuning of its language model.
#   vlrl train yamls/internvl3_5_2b.yaml
# Only the checkpoints whose names end in -HF are in transformers' own layout.
name: internvl3.5-2b
model: {path: OpenGVLab/InternVL3_5-2B-HF, dtype: bfloat16, freeze_vision: true}
data:
  train: [{path: hiyouga/geometry3k, split: train}]
  eval: [{path: hiyouga/geometry3k, split: test}]
  max_pixels: 1404928       # 6 tiles of 448 x 448 and a thumbnail, in place of 12 and a thumbnail
  max_prompt_tokens: 2304   # each tile takes 256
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
  learning_rate: 1.0e-6
  recompute: full   # so that a pack holds whole groups
eval: {every_steps: 20}
