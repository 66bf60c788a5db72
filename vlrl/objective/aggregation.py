"""How token losses are averaged into an update's loss."""

from torch import Tensor

from vlrl.config.sections.grpo import GrpoConfig


def loss_weights(lengths: Tensor, truncated: Tensor, config: GrpoConfig, max_completion_tokens: int) -> Tensor:
    """For each response of a whole update, the weight of each of its tokens in the loss.

    With the denominators fixed here, a pack's loss is a plain sum, and no split of the update changes the gradient.
    """
    lengths = lengths.double().masked_fill(truncated & config.overlong_filter, 0)
    counted = (lengths > 0).double()
    responses = max(1.0, len(lengths) if config.count_empty_sequences else float(counted.sum()))
    if config.aggregation == "token_mean":
        return counted / lengths.sum().clamp(min=1)
    if config.aggregation == "seq_mean_token_mean":
        return counted / (responses * lengths.clamp(min=1))
    return counted / (responses * (max_completion_tokens if config.aggregation == "constant" else 1))
