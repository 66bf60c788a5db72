"""The loss of `vlrl sft` on the held-out rows that have a response."""

from collections.abc import Callable, Sequence

from vlrl.config import Config
from vlrl.data import Dataset
from vlrl.types import Group, Prompt

SummedLoss = Callable[[Sequence[Group]], tuple[float, float]]
"""It returns the groups' total loss, and their tokens' total weight."""


def held_out_loss(config: Config, rows: Dataset, summed_loss: SummedLoss) -> dict[str, float]:
    """The mean cross-entropy per taught token, and the number of rows behind it. It is empty if there are none."""
    loss = 0.0
    weight = 0.0
    row_count = 0
    for prompts in rows.batches(config.rollout.prompts_per_step):
        groups = [prompt.demonstration for prompt in prompts if prompt.demonstration and _fits(prompt, config)]
        if groups:
            batch_loss, batch_weight = summed_loss(groups)
            loss += batch_loss
            weight += batch_weight
            row_count += len(groups)
    return {"loss": loss / weight, "loss_rows": row_count} if row_count else {}


def _fits(prompt: Prompt, config: Config) -> bool:
    """The data check holds only training rows' responses to the limits."""
    assert prompt.demonstration
    (episode,) = prompt.demonstration.completions
    tokens = len(prompt.demonstration.prompt.token_ids) + len(episode.token_ids)
    return tokens <= config.data.max_prompt_tokens + config.completion_tokens(prompt.domain)
