# All eight of Orsta's tasks, with the settings of its paper: Qwen2.5-VL-7B on 8 GPUs with 80 GB each.
#   pip install ".[ray,vllm]"
#   hf download One-RL-to-See-Them-All/Orsta-Data-47k --repo-type dataset --local-dir data/orsta
#   vlrl train yamls/orsta_all_tasks.yaml
# Scores differ a little from the paper's: its grader needs a boxed answer, and takes an anagram for the right word.
name: orsta-all-tasks
model: {path: Qwen/Qwen2.5-VL-7B-Instruct, dtype: bfloat16, freeze_vision: true}
data:   # Each row names its own verifier, which serves as its tag.
  train: [{path: data/orsta/train/*.parquet, columns: {tag: reward_model.verifier}}]
  eval: [{path: data/orsta/test/*.parquet, columns: {tag: reward_model.verifier}}]
  min_pixels: 3136
  max_pixels: 1048576
  max_prompt_tokens: 8192
  on_overlong: skip
domains:   # Both rewards weigh accuracy and format as each row asks.
  boxes:   # Detection and grounding.
    tags: [detection]
    rewards: [{type: detection, iou_threshold: dynamic}]
    workers: 8
  reasoning:   # Math, puzzles, science, charts, counting and OCR.
    tags: ["*"]
    rewards: [orsta_math]
    workers: 8
    prompt_suffix: |-

      Reason step by step, and answer in this form:
      <think>
      your reasoning
      </think>
      <answer>
      \boxed{your answer}
      </answer>
rollout:
  engine: vllm
  prompts_per_step: 1024
  completions_per_prompt: 8
  max_completion_tokens: 2048
grpo: {clip_low: 0.2, clip_high: 0.28, aggregation: token_mean, kl_coef: 0}
train:
  ranks: 8
  epochs: 3
  learning_rate: 1.0e-6
  warmup_steps: 7   # 5% of the run
  recompute: full
eval: {every_steps: 10, temperature: 0.0}
