"""The `rollout` and `eval` sections: which engine generates, and how it samples."""

from typing import Annotated, Any, Literal

from pydantic import Field

from vlrl.config.sections.base import Auto, CompletionTokens, Count, NonNegative, Positive, Section, Share, Text, Whole

EngineName = Literal["embedded", "vllm", "vllm_server", "openai"]  # config/engines.py describes each of them.


class EngineParallel(Section):
    tensor: Count = 1
    """The number of GPUs that one vLLM replica is split across."""


class VllmConfig(Section):
    gpu_memory_utilization: Share = 0.8
    """The share of each GPU that vLLM takes for its weights and KV cache."""
    max_model_len: Count | None = None
    """vLLM's longest sequence. Null is `max_prompt_tokens` + `max_completion_tokens`."""
    prefix_caching: bool = True
    """Reuses the KV cache between requests that start alike, as a group's do."""
    sleep_level: Annotated[Count, Field(le=2)] = 2
    """How a colocated vLLM frees its memory for the trainer: 2 discards its weights, and 1 parks them in host RAM."""
    args: dict[str, Any] = {}
    """Any other argument of vLLM's engine."""


class ServerConfig(Section):
    url: Text = "http://127.0.0.1:8000"
    """Where `vlrl serve` listens, and where the trainer finds it. For `openai`, it is the endpoint's base URL."""
    token_env: Text = "VLRL_SERVER_TOKEN"
    """The environment variable that holds the server's token, or the endpoint's key."""
    timeout_seconds: Positive = 600
    """How long to wait for the server to start, to answer, or to finish another completion."""
    concurrency: Count = 16
    """The most requests that `openai` has open at once."""


class RolloutConfig(Section):
    """[Rollout](rollout.md) describes the engines."""

    engine: EngineName = "embedded"
    """What generates: `embedded` (vlrl's own engine, on the trainer's weights), `vllm` or `vllm_server`. For
    evaluation only, `openai` asks [an endpoint](evaluation.md#a-baseline-behind-an-endpoint)."""
    prompts_per_step: Count = 32
    """The rollout's batch size in prompts, over all ranks."""
    completions_per_prompt: Count = 8
    """The size of a group."""
    max_completion_tokens: CompletionTokens = 1024
    """The longest completion, with its tools' replies. The limit can be at most 131,072."""
    temperature: Positive = 1.0
    """The sampling temperature, above 0. The loss uses it too."""
    top_p: Share = 1.0
    """Samples among the likeliest tokens that together hold this much probability. 1 keeps all."""
    top_k: Count | None = None
    """Samples among this many likeliest tokens."""
    max_lag_steps: Whole = 0
    """How many steps older than the trainer's the generating weights may be. Above 0 is asynchronous RL, which needs
    `vllm_server` or `colocate: false`."""
    colocate: bool = True
    """Generates on the trainer's devices. With false, the run takes `replicas` × `tensor` more."""
    replicas: Auto | Count = "auto"
    """The number of copies of the engine, also for `vlrl serve`. `auto` is `train.ranks` / `tensor` when colocated, and
    otherwise 1."""
    parallel: EngineParallel = EngineParallel()
    weight_transfer: Literal["auto", "ipc", "nccl", "files"] = "auto"
    """How new weights reach vLLM: `ipc`, `nccl` or `files`. `auto` never picks files on GPUs."""
    vllm: VllmConfig = VllmConfig()
    server: ServerConfig = ServerConfig()


class EvalConfig(Section):
    """[Evaluation](evaluation.md) describes the results."""

    every_steps: Whole | None = None
    """The steps between evaluations. Null evaluates only at the end. 0 never evaluates, not even before training."""
    before_training: bool = True
    """Also evaluates the starting model, as step 0."""
    completions_per_prompt: Count = 1
    """The samples for each held-out row. Above 1, the results include mean@k, pass@k and maj@k."""
    max_completion_tokens: CompletionTokens | None = None
    """The longest completion in evaluation. Null takes it from `rollout`."""
    temperature: NonNegative | None = None
    """The sampling temperature in evaluation, where 0 is greedy. Null is greedy for one sample per row. For several, it
    is `rollout.temperature`, since greedy samples would all be the same."""
    top_p: Share = 1.0
    """The same as `rollout.top_p`, for evaluation."""
    top_k: Count | None = None
    """The same as `rollout.top_k`, for evaluation."""
    blind: bool = False
    """Also evaluates with the images [shuffled](evaluation.md#did-the-model-look) among each domain's rows."""
