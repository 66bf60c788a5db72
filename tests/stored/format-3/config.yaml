seed: 7
output_dir: run
model: {path: base}
data:
  train: {path: rows.jsonl, holdout: 0.25}
  max_prompt_tokens: 128
  workers: 1
domains:
  toy: {rewards: ["rewards.py:letters"], workers: 0}
rollout: {prompts_per_step: 3, completions_per_prompt: 6, max_completion_tokens: 4}
grpo: {kl_coef: 0.01, loss: {type: sapo, tau_pos: 1.0}}
train: {steps: 2, learning_rate: 0.01}
eval: {completions_per_prompt: 2}
guards: {max_reward_error_rate: null}
tracking: {tensorboard: false, rollout_groups_per_step: 1}
