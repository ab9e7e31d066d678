"""Serves functions as HTTP tools. Its statuses tell the gateway whether a write may have happened."""

import hmac
import logging
import socket
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from aiohttp import web
from pydantic import ValidationError

from surerun.functions import FunctionTool, ToolCall, ToolError

logger = logging.getLogger("surerun.tools")

_LARGEST_REQUEST = 16 * 1024 * 1024


@asynccontextmanager
async def serving(tools: Iterable[FunctionTool], secret: str, listener: socket.socket) -> AsyncIterator[None]:
    """A function runs to its end even if its caller has left. Leaving waits up to a minute for those under way."""
    by_path, expected = {f"/{tool.name}": tool for tool in tools}, f"Bearer {secret}".encode()

    async def answer(request: web.Request) -> web.Response:
        if not hmac.compare_digest(request.headers.get("Authorization", "").encode(errors="replace"), expected):
            return web.Response(status=401, text="Only Surerun's tool gateway may call this.")
        if (tool := by_path.get(request.path)) is None:
            return web.Response(status=404, text="This function is no longer served.")
        return await _call(tool, request)

    app = web.Application(client_max_size=_LARGEST_REQUEST)
    app.router.add_post("/{name}", answer)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()


async def _call(tool: FunctionTool, request: web.Request) -> web.Response:
    headers = request.headers.copy()
    del headers["Authorization"]
    try:
        arguments = tool.arguments(await request.read(), ToolCall(headers.get("Idempotency-Key", ""), headers))
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors()[:5])
        return web.Response(status=422, text="; ".join(problems))
    try:
        return web.Response(body=(await tool.run(arguments)).encode(errors="replace"), content_type="text/plain")
    except ToolError as error:
        return web.Response(status=429 if error.retryable else 422, text=str(error))
    except (Exception, SystemExit) as error:
        logger.exception("The tool %s failed", tool.name)
        # Its text may hold anything, such as a database's password, so it stays here.
        return web.Response(status=500, text=f"It raised {type(error).__name__}. Its server's log has the details.")
