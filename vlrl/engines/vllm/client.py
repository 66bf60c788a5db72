"""The engine that `vlrl serve` runs elsewhere, reached over HTTP: tokens in, tokens out. It needs no vLLM."""

import asyncio
import json
import secrets
import time
from collections.abc import Coroutine, Mapping, Sequence
from concurrent import futures
from threading import Thread
from typing import Any, TypeVar

from vlrl.config import Config
from vlrl.engines.vllm.clips import image_url, video_url
from vlrl.engines.vllm.http import Connection, WorkerFault, server_token, server_url
from vlrl.engines.vllm.settings import (
    VllmCompletion,
    architecture,
    make_group,
    max_model_tokens,
    sampling_arguments,
    vllm_inputs,
    whole_prompt,
)
from vlrl.engines.vllm.shards import check_shards
from vlrl.errors import RunError, UserError
from vlrl.models.family import Family
from vlrl.processing.spec import ModelSpec
from vlrl.protocols import POLL_SECONDS, BucketHandle, Components
from vlrl.system.futures import start_on
from vlrl.types import Group, Prompt, Request, Sampling
from vlrl.weights.checksums import checksum
from vlrl.weights.routes import Route

T = TypeVar("T")
_OPEN_REQUESTS = 512  # Each takes a socket, and many systems allow a process only 1024 files.
_LABEL_PREFIX = "vlrl-"
_PAUSE = "/pause?mode=keep&clear_cache=false"  # The caches can stay, since each label of the weights salts them anew.


