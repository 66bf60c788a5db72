"""The check of the rollout server's token, which runs inside vLLM's server."""

import hmac
import os
from typing import Any

TOKEN_VARIABLE = "VLRL_REQUIRED_TOKEN"  # vLLM builds the guard, so the token reaches it through this variable.


class TokenGuard:
    """ASGI middleware for every route. vLLM's own API key leaves open those that replace the weights."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._header = f"Bearer {os.environ[TOKEN_VARIABLE]}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or hmac.compare_digest(given, self._header):
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            await send({"type": "http.response.start", "status": 401, "headers": [(b"www-authenticate", b"Bearer")]})
            await send({"type": "http.response.body", "body": b"a token is required\n"})
        else:
            await send({"type": "websocket.close"})
