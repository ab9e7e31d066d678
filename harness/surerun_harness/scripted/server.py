"""One HTTP server on loopback for any number of scripted endpoints."""

import asyncio
import secrets
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Self

from aiohttp import web

from surerun_harness.scripted.endpoint import Endpoint, HangUp, Refusal
from surerun_harness.scripted.model import ScriptedModel, Turn
from surerun_harness.scripted.tool import Result, ScriptedTool

_LARGEST_REQUEST = 256 << 20


class Backends:
    """A context manager. It serves from a thread of its own, so its user may block, or move between event loops."""

    def __init__(self) -> None:
        self._endpoints: dict[str, Endpoint[Any]] = {}

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="scripted backends", daemon=True)
        self._thread.start()
        self._finish(self._start())
        return self

    def __exit__(self, *_: object) -> None:
        self.heal()
        self._finish(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def model(self, *turns: Turn, name: str = "model", **fields: Any) -> ScriptedModel:
        """A turn is text, a call, a list of calls, or a function of the request. `fields` go into the definition."""
        path = secrets.token_hex(8)
        model = self._endpoints[path] = ScriptedModel(name, f"{self._url}/{path}", turns or ["Done."], fields)
        return model

    def tool(self, name: str, result: Result = "ok", **fields: Any) -> ScriptedTool:
        """`fields` go into the definition, such as `effect="read"`, `idempotent=True` or `http={"timeout": 1}`."""
        path = secrets.token_hex(8)
        tool = self._endpoints[path] = ScriptedTool(name, f"{self._url}/{path}", result, fields)
        return tool

    def mount(self, make: Callable[[str], Endpoint[Any]]) -> Endpoint[Any]:
        """An endpoint of another kind, which `make` makes from its URL."""
        path = secrets.token_hex(8)
        endpoint = self._endpoints[path] = make(f"{self._url}/{path}")
        return endpoint

    def heal(self) -> None:
        """Removes the faults of every endpoint."""
        for endpoint in self._endpoints.values():
            endpoint.heal()

    def _finish(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _start(self) -> None:
        application = web.Application(client_max_size=_LARGEST_REQUEST)
        application.router.add_post("/{endpoint}{rest:(/v1/chat/completions)?}", self._answer)
        application.router.add_get("/{endpoint}/effects/{key}", self._answer)
        self._runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start()
        self._url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def _answer(self, http: web.Request) -> web.StreamResponse:
        if (endpoint := self._endpoints.get(http.match_info["endpoint"])) is None:
            raise web.HTTPNotFound
        try:
            return await endpoint.answer(http)
        except Refusal as refusal:
            error = {"error": {"message": str(refusal)}}
            return web.json_response(error, status=refusal.status, headers=refusal.headers)
        except (HangUp, ConnectionError):
            if http.transport:
                http.transport.close()
            return web.Response()
