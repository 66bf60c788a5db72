# A real pretrained model on real photos, on a CPU: SmolVLM-256M learns to tell blood cells apart.
#   git clone https://github.com/Shenggan/BCCD_Dataset
#   python pipelines/prepare_data.py bccd BCCD_Dataset data/bccd
#   vlrl train yamls/smolvlm_cells.yaml
# Tune with data.eval=data/bccd/val.parquet, so that the test photos stay held out.
name: smolvlm_cells
seed: 7
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  dtype: float32
  freeze_vision: true
  processor_args: {do_image_splitting: false, do_resize: false}   # one tile in place of up to 17, resized once
data:
  train: data/bccd/train.parquet
  eval: data/bccd/test.parquet
  max_prompt_tokens: 256
  prompt_suffix: Answer with the letter.
domains:   # one per class, so that every step is balanced and none favours a letter
  red: {tags: [RBC], rewards: [choice], workers: 1}
  white: {tags: [WBC], rewards: [choice], workers: 1}
  platelet: {tags: [Platelets], rewards: [choice], workers: 1}
rollout:
  prompts_per_step: 9
  completions_per_prompt: 16   # cheap: they share the image and the prompt
  max_completion_tokens: 3     # it writes "Answer: B"
  temperature: 2.5             # with top_k, so that it tries the letters that it is biased against
  top_k: 3
train:
  steps: 20
  learning_rate: 3.0e-6        # at 1e-5, one update puts it on one letter for good
  warmup_steps: 6
  betas: [0.5, 0.99]
checkpoint: {every_steps: 0}
