"""Whether vLLM can split a model over several GPUs. This file needs no vLLM."""

from vlrl.config import Config
from vlrl.errors import require_division
from vlrl.models.family import Family, VisionFamily

_KEY = "rollout.parallel.tensor"
# The widths that vLLM splits, each with its name in the model's config.json.
_SPLIT_WIDTHS = {
    "MLP columns": "intermediate_size",
    "columns per expert": "moe_intermediate_size",
    "DeltaNet key heads": "linear_num_key_heads",
}


def check_shards(config: Config, family: Family) -> None:
    """Refuse a number of shards that cannot each take an equal part of the model."""
    shards = config.rollout.parallel.tensor
    if shards == 1:
        return
    for layer in dict.fromkeys(family.attention_layers):
        require_division(_KEY, shards, "attention heads", layer.query_heads)
        if shards % layer.key_heads:  # vLLM can also give several shards the same head.
            require_division(_KEY, shards, "key-value heads", layer.key_heads)
    for what, setting in _SPLIT_WIDTHS.items():
        require_division(_KEY, shards, what, family.layer_setting(setting, 0))

    tower = family.tower_shape if isinstance(family, VisionFamily) else None
    if tower and config.rollout.vllm.args.get("mm_encoder_tp_mode") != "data":
        other_fix = ", or set rollout.vllm.args.mm_encoder_tp_mode=data"
        require_division(_KEY, shards, "vision MLP columns", tower.mlp_width, other_fix)
