# A real pretrained model on a CPU: SmolVLM-256M counts the quick start's shapes.
#   vlrl demo   # draws the scenes
#   vlrl train yamls/smolvlm.yaml
# The vision tower takes about 3 s per image on two cores, so this run sees only 104 images.
name: smolvlm
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  dtype: float32
  freeze_vision: true
  processor_args: {do_image_splitting: false, do_resize: false}   # one tile in place of up to 17, resized once
data:
  train: output/demo/scenes/counting-train.parquet
  eval: [{path: output/demo/scenes/counting-test.parquet, limit: 32}]
  max_prompt_tokens: 256
  prompt_suffix: Answer with one digit.
domains:
  counting:
    rewards: [accuracy]
    workers: 1
rollout:
  prompts_per_step: 4
  completions_per_prompt: 16   # cheap: they share the image and the prompt
  max_completion_tokens: 4
train:
  steps: 10
  learning_rate: 1.0e-5
checkpoint: {every_steps: 0}
