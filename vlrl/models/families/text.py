"""Text-only models: Qwen2 and 2.5, Qwen3 and Llama."""

from vlrl.models.family import Family


class Qwen(Family):
    model_types = ("qwen2", "qwen3")
    runs_on_megatron = True


class Llama(Family):
    model_types = ("llama",)
