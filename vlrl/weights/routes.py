"""The ways by which weights can reach an engine, and which one a config gets."""

from typing import Literal

from vlrl.config import Config
from vlrl.errors import UserError

# Under `shared`, the engine runs on the trainer's own tensors. Under `memory`, it has a copy in the same process.
Route = Literal["shared", "memory", "files", "ipc", "nccl"]


def choose_route(config: Config, device_type: str) -> Route:
    rollout = config.rollout
    route = _default_route(config, device_type) if rollout.weight_transfer == "auto" else rollout.weight_transfer
    if route in ("ipc", "nccl") and device_type != "cuda":
        raise UserError(f"rollout.weight_transfer: {route} needs GPUs; on a CPU use auto or files")
    return route


def shares_weights(config: Config) -> bool:
    rollout = config.rollout
    train = config.train
    engine_is_in_process = config.engine_role.in_trainer_process and rollout.weight_transfer == "auto"
    return engine_is_in_process and train.backend == "torch" and train.ranks == 1


def _default_route(config: Config, device_type: str) -> Route:
    engine = config.engine_role
    if engine.in_trainer_process:
        return "shared" if shares_weights(config) else "memory"
    if device_type != "cuda":
        return "files"
    if not engine.kind.has_gpu_routes:
        name = config.rollout.engine
        raise UserError(f"on GPUs of its own, the {name} engine needs rollout.weight_transfer: files; or use vllm")
    return "ipc" if engine.on_trainer_devices else "nccl"
