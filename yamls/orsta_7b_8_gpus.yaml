# The Orsta recipe on one machine of 8 GPUs with 80 GB each: Qwen2.5-VL-7B under FSDP2, taking turns with vLLM.
#   pip install ".[ray,vllm]"
#   hf download One-RL-to-See-Them-All/Orsta-Data-47k --repo-type dataset --local-dir data/orsta
#   vlrl train yamls/orsta_7b_8_gpus.yaml
name: orsta-7b-8-gpus
model: {path: Qwen/Qwen2.5-VL-7B-Instruct, dtype: bfloat16}
data:
  train:
    - data/orsta/train/train_detection_v3det_4000.parquet
    - data/orsta/train/train_math_mmmath_3539.parquet
  eval:
    - data/orsta/test/test_math_megabench_237.parquet
    - data/orsta/test/test_detection_coco_test_multi_2000.parquet
  min_pixels: 3136
  max_pixels: 1048576
  max_prompt_tokens: 2048
  on_overlong: skip   # as ROLL does
domains:
  math:
    probability: 0.5
    tags: [mm_math, megabench_math]
    rewards: [math]
    workers: 8
  detection:
    probability: 0.5
    tags: [v3det_train, object365_train, coco_val_multi_test]
    rewards: [{type: detection, iou_threshold: average}]
    workers: 8
rollout:
  engine: vllm
  prompts_per_step: 128
  completions_per_prompt: 8
  max_completion_tokens: 2048
grpo: {kl_coef: 0.01}
train:
  ranks: 8
  steps: 500
  learning_rate: 1.0e-6
  schedule: linear
  weight_decay: 0.01
  recompute: full   # so that a pack holds whole groups
eval: {every_steps: 20}
