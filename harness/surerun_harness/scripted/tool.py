"""The backend of an HTTP tool."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import orjson
from aiohttp import web

from surerun_harness.scripted.endpoint import Endpoint


@dataclass(frozen=True, slots=True)
class ToolRequest:
    arguments: Any
    key: str | None
    """Its `Idempotency-Key`."""
    authorization: str | None = field(default=None, repr=False)
    at: float = field(default_factory=time.monotonic)


LOOKUP = {"path": "/effects/{$key}", "match": {"key": "{$key}"}}
"""For `http={"lookup": LOOKUP}`. The record that it finds has the effect's `key` and `result`."""

Result = str | bytes | Callable[[ToolRequest], str | bytes]


class ScriptedTool(Endpoint[ToolRequest]):
    """Honours `Idempotency-Key` only if it is defined as `idempotent`. Otherwise each request has an effect.

    A request that a hold or a delay keeps past its caller's patience still has its effect afterwards.
    """

    def __init__(self, name: str, url: str, result: Result, fields: Mapping[str, Any]) -> None:
        super().__init__(name, url, fields)
        self.effects: list[ToolRequest] = []
        """The requests that were carried out."""
        self._result = result
        self._answers: dict[str | None, str | bytes] = {}

    @property
    def definition(self) -> dict[str, Any]:
        http = {"url": self.url, **self.fields.get("http", {})}
        return {"kind": "Tool", "name": self.name, "parameters": {"type": "object"}, **self.fields, "http": http}

    async def answer(self, http: web.Request) -> web.StreamResponse:
        if http.method == "GET":
            return self._look_up(http.match_info["key"])
        key, authorization = http.headers.get("Idempotency-Key"), http.headers.get("Authorization")
        self.requests.append(request := ToolRequest(orjson.loads(await http.read()), key, authorization))
        await self._suffer(request, midway=False)
        if not (self.fields.get("idempotent") and request.key and request.key in self._answers):
            self.effects.append(request)
            self._answers[request.key] = self._result(request) if callable(self._result) else self._result
        result = self._answers[request.key]
        await self._suffer(request, midway=True)
        return web.Response(text=result) if isinstance(result, str) else web.Response(body=result)

    def _look_up(self, key: str) -> web.Response:
        if key not in self._answers:
            raise web.HTTPNotFound
        return web.json_response({"key": key, "result": self._answers[key]})
