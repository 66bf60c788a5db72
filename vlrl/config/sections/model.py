"""The `model` section: which model is trained or evaluated, and which of its weights learn."""

from typing import Any, Literal

from vlrl.config.sections.base import Count, NonNegative, Positive, Section, Text

NO_MODEL = "(none)"  # This stands for `model.path` where a command needs no model, and the config names none.


class LoraConfig(Section):
    rank: Count = 16
    """The adapters' inner dimension, r."""
    alpha: Positive = 32
    """An adapter's output is scaled by `alpha` / `rank`."""
    targets: Literal["all-linear"] | list[Text] = "all-linear"
    """The layers that get adapters: `all-linear`, or a list of names such as `[q_proj, v_proj]`."""


class ModelConfig(Section):
    """[Training](training.md#models) lists the supported models."""

    path: Text
    """A hub name, a model folder, a checkpoint, a run's folder or a PEFT
    [adapter](training.md#starting-from-an-adapter). Under `rollout.engine: openai`, it is the name that the
    endpoint serves."""
    revision: Text | None = None
    """The branch, tag or commit of `model.path` on the hub. Null is its main branch."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The precision of the weights and activations. `auto` is `bfloat16` on GPUs and `float32` on CPUs."""
    box_frame: Literal["pixels", "grid_1000"] | None = None
    """How the model writes boxes: in `pixels` of the image as it sees it, or on a `grid_1000`. Null goes by its family.
    A box reward needs this key for a family whose way is not known, and behind an endpoint."""
    processor_args: dict[str, Any] = {}
    """Arguments for the model's own [image processor](training.md#images), as in `{do_image_splitting: false}`."""
    freeze_vision: bool = False
    """Freezes the vision tower and its merger (the projector)."""
    vision_cache_gib: NonNegative = 4
    """The host RAM in which each process keeps a frozen tower's features. They are kept by image content, across steps
    and evaluations, and the least recently used are dropped first."""
    lora: LoraConfig | None = None
    """`{}` turns [LoRA](training.md#lora) on, with the defaults below."""

    @property
    def vision_cache_bytes(self) -> float:
        return self.vision_cache_gib * 2**30

    def dtype_on(self, device_type: str) -> str:
        if self.dtype != "auto":
            return self.dtype
        return "bfloat16" if device_type == "cuda" else "float32"
