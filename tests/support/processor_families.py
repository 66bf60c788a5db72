"""Tiny random models of the families that run through their own processor and transformers' own forward pass.

Each builder returns a config and a processor of the real classes. Sliding windows are shorter than a prompt, an image
and a completion, so that a wrong window shows.
"""

import transformers
from tokenizers import AddedToken

from vlrl.demo.model import byte_tokenizer

TEXT = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "initializer_range": 0.08,
    "bos_token_id": None,
}
TOWER = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
WINDOWS = {"head_dim": 32, "sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
ROPE_BY_AXIS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
GRID_LIMITS = {"shortest_edge": 56 * 56, "longest_edge": 1024 * 1024}
SMOL_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}:{% for c in m.content %}"
    "{% if c.type == 'image' %}<image>{% else %}{{ c.text }}{% endif %}{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)


def chat_template(image_text, video_text=""):
    return (
        "{% for message in messages %}<|im_start|>{{ message.role + '\\n' }}"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        f"{{% if part.type == 'image' %}}{{{{ {image_text!r} }}}}"
        f"{{% elif part.type == 'video' %}}{{{{ {video_text!r} }}}}"
        "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}"
    )


def _tokenizer(words, template, special=(), **named_tokens):
    tokenizer = byte_tokenizer(words)
    tokenizer.add_tokens([*special, *named_tokens.values()], special_tokens=True)
    tokenizer._set_model_specific_special_tokens(named_tokens)
    tokenizer.chat_template = template
    return tokenizer


def _text(tokenizer, shape, **settings):
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    return TEXT | ids | settings | shape


def _processor(name, tokenizer, **parts):
    return getattr(transformers, name)(tokenizer=tokenizer, chat_template=tokenizer.chat_template, **parts)


def _add_newline_runs(tokenizer):
    """As in Gemma's vocabulary, where the newlines around an image merge with those of the chat template."""
    tokenizer.add_tokens([AddedToken("\n" * count, normalized=False) for count in (1, 2, 3, 4)])


def internvl(words, shape):
    names = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    tokenizer = _tokenizer(words, chat_template("<IMG_CONTEXT>\n"), video_token="<video>", **names)
    config = transformers.InternVLConfig(
        text_config=_text(tokenizer, shape, model_type="qwen2"),
        vision_config=TOWER | {"image_size": [56, 56], "patch_size": [14, 14]},
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
    )
    size = {"height": 56, "width": 56}
    return config, _processor(
        "InternVLProcessor",
        tokenizer,
        image_processor=transformers.GotOcr2ImageProcessor(size=size, max_patches=6),
        video_processor=transformers.InternVLVideoProcessor(size=size),
        image_seq_length=4,
    )


def gemma3(words, shape):
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = _tokenizer(words, chat_template("<start_of_image>"), **names)
    _add_newline_runs(tokenizer)
    config = transformers.Gemma3Config(
        text_config=_text(tokenizer, shape, **WINDOWS, query_pre_attn_scalar=20),
        vision_config=TOWER | {"image_size": 56, "patch_size": 14, "vision_use_head": False},
        mm_tokens_per_image=4,
        image_token_index=tokenizer.image_token_id,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 56, "width": 56})
    return config, _processor("Gemma3Processor", tokenizer, image_processor=images, image_seq_length=4)


def gemma4(words, shape):
    """It has heads of two sizes, layers that share keys, embeddings by layer, capped logits and an audio tower."""
    names = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    names |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    tokenizer = _tokenizer(words, chat_template("<|image|>"), special=["<|video|>"], **names)
    text = WINDOWS | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "global_head_dim": 64,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": TEXT["vocab_size"],
        "num_kv_shared_layers": 2,
        "use_bidirectional_attention": "vision",
        "final_logit_softcapping": 3.0,
        "pad_token_id": 0,  # vLLM takes this for granted, since it is so in the published models.
    }
    tower = {"num_key_value_heads": 2, "head_dim": 32, "patch_size": 4, "pooling_kernel_size": 2}
    audio = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32}
    config = transformers.Gemma4Config(
        text_config=_text(tokenizer, shape, **text),
        vision_config=TOWER
        | tower
        | {"position_embedding_size": 300, "standardize": True, "default_output_length": 70},
        audio_config=audio,
        image_token_id=tokenizer.image_token_id,
        boi_token_id=tokenizer.boi_token_id,
        eoi_token_id=tokenizer.eoi_token_id,
        audio_token_id=tokenizer.audio_token_id,
        video_token_id=tokenizer.convert_tokens_to_ids("<|video|>"),
    )
    patches = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
    return config, _processor(
        "Gemma4Processor",
        tokenizer,
        feature_extractor=transformers.Gemma4AudioFeatureExtractor(),
        image_processor=transformers.Gemma4ImageProcessor(**patches),
        video_processor=transformers.Gemma4VideoProcessor(**patches),
    )


