"""A Ray Serve replica: one engine, and a keyed relay to it. Neither outlives the other."""

import asyncio
import hashlib
import hmac
import logging
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

import aiohttp
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from surerun_model_gateway.providers.local.engine import engine
from surerun_model_gateway.providers.local.recipes import Recipe


def digest(key: str) -> bytes:
    """Ray stores a deployment's arguments and shows them to its users, so the key is not among them."""
    return hashlib.sha256(key.encode()).digest()


class Replica:
    async def __init__(self, recipe: Recipe, key_digest: bytes) -> None:  # type: ignore[misc]
        self._key_digest = key_digest
        self._resources = AsyncExitStack()
        server = await self._resources.enter_async_context(engine(recipe))
        server.ended.add_done_callback(_follow)
        self._url = server.address.base_url
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(force_close=True),  # llama.cpp announces keep-alive, and hangs up
            timeout=aiohttp.ClientTimeout(),  # the gateway decides how long to wait
            headers={"Authorization": f"Bearer {server.address.api_key}", "Content-Type": "application/json"},
        )

    async def __call__(self, request: Request) -> Response:
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if not hmac.compare_digest(digest(key), self._key_digest):
            return JSONResponse({"error": {"message": "Call this model through Surerun's model gateway."}}, 401)
        path = request.url.path.partition("/v1/")[2]
        answer = await self._http.post(f"{self._url}/{path}", data=await request.body())
        return StreamingResponse(_relay(answer), answer.status, media_type=answer.content_type)


async def _relay(answer: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """When the caller hangs up, so does this, and the engine stops generating."""
    async with answer:
        async for chunk in answer.content.iter_any():
            yield chunk


def _follow(ended: asyncio.Task[str]) -> None:
    """Serve stops routing to a dead replica at once, and to one that fails its health check only after several."""
    if not ended.cancelled():
        logging.getLogger("ray.serve").error("This replica ends, since %s", ended.result())
        os._exit(1)
