"""Settings that a source allows together and vlrl does not, changed in ways that leave what is learned alone."""

import re

from vlrl.config.engines import ENGINES
from vlrl.importers import common, shared
from vlrl.importers.translation import Translation

# As in a model's name (Qwen3-30B-A3B, Qwen3.5-4B) or its `model_type` (qwen3_vl_moe, qwen3_5).
_TORCH_ONLY = re.compile(r"\d+b[-_]?a\d+b|(\b|_)moe(\b|_)|qwen3[._]5(?![\d.]*b)", re.IGNORECASE)
# Arguments that a source passes on to vLLM, and for which vlrl has keys.
_ENGINE_KEYS = {
    "max_model_len": "rollout.vllm.max_model_len",
    "gpu_memory_utilization": "rollout.vllm.gpu_memory_utilization",
    "enable_prefix_caching": "rollout.vllm.prefix_caching",
}


def fit_rules(translation: Translation) -> None:
    """Settle the source's remaining keys, and then change the settings that vlrl would refuse together."""
    is_torch_only = _is_torch_only(translation.value("model.path"))
    if is_torch_only:
        translation.ignore("FSDP2 shards the experts with all other weights", "*expert_model_parallel_size")
    translation.apply(common.TABLE)
    translation.finish()
    for *domain, _ in shared.reward_targets(translation):
        translation.write((*domain, "on_error"), "zero")  # None of the sources masks a sample whose reward failed.
    _backend(translation, is_torch_only)
    _engine(translation)
    _updates(translation)


def _is_torch_only(model: str) -> bool:
    """Experts and Qwen3.5's recurrence do not run on Megatron."""
    return bool(_TORCH_ONLY.search(shared.model_kind(model)))


def _backend(translation: Translation, is_torch_only: bool) -> None:
    has_lora = bool(translation.value("model.lora", None))
    has_teacher = bool(translation.value("grpo.distill.path", None))
    if not (has_teacher or translation.value("grpo.kl_coef")):
        translation.drop("with no KL term, no reference is loaded", "reference")
    if has_lora and not (has_teacher or translation.value("reference.path", None)):
        translation.drop("under LoRA, the reference is the policy with adapters off", "reference")
    if is_torch_only or _is_torch_only(translation.value("grpo.distill.path", "")):
        translation.drop("the torch backend is data-parallel only", "reference.parallel")
        inherited = None if is_torch_only else translation.value("train.backend", None)
        if translation.value("reference.backend", inherited) == "megatron":
            translation.write("reference.backend", "torch")
    if (has_lora or is_torch_only) and translation.value("train.backend", "torch") == "megatron":
        translation.write("train.backend", "torch")
        translation.drop("the torch backend is data-parallel only", "train.parallel")
        what = "LoRA" if has_lora else "this model"
        translation.notes.append(f"vlrl has {what} on the torch backend, which takes Megatron's place")


def _engine(translation: Translation) -> None:
    for argument, key in _ENGINE_KEYS.items():
        entry = translation.entries.pop(("rollout", "vllm", "args", argument), None)
        if entry:
            translation.write(key, entry.value, *entry.origin.split(", "))
    if "vllm" not in ENGINES[translation.value("rollout.engine")].sections:
        for key in ("rollout.vllm", "rollout.parallel"):
            translation.drop("vLLM is not used", key)
    completion = max(
        translation.value("rollout.max_completion_tokens"), translation.value("eval.max_completion_tokens", 0)
    )
    length = translation.value("rollout.vllm.max_model_len", None)
    if isinstance(length, int) and length < translation.value("data.max_prompt_tokens") + completion:
        translation.drop("vlrl makes room for the longest prompt and completion", "rollout.vllm.max_model_len")


def _updates(translation: Translation) -> None:
    prompts = translation.value("rollout.prompts_per_step")
    updates = translation.value("train.updates_per_step")
    if prompts % updates:
        fewer = next(count for count in range(min(prompts, updates), 0, -1) if prompts % count == 0)
        translation.write("train.updates_per_step", fewer)
        reason = f"{translation.framework} makes {updates} updates of a rollout, and vlrl's take whole groups"
        translation.mark("train.updates_per_step", reason)
