"""Serves an HTTP application on the address of a service's `SURERUN_HTTP_LISTEN`."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError

from surerun_kernel.errors import Invalid

logger = logging.getLogger(__name__)


@asynccontextmanager
async def listening(application: web.Application, address: str, *, cancels: bool, grace: float) -> AsyncIterator[int]:
    """Gives the port, which the system picks when `address` ends in `:0`.

    With `cancels`, a handler is cancelled when its client leaves. On leaving, handlers get `grace` seconds to end.
    """
    logger.addFilter(_is_ours)
    runner = web.AppRunner(
        application, handler_cancellation=cancels, shutdown_timeout=grace, access_log=None, logger=logger
    )
    await runner.setup()
    try:
        host, _, port = address.rpartition(":")
        try:
            await web.TCPSite(runner, host.strip("[]") or "127.0.0.1", int(port), backlog=1024).start()
        except (OSError, ValueError, OverflowError):
            remedy = "Free that port, or set SURERUN_HTTP_LISTEN to another HOST:PORT."
            raise Invalid(f"Cannot listen for HTTP on {address}. {remedy}") from None
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


def _is_ours(record: logging.LogRecord) -> bool:
    """aiohttp logs a request that is not HTTP with its bytes, which may hold a key."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))
