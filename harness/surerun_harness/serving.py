"""A scenario's world and script over HTTP on loopback, so that the same app runs on a real stack.

    with serve(suite, scenario) as served:
        await client.apply(served.definitions)
        await client.run(suite.app.name, "Account A-1007 was charged twice.")
        assert len(served.collections["tickets"]) == 1

The scenario's faults are not served. The world takes every call to come from the scenario's principal.
"""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import orjson
from aiohttp import web

from surerun_harness.record import parsed
from surerun_harness.rig.business import Business, Request
from surerun_harness.scenario import Scenario
from surerun_harness.script import FixtureMismatch, Script
from surerun_harness.scripted import Backends, Call, ModelRequest
from surerun_harness.scripted.endpoint import Endpoint, Refusal
from surerun_harness.suite import Suite
from surerun_kernel.definitions.kinds import Definition
from surerun_kernel.definitions.models import Model
from surerun_kernel.definitions.tools import Tool


class Served:
    definitions: str
    """The app's own, as JSON for `apply`. Only addresses and credentials differ, so its release is the same."""

    def __init__(self, suite: Suite, scenario: Scenario, backends: Backends, *, scripted: bool) -> None:
        self.business = Business(suite, scenario, scenario.id)
        self.principal = scenario.trusted_environment.principal
        self.began = time.monotonic()
        self.mismatches: list[str] = []
        """What the script or the world had no answer to. Each such request was refused."""
        self._backends = backends
        self._script: Script | None = suite.scripts.get(suite.script_of(scenario) or "") if scripted else None
        self.definitions = json.dumps([self._rebound(each) for each in suite.definitions.values()], indent=2)

    @property
    def collections(self) -> dict[str, list[dict[str, Any]]]:
        collections: dict[str, list[dict[str, Any]]] = orjson.loads(self.business.canonical_json)
        return collections

    def _rebound(self, definition: Definition) -> dict[str, Any]:
        fields = definition.model_dump(mode="json", exclude_unset=True, by_alias=True) | {"kind": definition.kind}
        if isinstance(definition, Tool):
            http: dict[str, Any] = {"url": self._backends.mount(lambda url: _Tool(self, definition, url)).url}
            if endpoint := definition.http or definition.mcp:
                http["timeout"] = endpoint.timeout
            if definition.has_lookup:
                http["lookup"] = {"path": "/effects/{$key}", "match": {"idempotency_key": "{$key}"}}
            return fields | {"http": http, "mcp": None}
        if isinstance(definition, Model) and self._script:
            address = self._backends.model(self._answer).definition["base_url"]
            return fields | {"provider": "openai", "base_url": address, "api_key_env": None}
        return fields

    def _answer(self, request: ModelRequest) -> str | list[Call]:
        assert self._script
        try:
            message = self._script.answer(request.body["messages"], bool(request.body.get("tools")))
        except FixtureMismatch as mismatch:
            self.mismatches.append(str(mismatch))
            raise Refusal(400, None, str(mismatch)) from None
        return [Call(**call["function"]) for call in message.get("tool_calls", ())] or str(message["content"])


class _Tool(Endpoint[Request]):
    def __init__(self, served: Served, tool: Tool, url: str) -> None:
        super().__init__(tool.name, url, {})
        self._served = served
        self._tool = tool

    @property
    def definition(self) -> dict[str, Any]:
        return {"kind": "Tool", "name": self.name, "http": {"url": self.url}}

    async def answer(self, http: web.Request) -> web.StreamResponse:
        served, business = self._served, self._served.business
        if http.method == "GET":
            return self._look_up(http.match_info["key"])
        if not isinstance(arguments := parsed(await http.text()), dict):
            return web.Response(status=400, text="Send the arguments as a JSON object.")
        key = http.headers.get("Idempotency-Key") or f"unkeyed-{len(self.requests)}"
        request = Request(self._tool, arguments, key, served.principal, (time.monotonic() - served.began) * 1000)
        self.requests.append(request)
        try:
            outcome = business.read(request) if self._tool.effect == "read" else business.write(request)
        except FixtureMismatch as mismatch:
            served.mismatches.append(str(mismatch))
            return web.Response(status=400, text=str(mismatch))
        return web.Response(status=outcome.http_status, text=outcome.text)

    def _look_up(self, key: str) -> web.Response:
        if (text := self._served.business.look_up(self.name, key)) is None:
            return web.Response(status=404)
        result = parsed(text)
        return web.json_response(
            (result if isinstance(result, dict) else {"result": result}) | {"idempotency_key": key}
        )


@contextmanager
def serve(suite: Suite, scenario: Scenario, *, scripted: bool = True) -> Iterator[Served]:
    """Without `scripted`, or without a script, the app keeps its own model.

    A script speaks OpenAI's format, so a Model of another provider does get another release.
    """
    with Backends() as backends:
        yield Served(suite, scenario, backends, scripted=scripted)
