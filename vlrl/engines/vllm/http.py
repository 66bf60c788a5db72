"""Requests to the rollout server: its address and token, retries, and what each failure means."""

import asyncio
import logging
import os
import time
from typing import Any

import httpx

from vlrl.config import Config
from vlrl.engines.vllm.settings import worker_fault
from vlrl.errors import RunError, UserError

log = logging.getLogger("vlrl")
_RETRY_SECONDS = 30  # This applies to a server that has answered before.


class WorkerFault(RunError):
    """vlrl's own code in the server's workers refused."""


def server_url(config: Config) -> httpx.URL:
    text = config.rollout.server.url
    try:
        url = httpx.URL(text)
        if url.scheme in ("http", "https") and url.host and 0 < (url.port or 80) < 65536:
            return url
    except httpx.InvalidURL:
        pass
    raise UserError(f"rollout.server.url: {text} is not an address like http://127.0.0.1:8000")


def server_token(config: Config) -> str:
    variable = config.rollout.server.token_env
    token = os.environ.get(variable, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise UserError(f"${variable} (rollout.server.token_env) must be printable ASCII, to fit in an HTTP header")
    return token


class Connection:
    """Every request through it must be safe to repeat."""

    def __init__(self, config: Config) -> None:
        self._settings = config.rollout.server
        url = server_url(config)
        token = server_token(config)
        self.name = f"the vLLM server at {url.copy_with(userinfo=b'')}"
        self._answered = False
        self._client = httpx.AsyncClient(
            base_url=url,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            limits=httpx.Limits(max_connections=None),
            timeout=httpx.Timeout(None, connect=min(10, self._settings.timeout_seconds)),  # Callers set deadlines.
            trust_env=False,  # A proxy that is meant for the internet cannot reach a server inside the cluster.
        )

    async def control(self, path: str, body: Any = None, method: str = "POST") -> Any:
        """A request that may take `timeout_seconds`. The first one waits that long for the server to start."""
        try:
            return await asyncio.wait_for(self.request(path, body, method), self._settings.timeout_seconds)
        except TimeoutError as error:
            raise self.timed_out() from error

    async def request(self, path: str, body: Any, method: str = "POST", headers: dict[str, str] | None = None) -> Any:
        first_failure = None
        pause_seconds = 0.1
        while True:
            try:
                response = await self._client.request(method, path, json=body, headers=headers)
                if response.is_success:
                    self._answered = True
                    return response.json()
                failure = self._transient(response)
            except httpx.TransportError as error:
                failure = str(error) or type(error).__name__
            except ValueError as error:
                raise UserError(f"{self.name} does not answer in JSON; start it with vlrl serve") from error
            if first_failure is None:
                first_failure = time.monotonic()
                if not self._answered:
                    log.info("waiting up to %g s for %s (%s)", self._settings.timeout_seconds, self.name, failure)
            retry_seconds = min(_RETRY_SECONDS, self._settings.timeout_seconds / 2)
            if self._answered and time.monotonic() - first_failure > retry_seconds:
                raise RunError(f"{self.name} has died or keeps failing ({failure}); see its log, and start it again")
            await asyncio.sleep(pause_seconds)
            pause_seconds = min(2.0, 2 * pause_seconds)

    def timed_out(self) -> RunError:
        fix = "see its log" if self._answered else "start it with vlrl serve and the same config"
        seconds = self._settings.timeout_seconds
        return RunError(f"{self.name} gave no answer in {seconds:g} s (rollout.server.timeout_seconds); {fix}")

    async def close(self) -> None:
        await self._client.aclose()

    def _transient(self, response: httpx.Response) -> str:
        """Describes a failure that is worth retrying, and raises for any other."""
        status = response.status_code
        failure = f"HTTP {response.status_code}: {response.text[:500]}"
        fault = worker_fault(response.text)
        if fault:
            raise WorkerFault(fault)
        if status in (401, 403):
            raise UserError(f"{self.name} refused the token; set ${self._settings.token_env} as it was for vlrl serve")
        if status in (404, 405) or "vlrl_call" in response.text:
            raise UserError(f"{self.name} lacks what vlrl needs ({response.url.path}); start it with vlrl serve")
        if status < 500 and status not in (408, 429):
            raise RunError(f"{self.name} refused a request to {response.url.path}: {failure}")
        return failure
