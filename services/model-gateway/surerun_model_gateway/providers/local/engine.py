"""One engine process, which serves one model on loopback and never outlives the process that started it."""

import asyncio
import os
import secrets
import signal
import socket
import sys
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import aiohttp

from surerun_kernel.errors import Unavailable
from surerun_model_gateway.providers.local import recipes
from surerun_model_gateway.providers.local.recipes import Launch, Recipe
from surerun_model_gateway.providers.local.supplies import Supplies, prepare

_TETHER = 'exec 3<&0; (read -r _ <&3; kill -s KILL 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
"""Becomes the program, beside a shell that kills the whole process group when its input closes."""


class Address(NamedTuple):
    """Of an OpenAI-compatible server."""

    base_url: str
    api_key: str


class Server(NamedTuple):
    address: Address
    ended: asyncio.Task[str]
    """Says why, once it serves no more."""


@asynccontextmanager
async def engine(recipe: Recipe) -> AsyncIterator[Server]:
    """Enters once the model is loaded. Raises `Unavailable`."""
    supplies = None if recipe.gpus else await _prepare_apart(recipe)
    port, key = free_port(), secrets.token_urlsafe(32)
    launch = recipes.llama_cpp(recipe, supplies, port, key) if supplies else recipes.vllm(recipe, port, key)
    async with _tethered(launch.command, launch.environment, stderr=asyncio.subprocess.STDOUT) as process:
        ended = asyncio.create_task(_obituary(launch, process))
        try:
            await _loaded(launch, f"http://127.0.0.1:{port}{launch.probe}", key, ended)
            yield Server(Address(f"http://127.0.0.1:{port}/v1", key), ended)
        finally:
            ended.cancel()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


async def _loaded(launch: Launch, probe: str, key: str, ended: asyncio.Task[str]) -> None:
    try:
        async with asyncio.timeout(launch.start_seconds), aiohttp.ClientSession() as http:
            while not (await asyncio.wait([ended], timeout=0.05))[0]:
                with suppress(aiohttp.ClientError):
                    async with http.get(probe, headers={"Authorization": f"Bearer {key}"}) as response:
                        if response.status == 200:
                            return
    except TimeoutError:
        raise Unavailable(f"{launch.name} did not start in {launch.start_seconds:g} s. {launch.remedy}") from None
    raise Unavailable(f"While starting, {ended.result()}\n{launch.remedy}")


async def _prepare_apart(recipe: Recipe) -> Supplies:
    command = [sys.executable, "-P", "-m", __package__, recipe.model, recipe.revision]
    async with _tethered(command, os.environ) as process:
        problem = await _last_output(process)
        if await process.wait():
            raise Unavailable(problem or "Preparing the model failed. The model gateway's log has the cause.")
    return prepare(recipe.model, recipe.revision)  # all is cached now, so this only names the paths


@asynccontextmanager
async def _tethered(
    command: Sequence[str], environment: Mapping[str, str], stderr: int | None = None
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Only this process holds the pipe open, so the program and its children end with it, even after SIGKILL."""
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb", 0) as theirs, os.fdopen(writing, "wb", 0):
        process = await asyncio.create_subprocess_exec(
            *("/bin/sh", "-c", _TETHER, "surerun", *command),
            env=dict(environment),
            stdin=theirs,
            stdout=asyncio.subprocess.PIPE,
            stderr=stderr,
            start_new_session=True,
        )
        try:
            yield process
        finally:
            with suppress(ProcessLookupError, PermissionError):  # macOS says the latter of a group of zombies
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()


async def _obituary(launch: Launch, process: asyncio.subprocess.Process) -> str:
    output = asyncio.create_task(_last_output(process))
    try:
        status = await process.wait()
        with suppress(ProcessLookupError, PermissionError):  # its workers hold the output open
            os.killpg(process.pid, signal.SIGKILL)
        return f"{launch.name} ended with status {status}: {await output}"
    finally:
        output.cancel()


async def _last_output(process: asyncio.subprocess.Process) -> str:
    assert process.stdout
    last = deque[bytes](maxlen=8)
    while chunk := await process.stdout.read(4096):
        last.append(chunk)
    return b"".join(last).decode(errors="replace").strip()[-600:]
