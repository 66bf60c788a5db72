"""The text models that run through vlrl's own layers: Qwen2 and 2.5, Qwen3 with and without experts, and Llama."""

from vlrl.models.own_pass import OwnLayers


class Qwen2(OwnLayers):
    model_types = ("qwen2",)
    runs_on_megatron = True


class Qwen3(OwnLayers):
    model_types = ("qwen3",)
    runs_on_megatron = True
    normalises_heads = True


class Qwen3Moe(OwnLayers):
    model_types = ("qwen3_moe",)
    normalises_heads = True


class Llama(OwnLayers):
    model_types = ("llama",)
