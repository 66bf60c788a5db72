"""How token losses are averaged into an update's loss."""

from torch import Tensor

from vlrl.config.sections.grpo import GrpoConfig


def loss_weights(lengths: Tensor, truncated: Tensor, config: GrpoConfig, max_completion_tokens: int) -> Tensor:
    """For each completion of a whole update, the weight of each of its tokens in the loss.

    With the denominators fixed here, a pack's loss is a plain sum, and no split of the update changes the gradient.
    """
    lengths = lengths.double()
    if config.overlong_filter:
        lengths = lengths.masked_fill(truncated, 0)
    is_counted = (lengths > 0).double()
    completion_count = len(lengths) if config.count_empty_sequences else float(is_counted.sum())
    completion_count = max(1.0, completion_count)

    if config.aggregation == "token_mean":
        return is_counted / lengths.sum().clamp(min=1)
    if config.aggregation == "seq_mean_token_mean":
        return is_counted / (completion_count * lengths.clamp(min=1))
    if config.aggregation == "constant":
        return is_counted / (completion_count * max_completion_tokens)
    return is_counted / completion_count