class VllmServerEngine:
    """The server marks each token with the label of its weights, which shows a restart or another run's sync."""

    def __init__(self, config: Config, model: ModelSpec, route: Route | None) -> None:
        self._prompt_format = model.prompt_format
        self._timeout_seconds = config.rollout.server.timeout_seconds
        self._server = Connection(config)
        self._open_requests = asyncio.Semaphore(_OPEN_REQUESTS)
        self._loop = asyncio.new_event_loop()
        self._thread = Thread(target=self._loop.run_forever, name="vlrl-http", daemon=True)
        self._thread.start()
        self._version = 0
        self._last_progress = 0.0
        self._unfinished: set[futures.Future[Group]] = set()
        try:
            self._check_model(config, model, route)
            replica_count = self._count_workers() // self._count_workers(per_replica=True)
            self._replica_loads = [0] * replica_count  # Each is that replica's number of open requests.
            # These are the labels that the server's weights have had during this run, with the oldest first.
            self._labels: list[str] = [self._control("/weight_info", method="GET")["weight_version"]]
            if route is None:
                self._check_weights(config, model)
        except BaseException:
            self.close()
            raise

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> None:
        if not self._unfinished:
            self._last_progress = time.monotonic()
        self._unfinished |= {self._start(self._group(request, sampling)) for request in requests}

    def poll(self) -> list[Group]:
        done = futures.wait(self._unfinished, POLL_SECONDS, futures.FIRST_COMPLETED).done
        self._unfinished -= done
        if done:
            self._last_progress = time.monotonic()
        elif self._unfinished and time.monotonic() - self._last_progress > self._timeout_seconds:
            raise self._server.timed_out()
        return [future.result() for future in done]

    def abort(self) -> None:
        while self._unfinished:
            self._unfinished.pop().cancel()  # This closes the connection, at which the server drops the request.

    def sleep(self) -> None:
        """The server has devices of its own."""

    def begin_update(self) -> None:
        self._control(_PAUSE)
        self._set_label()  # From here on, no other client trusts the server.
        self._in_workers("begin")

    def receive(self, bucket_handles: Sequence[BucketHandle]) -> None:
        try:
            self._in_workers("receive", bucket_handles[0])
        except WorkerFault as fault:
            raise RunError(f"{self._server.name} could not take the weights: {fault}") from fault

    def finish_update(self, version: int, checksums: Mapping[str, int]) -> None:
        try:
            self._in_workers("finish", dict(checksums))
        except WorkerFault as fault:
            raise RunError(
                f"the sync of version {version} left {self._server.name} without the trainer's weights: {fault}"
            ) from fault
        self._version = version

    def wake(self) -> None:
        self._control("/resume")
        self._last_progress = time.monotonic()

    def close(self) -> None:
        if not self._loop.is_closed():
            self._start(self._hang_up()).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _check_model(self, config: Config, model: ModelSpec, route: Route | None) -> None:
        served = self._in_workers("describe")
        name = self._server.name
        fix = "start it again with this config"
        theirs = served["architecture"]
        ours = architecture(model.folder)
        for key in sorted(theirs.keys() | ours.keys()):
            if theirs.get(key) != ours.get(key):
                raise UserError(
                    f"{name} holds another model, {served['model']}: its {key} is {theirs.get(key)}, and that of "
                    f"{config.model.path} is {ours.get(key)}; {fix}"
                )
        if served["dtype"] != model.dtype_name:
            raise UserError(f"{name} runs in {served['dtype']}, and this run in {model.dtype_name}; set model.dtype")
        needed = max_model_tokens(config, model.prompt_format)
        if served["max_model_len"] < needed:
            raise UserError(f"{name} takes {served['max_model_len']} tokens, and this run needs {needed}; {fix}")
        if route != "nccl":
            return
        expected = config.engine_role.device_count
        workers = self._count_workers()
        if workers != expected:
            raise UserError(
                f"{name} has {workers} GPU(s), and rollout.replicas x rollout.parallel.tensor = {expected}; "
                "NCCL needs these keys as they were for vlrl serve"
            )

    def _count_workers(self, per_replica: bool = False) -> int:
        return self._control(f"/get_world_size?include_dp={not per_replica}", method="GET")["world_size"]

    def _check_weights(self, config: Config, model: ModelSpec) -> None:
        """With no trainer to send any, the server must already hold the stored weights."""
        if not str(self._labels[-1]).startswith(_LABEL_PREFIX):  # Every fresh server has the same label.
            self._set_label()
        try:
            if self._control("/is_paused", method="GET")["is_paused"]:
                raise WorkerFault("a training run is within a sync, or ended in one")
            self._verify(model)
        except WorkerFault as fault:
            raise UserError(
                f"{self._server.name} holds other weights than {config.model.path} ({fault}); start it again with "
                "this model.path, or evaluate with rollout.engine: vllm"
            ) from fault

    def _verify(self, model: ModelSpec) -> None:
        checksums = _stored_checksums(model)
        replicas_share_experts = bool(model.family.experts_per_token) and len(self._replica_loads) > 1
        if not replicas_share_experts:
            self._in_workers("verify", checksums)
            return
        # Such replicas add up their checksums together. One that is within a token step would wait for the others.
        self._control(_PAUSE)
        try:
            self._in_workers("verify", checksums)
        finally:
            self._control("/resume")

    async def _group(self, request: Request, sampling: Sampling) -> Group:
        async with self._open_requests:
            prompt = whole_prompt(request)
            parts = await asyncio.to_thread(self._content_parts, prompt)
            version = self._version
            first_label = len(self._labels) - 1
            salt = self._labels[first_label]
            body = {
                "token_ids": self._prompt_format.collapsed(prompt.token_ids, prompt.media),
                "content_parts": [part | {"uuid": f"{salt}{part['uuid']}"} for part in parts] or None,
                "sampling_params": sampling_arguments(self._prompt_format, request, sampling),
                "cache_salt": salt,
                "return_token_ids": True,
            }
            # Left to itself, the server spreads a group over its replicas, and each would prefill the prompt.
            replica = self._replica_loads.index(min(self._replica_loads))
            if request.cache_key is not None:  # Later turns go where the earlier ones are cached.
                replica = request.cache_key % len(self._replica_loads)
            self._replica_loads[replica] += 1
            try:
                headers = {"X-data-parallel-rank": str(replica)}
                answer = await self._server.request("/inference/v1/generate", body, headers=headers)
            finally:
                self._replica_loads[replica] -= 1
        choices = sorted(answer["choices"], key=lambda choice: choice["index"])
        completions = [self._completion(choice, set(self._labels[first_label:])) for choice in choices]
        return make_group(request, sampling, answer["prompt_token_ids"], completions, version)

    def _completion(self, choice: Mapping[str, Any], own_labels: set[str]) -> VllmCompletion:
        """Read one completion, and require that only this run's weights wrote it."""
        labels = {span["version"] for span in choice["weight_versions"]}
        if choice["finish_reason"] == "abort" or not labels or not labels <= own_labels:
            raise RunError(
                f"{self._server.name} no longer holds this run's weights: it was restarted, or another run uses it"
            )
        logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
        return VllmCompletion(choice["token_ids"], logprobs, choice["finish_reason"])

    def _content_parts(self, prompt: Prompt) -> list[dict[str, str]]:
        """Their keys still lack the salt, which may change while these are encoded."""
        parts = []
        for kind, content, key in vllm_inputs(prompt, self._prompt_format.family, cache_salt=""):
            url = image_url(content) if kind == "image" else video_url(content)
            parts.append({"type": f"{kind}_url", "url": url, "uuid": key})
        return parts

    async def _hang_up(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._server.close()

    def _set_label(self) -> None:
        self._labels.append(_LABEL_PREFIX + secrets.token_hex(8))
        self._control("/update_weight_version", {"new_version": self._labels[-1]})

    def _in_workers(self, name: str, argument: Any = None) -> Any:
        body = {"method": "vlrl_call", "args": [name, json.dumps(argument)]}
        return self._control("/collective_rpc", body)["results"][0]

    def _control(self, path: str, body: Any = None, method: str = "POST") -> Any:
        return self._start(self._server.control(path, body, method)).result()

    def _start(self, work: Coroutine[Any, Any, T]) -> futures.Future[T]:
        return start_on(self._loop, work)


def _stored_checksums(model: ModelSpec) -> dict[str, int]:
    """The checksums of the tensors that the model has, rounded as vLLM rounds them when it loads the folder."""
    stored = model.stored_weights()
    names = model.names_for_vllm()
    return {
        names.get(name, name): checksum(stored.read(name, weight.shape).to(model.dtype))
        for name, weight in model.family.empty_model(model.dtype).named_parameters()
    }


def check(config: Config) -> None:
    """Refuse an address or a token that cannot work."""
    server_url(config)
    server_token(config)


def check_model(config: Config, family: Family) -> None:
    check_shards(config, family)


def start(_: Components, config: Config, model: ModelSpec, route: Route | None) -> VllmServerEngine:
    return VllmServerEngine(config, model, route)
