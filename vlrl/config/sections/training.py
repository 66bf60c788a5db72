"""The `train`, `reference` and `placement` sections: the optimizer, and which devices hold which model."""

from typing import Annotated, Literal

from pydantic import Field

from vlrl.config.sections.base import Auto, Count, NonNegative, Number, Positive, Section, Text, Whole

BackendName = Literal["torch", "megatron"]
Beta = Annotated[Number, Field(ge=0, lt=1)]


class Parallel(Section):
    tensor: Count = 1
    """Tensor parallelism: the number of ranks that split each layer. These four keys need Megatron."""
    pipeline: Count = 1
    """Pipeline parallelism: the number of stages that the layers are divided into."""
    context: Count = 1
    """Context parallelism: the number of ranks that split each pack's tokens."""
    sequence: bool = False
    """Turns sequence parallelism on, when `tensor` is above 1."""

    @property
    def ranks_per_model(self) -> int:
        return self.tensor * self.pipeline * self.context


class TrainConfig(Section):
    """See [Training](training.md), [Memory](memory.md) and [Scaling](scaling.md)."""

    backend: BackendName = "torch"
    """`torch`, which is FSDP2 on several ranks, or `megatron`."""
    ranks: Count = 1
    """The number of the trainer's processes. Each has one device."""
    parallel: Parallel = Parallel()
    steps: Count | None = None
    """The run's length, counted in rollouts and not in updates. Set this or `epochs`; with neither, it is one epoch."""
    epochs: Positive | None = None
    """The run's length in passes over the data: steps = ⌊epochs × usable rows / `prompts_per_step`⌋."""
    updates_per_step: Count = 1
    """The number of mini-batches that a rollout is cut into, with one optimizer update each. It must divide
    `prompts_per_step`."""
    passes_per_step: Count = 1
    """How many times each rollout is trained on (PPO epochs)."""
    learning_rate: NonNegative = 1e-6
    """AdamW's peak learning rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate changes after the warm-up: `constant`, `linear` or `cosine`."""
    warmup_steps: Whole = 0
    """The number of steps over which the rate rises to its peak."""
    min_learning_rate: NonNegative = 0.0
    """The rate at which a schedule ends."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates for the gradient's mean and for its square."""
    adam_eps: Positive = 1e-8
    """Is added to AdamW's denominator."""
    weight_decay: NonNegative = 0.0
    """AdamW's decoupled weight decay."""
    decay_norms_and_biases: bool = False
    """Whether weight decay applies to norms and biases too."""
    max_grad_norm: Positive | None = 1.0
    """The gradient is clipped to this norm."""
    master_weights: Literal["auto", "float32", "compensated"] = "auto"
    """How updates that are too small for bfloat16 are [kept](memory.md#master-weights): `float32` or `compensated`."""
    max_tokens_per_pack: Auto | Count = "auto"
    """The size of a micro-batch, before it is split across ranks. `auto` goes [by free memory](memory.md#packs), and
    keeps a group whole where it can."""
    recompute: Literal["none", "selective", "full"] = "none"
    """[Gradient checkpointing](memory.md#recomputation): `none`, `selective` (the token mixers) or `full`."""
    offload: Literal["auto", "none", "optimizer", "all"] = "auto"
    """What moves to host RAM during a rollout: `none`, `optimizer` or `all`. `auto` moves all beside vLLM."""
    compile: Auto | bool = "auto"
    """Whether to use `torch.compile`. `auto` uses it on GPUs."""

    def compiles_on(self, device_type: str) -> bool:
        if self.compile == "auto":
            return device_type == "cuda"
        return self.compile


class ReferenceConfig(Section):
    """These keys place the KL reference and a distillation's teacher. Null takes the value from `train`."""

    backend: BackendName | None = None
    """The backend that runs them."""
    parallel: Parallel | None = None
    """Their layout on Megatron, with the keys of `train.parallel`. When it is given, it replaces all of those."""
    path: Text | None = None
    """The KL reference, which must have the policy's tokenizer. Null is `model.path`."""
    colocate: bool = True
    """Runs them on the trainer's devices. With false, the run takes `ranks` more."""
    ranks: Count | None = None
    """The number of their processes."""
    max_tokens_per_pack: Auto | Count | None = None
    """The size of their micro-batches."""
    offload: Literal["auto", "none", "all"] = "auto"
    """What moves to host RAM between their passes: `none` or `all`. `auto` moves all beside vLLM."""


class PlacementConfig(Section):
    """[Scaling](scaling.md) describes the roles and clusters."""

    device: Literal["auto", "cuda", "cpu"] = "auto"
    """`cuda` or `cpu`. `auto` takes the CPU only for a run on one device, on a machine with no GPU."""
    ray_address: Text | None = None
    """`auto` or `host:port` joins a Ray cluster. Null starts a local Ray if the run needs one."""
    timeout_seconds: Positive = 1800
    """How long to wait for devices, for any one collective, and for a call to vLLM."""
    max_restarts: Whole = 3
    """How often a run [restarts](runs.md#restarts) after a rank or an engine dies."""
