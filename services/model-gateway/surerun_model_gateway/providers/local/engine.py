"""One `llama-server` process, which serves one model on loopback."""

import asyncio
import logging
import os
import secrets
import socket
import sys
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import aiohttp
import psutil

from surerun_kernel.errors import Unavailable
from surerun_model_gateway.providers.local.supplies import Supplies, prepare

log = logging.getLogger(__name__)

_TEMPLATE = Path(__file__).with_name("chat.jinja")
_CONTEXT_TOKENS = 8192
_START_SECONDS = 120


class Address(NamedTuple):
    base_url: str
    api_key: str


class Engine:
    def __init__(self, model: str, http: aiohttp.ClientSession) -> None:
        self._model = model
        self._http = http
        self._life: asyncio.Task[None] | None = None
        self._ready: asyncio.Future[Address | str] | None = None

    async def address(self) -> Address:
        """Starts the server unless it is running or starting. A caller that gives up does not stop the start."""
        if self._ready is None or self._life is None or self._life.done():
            self._ready = asyncio.get_running_loop().create_future()
            self._life = asyncio.create_task(self._live(self._ready))
        outcome = await asyncio.shield(self._ready)
        if isinstance(outcome, str):
            raise Unavailable(outcome)
        return outcome

    async def close(self) -> None:
        if self._life:
            self._life.cancel()
            await asyncio.wait([self._life])

    async def _live(self, ready: asyncio.Future[Address | str]) -> None:
        problem = "The model gateway stopped while the model was starting. Try again."
        try:
            await self._serve(await _prepare_apart(self._model), ready)
        except Unavailable as error:
            problem = str(error)
        except OSError as error:
            problem = f"llama.cpp did not start ({error!r}). Check the machine's free memory and load."
        finally:
            if not ready.done():
                ready.set_result(problem)

    async def _serve(self, supplies: Supplies, ready: asyncio.Future[Address | str]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        address = Address(f"http://127.0.0.1:{port}/v1", secrets.token_urlsafe(32))
        # It gets none of the gateway's environment, which holds secrets. Its threads sleep when they have no work:
        # spinning ones slow each other down a hundredfold on a busy machine.
        environment = {"LLAMA_API_KEY": address.api_key, "OMP_WAIT_POLICY": "passive"}
        process = await asyncio.create_subprocess_exec(
            *_command(supplies, port),
            env=environment,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        output = asyncio.create_task(_last_output(process))
        try:
            async with asyncio.timeout(_START_SECONDS):
                while not await self._serves(port, address.api_key):
                    if (await asyncio.wait([output], timeout=0.05))[0]:
                        raise Unavailable(
                            f"llama.cpp stopped while starting: {output.result()}\n"
                            f"Check the free memory, or delete {supplies.weights.parent} to fetch the model again."
                        )
            ready.set_result(address)
            said, status = await output, await process.wait()
            log.warning(
                "llama.cpp ended with status %s; the next call of %s restarts it: %s", status, self._model, said
            )
        finally:
            output.cancel()
            await _end(process)

    async def _serves(self, port: int, api_key: str) -> bool:
        with suppress(aiohttp.ClientError):
            headers = {"Authorization": f"Bearer {api_key}"}
            async with self._http.get(f"http://127.0.0.1:{port}/props", headers=headers) as response:
                return response.status == 200
        return False


def _command(supplies: Supplies, port: int) -> list[str]:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    options = {
        "--model": supplies.weights,
        "--chat-template-file": _TEMPLATE,
        "--host": "127.0.0.1",
        "--port": port,
        "--ctx-size": _CONTEXT_TOKENS,
        "--threads": min(usable or 1, psutil.cpu_count(logical=False) or 8, 8),
        "--parallel": 1,  # calls that ran together would share the context, and one could crowd out another
        "--cache-ram": 0,
    }
    switches = ["--jinja", "--offline", "--no-webui", "--no-slots"]
    return [str(supplies.server), *switches, *(str(word) for option in options.items() for word in option)]


async def _prepare_apart(model: str) -> Supplies:
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", __package__, model, stdin=asyncio.subprocess.DEVNULL, stdout=asyncio.subprocess.PIPE
    )
    try:
        problem = await _last_output(process)
        if await process.wait():
            raise Unavailable(problem or "Preparing the model failed. The model gateway's log has the cause.")
    finally:
        await _end(process)
    return prepare(model)  # all is cached now, so this only names the paths


async def _last_output(process: asyncio.subprocess.Process) -> str:
    assert process.stdout
    last = deque[bytes](maxlen=8)
    while chunk := await process.stdout.read(4096):
        last.append(chunk)
    return b"".join(last).decode(errors="replace").strip()[-600:]


async def _end(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await process.wait()
