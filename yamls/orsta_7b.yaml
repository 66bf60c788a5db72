# ROLL's recipe: Qwen2.5-VL-7B on Orsta's math and detection. Policy, reference and vLLM share 32 GPUs.
#   hf download One-RL-to-See-Them-All/Orsta-Data-47k --repo-type dataset --local-dir data/orsta
#   sbatch --nodes 4 pipelines/slurm.sh yamls/orsta_7b.yaml
name: orsta-7b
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
    on_error: zero   # as the source scores a failed reward
    rewards: [math]
    workers: 8
  detection:
    probability: 0.5
    tags: [v3det_train, object365_train, coco_val_multi_test]
    on_error: zero   # as the source scores a failed reward
    rewards: [{type: detection, iou_threshold: average}]   # the rows give the weights and the box frame
    workers: 8
rollout:
  engine: vllm
  prompts_per_step: 256
  completions_per_prompt: 8
  max_completion_tokens: 4096
  temperature: 0.99
  top_p: 0.99
  top_k: 100
grpo:
  advantage: {reward_clip: 10, clip: 10}
  kl_coef: 0.01
train:
  backend: megatron
  ranks: 32
  parallel: {tensor: 4, context: 2, sequence: true}
  steps: 500
  learning_rate: 1.0e-6
  schedule: linear
  weight_decay: 0.01
  recompute: full
reference:
  backend: megatron
  parallel: {tensor: 2, sequence: true}
eval: {every_steps: 10, temperature: 0.99, top_p: 0.99, top_k: 100}
checkpoint: {every_steps: 20}
