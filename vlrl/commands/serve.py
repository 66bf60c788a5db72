"""`vlrl serve`: vLLM's own server, set up for vlrl's client and guarded by a token."""

import json
import os
import socket
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from vlrl.config import Config
from vlrl.engines.vllm.http import server_token, server_url
from vlrl.engines.vllm.internals.inputs import prepare_vllm
from vlrl.engines.vllm.settings import SERVER_PID_VARIABLE, check_installed_vllm, engine_arguments, environment
from vlrl.engines.vllm.token_guard import TOKEN_VARIABLE, TokenGuard
from vlrl.errors import RunError, UserError, require_extra
from vlrl.models.folders import configured_folder
from vlrl.processing.prompts import PromptFormat
from vlrl.processing.spec import ModelSpec
from vlrl.system.loopback import is_loopback, loopback_variables


def serve(config: Config) -> None:
    host, port = _address(config)
    require_extra("vllm", "vllm", "vlrl serve")
    # Trainer ranks mean nothing to a server, whichever engine the config names.
    served = config.model_copy(update={"rollout": config.rollout.model_copy(update={"engine": "vllm_server"})})
    problems = list(served.engine_role.kind.rules(served.rollout, served.max_sequence_tokens))
    if problems:
        raise UserError("\n".join(problems))
    # A fixed name lets the next start remove what a killed server left.
    scratch = Path(config.output_dir).expanduser().absolute()
    with _model(served).without_adapter(scratch.with_name(f".{scratch.name}-served-{port}")) as model:
        _run_server(served, model, host, port)


def _run_server(config: Config, model: ModelSpec, host: str, port: int) -> None:
    arguments = engine_arguments(config, model) | {"data_parallel_size": config.engine_role.replicas}
    os.environ |= environment(model.device_type)
    if is_loopback(host):  # No other machine can use this server, so its inner ports need no network either.
        os.environ |= loopback_variables()
    os.environ["VLLM_SERVER_DEV_MODE"] = "1"  # This opens the routes by which weights are replaced.
    os.environ["VLLM_USE_RUST_FRONTEND"] = "0"  # That frontend would skip the token's guard.
    os.environ[SERVER_PID_VARIABLE] = str(os.getpid())
    os.environ.pop("VLLM_API_KEY", None)  # It would be a second key, which the client does not send.
    os.dup2(2, 1)  # vLLM logs to standard output.
    check_installed_vllm(arguments, model.device_type)
    prepare_vllm(model.folder)
    options = {"host": host, "port": port, "api_server_count": 1, "allowed_origins": "[]"}
    options |= {"enable_scale_out": True, "disable_uvicorn_access_log": True}
    token = server_token(config)
    if token:
        os.environ[TOKEN_VARIABLE] = token
        options["middleware"] = f"{TokenGuard.__module__}.{TokenGuard.__name__}"
    sys.argv = ["vllm", "serve", str(arguments.pop("model")), *command_line(arguments | options)]
    from vllm.entrypoints.cli.main import main

    try:
        main()
    except Exception as error:
        raise RunError(f"vLLM's server failed: {type(error).__name__}: {error}") from error


def command_line(arguments: Mapping[str, Any]) -> Iterator[str]:
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            if value:
                yield f"--{flag}"
            elif not flag.startswith("disable-log"):  # These have no negated form, and are off unless given.
                yield f"--no-{flag}"
        elif isinstance(value, list):
            yield from (f"--{flag}", *map(str, value))
        elif value is not None:
            yield from (f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value))


def _address(config: Config) -> tuple[str, int]:
    """Where to listen: a free port of this machine, on loopback unless there is a token."""
    url = server_url(config)
    key = "rollout.server.url"
    if url.scheme != "http" or url.path != "/":
        raise UserError(f"{key}: vlrl serve listens on http://HOST:PORT; put a proxy in front for TLS or a path")
    port = url.port or 80
    try:
        family, *_, address = socket.getaddrinfo(url.host, port, type=socket.SOCK_STREAM)[0]
        host = str(address[0])
        if not is_loopback(host) and not server_token(config):
            raise UserError(
                f"{key}: whoever can reach {url.host} could replace the model's weights. Put a secret in "
                f"${config.rollout.server.token_env}, for the server and the trainer, or use 127.0.0.1"
            )
        socket.create_server((host, port), family=family).close()  # vLLM would share a port that is in use.
    except OSError as error:
        raise UserError(f"{key}: cannot listen on {url.host} port {port}: {error.strerror}") from error
    return host, port


def _model(config: Config) -> ModelSpec:
    """The model to serve. Data and rewards are not checked, since the server's machine may lack them."""
    replicas = config.engine_role.replicas
    tensor = config.rollout.parallel.tensor
    gpu_count = torch.cuda.device_count()
    on_gpus = config.placement.device == "cuda" or (config.placement.device == "auto" and gpu_count > 0)
    if on_gpus and replicas * tensor > gpu_count:
        raise UserError(
            f"rollout.replicas x rollout.parallel.tensor = {replicas} x {tensor} = {replicas * tensor} GPU(s), "
            f"and this machine has {gpu_count}"
        )
    folder = configured_folder(config.model)
    prompt_format = PromptFormat.for_config(folder, config)
    device_type = "cuda" if on_gpus else "cpu"
    return ModelSpec(folder, prompt_format, device_type, config.model.dtype_on(device_type))
