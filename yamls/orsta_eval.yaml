# Evaluation only, on one GPU: math accuracy and COCO AP on Orsta's held-out files (see orsta_7b.yaml for the download).
#   vlrl eval yamls/orsta_eval.yaml
#   vlrl eval yamls/orsta_eval.yaml name=trained model.path=output/orsta-7b/model
name: orsta-eval
model: {path: Qwen/Qwen2.5-VL-7B-Instruct}
data:
  eval:
    - data/orsta/test/test_math_megabench_237.parquet
    - data/orsta/test/test_detection_coco_test_multi_2000.parquet
  min_pixels: 3136
  max_pixels: 1048576
  max_prompt_tokens: 2048
  on_overlong: skip   # the same rows as in orsta_7b.yaml
domains:
  math:
    tags: [mm_math, megabench_math]
    rewards: [math]
  detection:
    tags: [v3det_train, object365_train, coco_val_multi_test]
    rewards: [{type: detection, iou_threshold: average}]
rollout:
  engine: vllm
  replicas: 1   # one for each GPU
  max_completion_tokens: 4096
eval: {temperature: 0.0}
