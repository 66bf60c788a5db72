# DeepEyes (Zheng et al., 2025): Qwen2.5-VL-7B learns to zoom before it answers. See docs/tools.md.
#   hf download ChenShawn/DeepEyes-Datasets-47k --repo-type dataset --local-dir data/deepeyes
#   sbatch --nodes 4 pipelines/slurm.sh yamls/deepeyes_7b.yaml
# The paper has a model judge the answers. For that, put the `judge` reward in the place of `accuracy`.
name: deepeyes-7b
model: {path: Qwen/Qwen2.5-VL-7B-Instruct, dtype: bfloat16}
data:
  train: data/deepeyes/*.parquet
  max_pixels: 4014080   # 5,120 tokens
  max_prompt_tokens: 8192
  on_overlong: skip   # as verl does
domains:
  all:   # rows with an empty `env_name` get no tool
    tools: [{type: zoom, name: image_zoom_in_tool}]
    max_turns: 5
    max_turn_tokens: 10240
    rewards:
      - {type: accuracy, weight: 0.8}
      - {type: format, weight: 0.2}   # within a group, the same as the paper's -0.2 for broken tags
      - {type: tool_use, weight: 1.2}
    workers: 16
rollout:
  engine: vllm
  prompts_per_step: 256
  completions_per_prompt: 16
  max_completion_tokens: 20480
grpo: {aggregation: token_mean}
train:
  ranks: 32
  steps: 80
  learning_rate: 1.0e-6
  recompute: full
checkpoint: {every_steps: 8}
