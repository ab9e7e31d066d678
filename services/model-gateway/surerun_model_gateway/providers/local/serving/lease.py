"""A gateway's side: one connection to the host for each model, held for as long as it uses the model."""

import asyncio
import hmac
import json
import os
import site
import socket
import subprocess
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from surerun_kernel.downloads import cache_folder
from surerun_kernel.errors import Unavailable
from surerun_model_gateway.providers.local.engine import Address, Server
from surerun_model_gateway.providers.local.recipes import Recipe
from surerun_model_gateway.providers.local.settings import LocalSettings

SOCKET = "host.sock"
_ATTEMPTS = 4
_PARTING_SECONDS = 5


@dataclass(frozen=True, slots=True)
class Installation:
    """What its gateways agree on without talking to each other."""

    secret: str = field(repr=False)

    def derive(self, purpose: str) -> str:
        return hmac.new(self.secret.encode(), f"local serving: {purpose}".encode(), "sha256").hexdigest()

    @property
    def name(self) -> str:
        return f"surerun-ray-{self.derive('name')[:12]}"

    @property
    def folder(self) -> Path:
        """Not under TMPDIR or the home: Ray's sockets lie deep in it, and a socket's path has about 100 bytes."""
        return Path("/tmp", self.name)


@asynccontextmanager
async def replicas(installation: Installation, settings: LocalSettings, recipe: Recipe) -> AsyncIterator[Server]:
    """Enters once a replica serves. Raises `Unavailable`."""
    key = installation.derive("calls")
    chosen = settings.model_dump(include=set(LocalSettings.model_fields) - {"ray_token"})
    request = json.dumps({"recipe": asdict(recipe), "settings": chosen, "key": key})
    for attempt in range(_ATTEMPTS):  # a host may be ending, or lose the race with another that is starting
        await asyncio.sleep(attempt)
        async with _connection(installation, settings) as (reader, writer):
            writer.write(f"{request}\n".encode())
            if not (line := await _next_line(reader)):
                continue
            answer = json.loads(line)
            if "problem" in answer:
                raise Unavailable(answer["problem"])
            ended = asyncio.create_task(_end_of(reader))
            try:
                yield Server(Address(answer["base_url"], key), ended)
            finally:
                ended.cancel()
                await asyncio.wait([ended])
            return
    raise Unavailable("Ray keeps stopping while it starts. The model gateway's log has the cause.")


@asynccontextmanager
async def _connection(
    installation: Installation, settings: LocalSettings
) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
    folder = installation.folder
    folder.mkdir(0o700, exist_ok=True)
    if (found := folder.lstat()).st_uid != os.getuid() or found.st_mode & 0o077:
        raise Unavailable(f"{folder} is not private to the model gateway's user. Remove it.")
    try:
        reader, writer = await asyncio.open_unix_connection(folder / SOCKET)
    except (FileNotFoundError, ConnectionError):
        reader, writer = await asyncio.open_unix_connection(sock=_start_host(installation, settings))
    try:
        yield reader, writer
    finally:
        # If this was the last lease, the host hangs up only when nothing of Ray is left.
        with suppress(OSError, RuntimeError):
            writer.write_eof()
            async with asyncio.timeout(_PARTING_SECONDS):
                await reader.read()
        writer.close()


def _start_host(installation: Installation, settings: LocalSettings) -> socket.socket:
    """It is born with a lease, so there is no moment in which it could be left behind."""
    ours, theirs = socket.socketpair()
    with theirs:
        host = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.host", str(installation.folder)],
            env=_environment(installation, settings),
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
    threading.Thread(target=host.wait, daemon=True).start()
    return ours


def _environment(installation: Installation, settings: LocalSettings) -> dict[str, str]:
    """None of the gateway's secrets, and all that keeps Ray from calling out."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("SURERUN_", "RAY_", "OTEL_"))}
    token = settings.ray_token.get_secret_value() if settings.ray_address else installation.derive("ray")
    return {
        "HF_HOME": str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface")),
        "PYTHONUSERBASE": site.getuserbase(),
        **kept,
        "SURERUN_CACHE": str(cache_folder()),
        "SURERUN_CONDA_CHANNEL": os.environ.get("SURERUN_CONDA_CHANNEL", ""),
        "HOME": str(installation.folder),  # see `cluster.join`
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it finds its own address by way of a public DNS server's
        **({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token} if token else {"RAY_AUTH_MODE": "disabled"}),
    }


async def _next_line(reader: asyncio.StreamReader) -> bytes:
    with suppress(ConnectionError):
        return await reader.readline()
    return b""


async def _end_of(reader: asyncio.StreamReader) -> str:
    await _next_line(reader)
    return "Ray has stopped"
