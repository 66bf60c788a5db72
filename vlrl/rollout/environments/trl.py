"""`type: trl`: a class written for TRL's `environment_factory`, whose public methods are the model's tools."""

import functools
import inspect
import json
import random
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from PIL.Image import Image

from vlrl.errors import UserError
from vlrl.rollout.environments.hosted import AdaptedStep, finished
from vlrl.rollout.tools.signature import Schema, check_arguments
from vlrl.rollout.tools.syntax import parse_call, written_calls
from vlrl.rollout.tools.toolbox import MAX_CALLS_PER_TURN
from vlrl.system.secrets import redacted
from vlrl.types import IMAGE_MARK, ToolCall
from vlrl.workers.user_code import load_named

_NOT_TOOLS = ("reset", "get_reward", "close")
_MAX_STATE_CHARS = 100_000


class TrlEnvironment:
    """An episode ends when the model writes a turn with no call, as it does in TRL."""

    def __init__(self, factory: str, **options: Any) -> None:
        self._factory = _loaded(factory)
        self._options = options
        self._instance: Any = None
        self._tools: dict[str, Callable[..., Any]] = {}
        self._tool_schemas: list[Schema] = []

    @classmethod
    def check(cls, factory: str, **options: Any) -> None:
        _loaded(factory)

    def reset(self, row: Mapping[str, Any], seed: int) -> Any:
        from transformers.utils import get_json_schema

        # TRL's classes are given no seed, so they draw from the global generators, of which each episode has its own.
        random.seed(seed)
        np.random.seed(seed % 2**32)
        make = self._factory
        if isinstance(make, Mapping):
            if row.get("environment") not in make:
                raise UserError(f"the row's `environment` column should be one of {', '.join(make)}")
            make = make[row["environment"]]
        self._instance = make(**self._options)
        for name, _ in inspect.getmembers(type(self._instance), inspect.isfunction):
            if not name.startswith("_") and name not in _NOT_TOOLS:
                self._tools[name] = getattr(self._instance, name)
        self._tool_schemas = [get_json_schema(tool) for tool in self._tools.values()]
        # TRL passes the row's columns. The seed is one of them if `reset` can take it.
        parameters = inspect.signature(self._instance.reset).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        columns = {name: value for name, value in {"seed": seed, **row}.items() if takes_any or name in parameters}
        return _observation(finished(self._instance.reset(**columns)))

    def step(self, text: str) -> AdaptedStep:
        calls = written_calls(text)[:MAX_CALLS_PER_TURN]
        return AdaptedStep(done=not calls, calls=tuple(map(self._answer, calls)))

    def close(self) -> None:
        if hasattr(self._instance, "close"):
            finished(self._instance.close())

    def _final_report(self) -> tuple[float, dict[str, Any]]:
        """The reward, and the attributes that reward functions find under `environments`."""
        reward = finished(self._instance.get_reward()) if hasattr(self._instance, "get_reward") else 0.0
        state = {}
        for name in dir(self._instance):
            if name.startswith("__"):
                continue
            try:
                text = json.dumps(getattr(self._instance, name), default=_as_list)
            except Exception:  # It is a method, a connection, or a property that raises.
                continue
            if len(text) <= _MAX_STATE_CHARS:
                state[name] = json.loads(text)
        return reward, state

    def _answer(self, written: str) -> tuple[ToolCall, Any]:
        """In TRL a method's exception is the model's mistake, and its message is the reply."""
        schemas = dict(zip(self._tools, self._tool_schemas, strict=True))
        call = ToolCall()
        try:
            name, arguments = parse_call(written, schemas)
            call = ToolCall(name=name, arguments=arguments)
            if name not in schemas:
                raise UserError(f"there is no such tool; the tools are: {', '.join(schemas)}")
            check_arguments(schemas[name], arguments)
            reply = _observation(finished(self._tools[name](**arguments))) or ["None"]
        except Exception as error:
            reason = redacted(str(error))
            return replace(call, reply=f"Error: {reason}", error=reason), f"Error: {reason}"
        text = "".join(IMAGE_MARK if isinstance(part, Image) else part for part in reply)
        images = [part for part in reply if isinstance(part, Image)]
        return replace(call, reply=text, image_count=len(images)), reply


@functools.cache
def _loaded(factory: str) -> Any:
    return load_named(factory)


def _as_list(value: Any) -> Any:
    return sorted(value) if isinstance(value, set | frozenset) else value.tolist()


def _observation(returned: Any) -> list[str | Image]:
    """TRL's methods return nothing, a list of content blocks, or any other value, which is shown as text."""
    if returned is None:
        return []
    is_blocks = isinstance(returned, list) and all(isinstance(block, dict) and "type" in block for block in returned)
    if is_blocks and returned:
        return [block["image"] if block["type"] == "image" else block["text"] for block in returned]
    return [returned if isinstance(returned, Image) else str(returned)]
