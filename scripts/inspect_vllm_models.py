"""Fills vLLM's cache of what it knows about the tests' model classes. scripts/vllm-env.sh runs this.

On first meeting a class, vLLM inspects it in a new process, which takes about ten seconds. Here one process
does them all. A class that is missing from the list costs only that time.
"""

from unittest.mock import patch

from vllm.model_executor.models import registry

ARCHITECTURES = [
    "Gemma4ForConditionalGeneration",
    "Glm4vForConditionalGeneration",
    "InternVLForConditionalGeneration",
    "LlavaOnevisionForConditionalGeneration",
    "Qwen2ForCausalLM",
    "Qwen2VLForConditionalGeneration",
    "Qwen2_5_VLForConditionalGeneration",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
    "Qwen3VLForConditionalGeneration",
    "Qwen3VLMoeForConditionalGeneration",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForConditionalGeneration",
    "SmolVLMForConditionalGeneration",
]

if __name__ == "__main__":
    with patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()):
        for architecture in ARCHITECTURES:
            registry.ModelRegistry.models[architecture].inspect_model_cls()
