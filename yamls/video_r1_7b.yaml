# Video-R1 (Feng et al., 2025): Qwen2.5-VL-7B reasons about clips and images. See docs/video.md.
#   hf download Video-R1/Video-R1-data --repo-type dataset --local-dir data/video_r1
#   (then unzip each archive in the folder that it lies in)
#   pipelines/local.sh yamls/video_r1_7b.yaml
# This is plain GRPO. The paper's bonuses, for beating shuffled frames and for length, are left out.
name: video-r1-7b
model: {path: Video-R1/Qwen2.5-VL-7B-COT-SFT, dtype: bfloat16}
data:
  train:
    - {path: data/video_r1/Video-R1-260k.json, columns: {tag: problem_type}}
  max_pixels: 401408
  video: {max_frames: 16, max_pixels: 100352}   # 128 tokens for each two frames
  max_prompt_tokens: 4096
  on_overlong: skip
  on_bad_row: skip   # a damaged clip is named and left out
  system_prompt_file: assets/prompts/think_answer.txt
domains:
  choice:
    tags: [multiple choice]
    prompt_suffix: Answer with the letter of one option.
    rewards: [choice, format]
  numerical:
    tags: [numerical]
    prompt_suffix: Answer with one number.
    rewards: [accuracy, format]
  ocr:
    tags: [OCR]
    prompt_suffix: Answer with the text itself.
    rewards: [{type: text, metric: wer}, format]
  free_form:
    tags: [free-form]
    rewards: ["examples/video_r1_rewards.py:rouge", format]
  regression:
    tags: [regression]
    prompt_suffix: Answer with one number.
    rewards: ["examples/video_r1_rewards.py:closeness", format]
rollout:
  engine: vllm
  prompts_per_step: 8
  completions_per_prompt: 8
  max_completion_tokens: 768
grpo: {kl_coef: 0.04}
train:
  ranks: 8
  steps: 1200
  learning_rate: 1.0e-6
  schedule: cosine
  weight_decay: 0.01
  max_grad_norm: 5
  recompute: full
checkpoint: {every_steps: 100}
