"""The process that holds one vLLM replica, and answers its `VllmEngine` through a pipe."""

import json
import os
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from vlrl.errors import ProcessDied, RunError, UserError
from vlrl.protocols import POLL_SECONDS
from vlrl.system.garbage import collect_less_often

if TYPE_CHECKING:
    from vlrl.engines.vllm.settings import VllmInput


class EngineProcess:
    """vLLM's engine in the child process. Each method answers one call of `VllmEngine`."""

    def start(self, arguments: dict[str, Any], device_type: str) -> None:
        from vllm import LLM

        from vlrl.engines.vllm.internals.inputs import prepare_vllm
        from vlrl.engines.vllm.settings import check_installed_vllm

        check_installed_vllm(arguments, device_type)
        prepare_vllm(Path(arguments["model"]))
        try:
            self._llm = LLM(**arguments)
        except ValidationError as error:
            reasons = "; ".join(" ".join([*map(str, problem["loc"]), problem["msg"]]) for problem in error.errors())
            raise UserError(f"rollout.vllm: vLLM refuses its {error.title}: {reasons}") from error
        self._engine = self._llm.llm_engine
        self._unfinished: set[str] = set()

    def add(
        self,
        slot: int,
        token_ids: list[int],
        media: list["VllmInput"],
        cache_salt: str,
        arguments: dict[str, Any],
    ) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        prompt: dict[str, Any] = {"prompt_token_ids": token_ids, "cache_salt": cache_salt}
        for kind, content, key in media:
            prompt.setdefault("multi_modal_data", {}).setdefault(kind, []).append(content)
            prompt.setdefault("multi_modal_uuids", {}).setdefault(kind, []).append(key)
        (rendered,) = self._engine.renderer.render_cmpl([prompt])
        params = SamplingParams(**arguments, output_kind=RequestOutputKind.FINAL_ONLY, flat_logprobs=True)
        self._engine.add_request(str(slot), rendered, params)
        self._unfinished.add(str(slot))

    def poll(self) -> list[tuple[int, list[int], list[Any]]]:
        """For each group that has finished: its slot, the prompt as vLLM expanded it, and its completions."""
        from vlrl.engines.vllm.settings import VllmCompletion

        deadline = time.monotonic() + POLL_SECONDS
        finished: list[tuple[int, list[int], list[Any]]] = []
        while self._unfinished and not finished and time.monotonic() < deadline:
            for output in self._engine.step():
                self._unfinished.remove(output.request_id)
                completions = []
                for each in output.outputs:
                    completions.append(
                        VllmCompletion(list(each.token_ids), list(each.logprobs.logprobs), each.finish_reason)
                    )
                finished.append((int(output.request_id), output.prompt_token_ids, completions))
        return finished

    def abort(self) -> None:
        self._engine.abort_request(list(self._unfinished))
        self._unfinished.clear()

    def pause(self) -> None:
        self._engine.sleep(0, mode="keep")

    def sleep(self, level: int) -> None:
        self._engine.sleep(level)

    def wake(self, tags: list[str] | None) -> None:
        if self._engine.is_sleeping():
            self._engine.wake_up(tags)

    def in_workers(self, name: str, argument: Any) -> None:
        self._engine.collective_rpc("vlrl_call", args=(name, json.dumps(argument)))

    def close(self) -> None:
        if hasattr(self, "_engine"):
            self._engine.engine_core.shutdown()


def serve(descriptor: int) -> None:
    collect_less_often()
    connection = Connection(descriptor)
    process = EngineProcess()
    try:
        while True:
            method, arguments = connection.recv()
            connection.send(_answer(process, method, arguments))
    except (EOFError, ConnectionError):
        process.close()
        os._exit(0)  # vLLM's threads could keep the interpreter from ending.
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _answer(process: EngineProcess, method: str, arguments: tuple[Any, ...]) -> tuple[Any, Exception | None]:
    from vlrl.engines.vllm.settings import worker_fault

    try:
        return getattr(process, method)(*arguments), None
    except UserError as error:
        return None, error
    except Exception as error:
        fault = worker_fault(str(error))
        if fault:
            return None, RunError(fault)
        traceback.print_exc()
        kind = ProcessDied if type(error).__name__ == "EngineDeadError" else RunError
        return None, kind(f"vLLM failed in {method}: {type(error).__name__}: {error}")
