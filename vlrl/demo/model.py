"""A real Qwen2.5-VL, small enough to train on a laptop, with a tokenizer and processor to match."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import AddedToken, pre_tokenizers

SPECIAL_TOKENS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}"
)
IMAGE_SETTINGS = {
    "processor_class": "Qwen2_5_VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessor",
    "min_pixels": 56 * 56,
    "max_pixels": 3584 * 3584,
    "patch_size": 14,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


def byte_tokenizer(words: Sequence[str] = ()) -> Any:
    """One token per byte, and one for each of `words`."""
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + SPECIAL_TOKENS
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    tokenizer = transformers.Qwen2Tokenizer(
        vocab=vocabulary, merges=[], eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )
    tokenizer.add_tokens(SPECIAL_TOKENS, special_tokens=True)
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in words])
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def vision_token_ids(tokenizer: Any) -> dict[str, int]:
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    return {f"{key}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>") for key, name in names.items()}


def save_model(model: Any, tokenizer: Any, folder: Path, image_settings: dict[str, Any] | None) -> None:
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if image_settings:
        (folder / "preprocessor_config.json").write_text(json.dumps(image_settings, indent=1))


def write_tiny_model(folder: Path, words: Sequence[str], seed: int) -> None:
    tokenizer = byte_tokenizer(words)
    shape = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.08}
    config = transformers.Qwen2_5_VLConfig(
        text_config={
            **shape,
            "vocab_size": len(tokenizer),
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "max_position_embeddings": 4096,
            "bos_token_id": None,
            "eos_token_id": tokenizer.eos_token_id,
            "pad_token_id": tokenizer.pad_token_id,
            # A low base, mostly on rows and columns, makes neighbouring image tokens easy to tell apart.
            "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 7, 7]},
        },
        vision_config={**shape, "depth": 1, "num_heads": 2, "out_hidden_size": 64, "fullatt_block_indexes": [0]},
        **vision_token_ids(tokenizer),
    )
    torch.manual_seed(seed)
    model = transformers.Qwen2_5_VLForConditionalGeneration(config)
    # Large, so that the optimizer's fixed-size steps do not wash out the features that it starts from.
    torch.nn.init.normal_(model.model.visual.patch_embed.proj.weight, std=0.25)
    save_model(model, tokenizer, folder, IMAGE_SETTINGS)
