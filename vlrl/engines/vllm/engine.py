"""One vLLM replica that vlrl starts and stops.

vLLM lives in a child process: it takes over torch.distributed, threads and standard output wherever it runs, and its
own way of starting processes would run the user's script again.
"""

import os
import secrets
import time
from collections import deque
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

from vlrl.config import Config
from vlrl.engines.vllm.settings import (
    engine_arguments,
    environment,
    make_group,
    reads_experts,
    sampling_arguments,
    vllm_inputs,
    whole_prompt,
)
from vlrl.engines.vllm.shards import check_shards
from vlrl.errors import ProcessDied, RunError, UserError
from vlrl.models.family import Family
from vlrl.processing.spec import ModelSpec
from vlrl.protocols import POLL_SECONDS, BucketHandle, Components
from vlrl.types import Group, Request, Sampling
from vlrl.weights.routes import Route
from vlrl.weights.sync import merged
from vlrl.workers.child import Child, Launch

_SHUTDOWN_SECONDS = 15


class VllmEngine:
    """The parent's end of the pipe to vLLM's process."""

    def __init__(self, config: Config, model: ModelSpec, route: Route | None) -> None:
        self._prompt_format = model.prompt_format
        self._timeout_seconds = config.placement.timeout_seconds
        self._sleep_level = config.rollout.vllm.sleep_level if route and config.rollout.colocate else None
        self._version = 0
        self._asleep = False
        self._cache_salt = secrets.token_hex(8)
        self._waiting: deque[tuple[Request, Sampling]] = deque()
        # By its slot, this has each running request, its sampling, and the version of the weights that it began on.
        self._running: dict[int, tuple[Request, Sampling, int]] = {}
        if not route and not reads_experts(model):
            raise UserError(
                f"model {model.folder}: vLLM takes this family's experts only transposed, as they are published and as "
                "vlrl exports them; use rollout.engine: embedded"
            )
        arguments = engine_arguments(config, model)
        if not route and arguments.get("load_format") == "dummy":
            del arguments["load_format"]  # No trainer will replace the random weights that this would start with.
        if self._sleep_level and model.device_type == "cuda":
            arguments["enable_sleep_mode"] = True
        defaults = {
            "VLLM_LOGGING_LEVEL": "ERROR",  # Every sync and sleep would log harmless warnings.
            # A GPU should not wait while images and outputs are processed; a CPU gains nothing from more processes.
            "VLLM_ENABLE_V1_MULTIPROCESSING": "1" if model.device_type == "cuda" else "0",
        }
        launch = Launch(environment=defaults | dict(os.environ) | environment(model.device_type))
        self._child = Child("vlrl.engines.vllm.process", launch)
        self._connection = Connection(self._child.socket.detach())
        try:
            self._call("start", arguments, model.device_type)
        except BaseException:
            self._kill()
            raise

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> None:
        self._waiting += ((request, sampling) for request in requests)

    def poll(self) -> list[Group]:
        deadline = time.monotonic() + POLL_SECONDS
        while self._waiting:
            if time.monotonic() > deadline:
                return []
            request, sampling = self._waiting.popleft()
            prompt = whole_prompt(request)
            arguments = sampling_arguments(self._prompt_format, request, sampling)
            self._running[request.slot] = request, sampling, self._version
            token_ids = self._prompt_format.collapsed(prompt.token_ids, prompt.media)
            media = vllm_inputs(prompt, self._prompt_format.family, self._cache_salt)
            self._call("add", request.slot, token_ids, media, self._cache_salt, arguments)
        groups = []
        for slot, seen_ids, completions in self._call("poll"):
            request, sampling, version = self._running.pop(slot)
            groups.append(make_group(request, sampling, seen_ids, completions, version))
        return groups

    def abort(self) -> None:
        self._waiting.clear()
        self._running.clear()
        self._call("abort")

    def sleep(self) -> None:
        if self._sleep_level and not self._asleep:
            self._call("sleep", self._sleep_level)
            self._asleep = True

    def begin_update(self) -> None:
        # Even before the first rollout, the trainer's weights must return to the GPU, where the cache leaves no room.
        self.sleep()
        if self._asleep:
            self._call("wake", ["weights"])
        else:
            self._call("pause")
        self._cache_salt = secrets.token_hex(8)
        self._call("in_workers", "begin", None)

    def receive(self, bucket_handles: Sequence[BucketHandle]) -> None:
        self._call("in_workers", "receive", merged(bucket_handles))

    def finish_update(self, version: int, checksums: Mapping[str, int]) -> None:
        try:
            self._call("in_workers", "finish", dict(checksums))
        except RunError as error:
            raise RunError(f"the sync of version {version} left vLLM without the trainer's weights: {error}") from error
        self._version = version

    def wake(self) -> None:
        self._call("wake", None if self._asleep else ["scheduling"])
        self._asleep = False

    def close(self) -> None:
        self._connection.close()
        self._child.has_ended(within_seconds=_SHUTDOWN_SECONDS)
        self._kill()

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            self._connection.send((method, arguments))
            answer = self._connection.recv() if self._connection.poll(self._timeout_seconds) else None
        except (EOFError, OSError) as cause:
            raise ProcessDied(
                f"vLLM's process died ({self._kill()}) in {method}. If memory ran out, lower "
                "rollout.vllm.gpu_memory_utilization; VLLM_LOGGING_LEVEL=INFO shows its log"
            ) from cause
        if answer is None:
            self._kill()
            raise ProcessDied(
                f"vLLM did not finish {method} in {self._timeout_seconds:g} s (placement.timeout_seconds)"
            )
        result, error = answer
        if error:
            raise error
        return result

    def _kill(self) -> str:
        ending = self._child.kill()
        self._connection.close()
        return ending


def check(config: Config) -> None:
    """vLLM's own arguments are checked in its process, since importing it takes seconds."""


def check_model(config: Config, family: Family) -> None:
    check_shards(config, family)


def start(_: Components, config: Config, model: ModelSpec, route: Route | None) -> VllmEngine:
    return VllmEngine(config, model, route)