def glm4v(words, shape):
    marks = ["<|begin_of_image|>", "<|end_of_image|>", "<|begin_of_video|>", "<|end_of_video|>"]
    tokenizer = _tokenizer(words, chat_template("<|begin_of_image|><|image|><|end_of_image|>"), special=marks)
    tokenizer.add_tokens(["<|image|>", "<|video|>"])  # These two are not special, so they cannot be split as text.
    keys = ["image_start", "image_end", "video_start", "video_end", "image", "video"]
    ids = tokenizer.convert_tokens_to_ids([*marks, "<|image|>", "<|video|>"])
    rope = ROPE_BY_AXIS | {"mrope_section": [2, 3, 3], "partial_rotary_factor": 0.5}
    tower = {"depth": 2, "hidden_size": 64, "intermediate_size": 48, "out_hidden_size": 128, "num_heads": 2}
    config = transformers.Glm4vConfig(
        text_config=_text(tokenizer, shape, rope_parameters=rope, attention_bias=True),
        vision_config=tower | {"image_size": 56},
        **{f"{key}_token_id": token for key, token in zip(keys, ids, strict=True)},
    )
    return config, _processor(
        "Glm4vProcessor",
        tokenizer,
        image_processor=transformers.Glm4vImageProcessor(size=GRID_LIMITS),
        video_processor=transformers.Glm4vVideoProcessor(),
    )


def qwen2_vl(words, shape):
    tokenizer = _tokenizer(words, chat_template("<|vision_start|><|image_pad|><|vision_end|>"))
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    config = transformers.Qwen2VLConfig(
        text_config=_text(tokenizer, shape, rope_parameters=ROPE_BY_AXIS),
        vision_config={"depth": 2, "embed_dim": 64, "hidden_size": 128, "num_heads": 2, "mlp_ratio": 1},
        **{f"{key}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>") for key, name in names.items()},
    )
    return config, _processor(
        "Qwen2VLProcessor",
        tokenizer,
        image_processor=transformers.Qwen2VLImageProcessor(size=GRID_LIMITS),
        video_processor=transformers.Qwen2VLVideoProcessor(),
    )


def llava_onevision(words, shape):
    tokenizer = _tokenizer(words, chat_template("<image>"), special=["<image>", "<video>"])
    layouts = [[28, 28], [28, 56], [56, 28], [56, 56]]
    tower = {"model_type": "siglip_vision_model", "image_size": 28, "patch_size": 14, "vision_use_head": False}
    config = transformers.LlavaOnevisionConfig(
        text_config=_text(tokenizer, shape, model_type="qwen2"),
        vision_config=TOWER | tower,
        image_grid_pinpoints=layouts,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        video_token_index=tokenizer.convert_tokens_to_ids("<video>"),
    )
    size = {"height": 28, "width": 28}
    return config, _processor(
        "LlavaOnevisionProcessor",
        tokenizer,
        image_processor=transformers.LlavaOnevisionImageProcessor(size=size, image_grid_pinpoints=layouts),
        video_processor=transformers.LlavaOnevisionVideoProcessor(size=size),
        num_image_tokens=4,
        vision_feature_select_strategy="full",
    )


def _smol(words, shape, config_class, template):
    marks = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    marks += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer = _tokenizer(words, template, special=marks)
    config = config_class(
        text_config=_text(tokenizer, shape, model_type="llama"),
        vision_config=TOWER | {"image_size": 64, "patch_size": 16},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    return config, tokenizer, {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}


def idefics3(words, shape):
    config, tokenizer, tiles = _smol(words, shape, transformers.Idefics3Config, SMOL_TEMPLATE)
    images = transformers.Idefics3ImageProcessor(**tiles)
    return config, _processor("Idefics3Processor", tokenizer, image_processor=images, image_seq_len=4)


def smolvlm(words, shape):
    config, tokenizer, tiles = _smol(words, shape, transformers.SmolVLMConfig, chat_template("<image>", "<video>"))
    return config, _processor(
        "SmolVLMProcessor",
        tokenizer,
        image_processor=transformers.SmolVLMImageProcessor(**tiles),
        video_processor=transformers.SmolVLMVideoProcessor(**tiles),
        image_seq_len=4,
    )


def mistral3(words, shape):
    """vlrl lists no test of this type, so it is checked as it loads."""
    tokenizer = _tokenizer(words, chat_template("[IMG]"), special=["[IMG]", "[IMG_BREAK]", "[IMG_END]"])
    config = transformers.Mistral3Config(
        text_config=_text(tokenizer, shape, model_type="mistral", head_dim=32, sliding_window=None),
        vision_config=TOWER | {"model_type": "pixtral", "head_dim": 32, "image_size": 112, "patch_size": 14},
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
    )
    images = transformers.PixtralImageProcessor(size={"longest_edge": 112}, patch_size={"height": 14, "width": 14})
    return config, _processor(
        "PixtralProcessor", tokenizer, image_processor=images, patch_size=14, spatial_merge_size=2
    )


BUILDERS = {
    builder.__name__: builder
    for builder in (internvl, gemma3, gemma4, glm4v, qwen2_vl, llava_onevision, idefics3, smolvlm, mistral3)
}
