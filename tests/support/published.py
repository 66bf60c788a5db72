"""The shapes of published models, as folders that hold no weights."""

import transformers

from tests.support.processor_families import BUILDERS


def _text(vocabulary, width, mlp_width, layers, heads, key_heads, **more):
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        **more,
    }


def _qwen2_5_vl(text, tied):
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    tower = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": text["hidden_size"]}
    sections = {"text_config": text | {"rope_parameters": rope}, "vision_config": tower}
    return {"model_type": "qwen2_5_vl", "tie_word_embeddings": tied, **sections}


def _qwen3_5(model_type, text, tower, tied):
    text = {key: value for key, value in text.items() if value} | {"head_dim": 256, "linear_num_value_heads": 32}
    sections = {"text_config": text, "vision_config": tower | {"out_hidden_size": text["hidden_size"]}}
    return {"model_type": model_type, "tie_word_embeddings": tied, **sections}


_SMALL_TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096}
_EXPERTS = {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
_SIGLIP |= {"image_size": 896, "patch_size": 14, "vision_use_head": False}
_TILE_SIDES = {"internvl": 448, "gemma3": 896}
SHAPES = {
    "Qwen/Qwen3.5-4B": _qwen3_5("qwen3_5", _text(248320, 2560, 9216, 32, 16, 4), _SMALL_TOWER, tied=True),
    "Qwen/Qwen3.5-35B-A3B": _qwen3_5("qwen3_5_moe", _text(248320, 2048, 0, 40, 16, 2, **_EXPERTS), {}, tied=False),
    "Qwen/Qwen2.5-VL-3B-Instruct": _qwen2_5_vl(_text(151936, 2048, 11008, 36, 16, 2), tied=True),
    "Qwen/Qwen2.5-VL-7B-Instruct": _qwen2_5_vl(_text(152064, 3584, 18944, 28, 28, 4), tied=False),
    "Qwen/Qwen2.5-0.5B-Instruct": _text(151936, 896, 4864, 24, 14, 2, model_type="qwen2", tie_word_embeddings=True),
    "OpenGVLab/InternVL3_5-2B-HF": {
        "model_type": "internvl",
        "text_config": _text(151936, 2048, 6144, 28, 16, 8, model_type="qwen3", head_dim=128),
        "tie_word_embeddings": False,
    },
    "google/gemma-3-4b-it": {
        "model_type": "gemma3",
        "text_config": _text(262208, 2560, 10240, 34, 8, 4, head_dim=256, sliding_window=1024),
        "vision_config": _SIGLIP,
    },
    "Qwen/Qwen3-8B": _text(151936, 4096, 12288, 36, 32, 8, model_type="qwen3", head_dim=128),
}


def write_config(folder, name):
    config = transformers.AutoConfig.for_model(**SHAPES[name])
    if config.model_type in _TILE_SIDES:  # These take the sizes of their images from their processors.
        tiny_config, processor = BUILDERS[config.model_type]((), {})
        side = _TILE_SIDES[config.model_type]
        processor.image_processor.size = {"height": side, "width": side}
        processor.image_seq_length = 256
        processor.save_pretrained(folder)
        config.image_token_id = tiny_config.image_token_id
    config.save_pretrained(folder)
    return folder
