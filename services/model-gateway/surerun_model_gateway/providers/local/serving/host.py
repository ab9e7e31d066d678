"""The process that holds Ray for the gateways of one machine. Its standard input is the first lease.

A lease is a connection: one line of JSON asks for a model, and one line answers. When the last lease has closed,
however its gateway ended, the host kills all that it has started and removes its folder.
"""

import asyncio
import fcntl
import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import psutil

from surerun_kernel import logs
from surerun_kernel.errors import Unavailable
from surerun_model_gateway.providers.local.recipes import Recipe
from surerun_model_gateway.providers.local.serving.lease import SOCKET
from surerun_model_gateway.providers.local.settings import LocalSettings

if TYPE_CHECKING:
    from surerun_model_gateway.providers.local.serving.cluster import Cluster

log = logging.getLogger(f"{__package__}.host")

_WATCH_SECONDS = 0.5
_START_SECONDS = 3600


class Host:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._leases = 0
        # Ray's calls block, and on Linux its processes die with the thread that started them.
        self._thread = ThreadPoolExecutor(1)
        self._cluster: Cluster | None = None

    async def run(self, first: socket.socket) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self.end)
        async with await asyncio.start_unix_server(self._lease, self._folder / SOCKET):
            await asyncio.gather(self._lease(*await asyncio.open_unix_connection(sock=first)), self._watch())

    def end(self) -> NoReturn:
        """Ray holds nothing that is worth an orderly stop, and the gateways have drained their calls."""
        for _ in range(500):  # one of them may have been starting another
            family = psutil.Process().children(recursive=True)
            if not any([_kill(process) for process in reversed(family)]):  # noqa: C419
                break
            time.sleep(0.01)
        shutil.rmtree(self._folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)  # with those that have lost their parent
        raise SystemExit

    async def _lease(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._leases += 1
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            answering = asyncio.create_task(self._answer(await reader.readuntil(), writer))
            try:
                await reader.read()
            finally:
                answering.cancel()
        self._leases -= 1
        if not self._leases:
            self.end()
        writer.close()

    async def _answer(self, line: bytes, writer: asyncio.StreamWriter) -> None:
        try:
            async with asyncio.timeout(_START_SECONDS):
                answer = {"base_url": await self._deploy(json.loads(line))}
        except TimeoutError:
            answer = {"problem": "No replica started within an hour. Ask the operator to check Ray."}
        except Unavailable as error:
            answer = {"problem": str(error)}
        except Exception:  # Ray's errors have no common base
            log.exception("a model did not start under Ray Serve")
            answer = {"problem": "It did not start under Ray Serve. The model gateway's log has the cause."}
        writer.write(f"{json.dumps(answer)}\n".encode())

    async def _deploy(self, request: dict[str, Any]) -> str:
        loop = asyncio.get_running_loop()
        recipe, settings = Recipe(**request["recipe"]), LocalSettings(**request["settings"])
        cluster = await loop.run_in_executor(self._thread, self._join, settings)
        await loop.run_in_executor(self._thread, cluster.deploy, recipe, settings, request["key"])
        while not (address := await loop.run_in_executor(self._thread, cluster.address_of, recipe.model)):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        return address

    def _join(self, settings: LocalSettings) -> "Cluster":
        from surerun_model_gateway.providers.local.serving.cluster import join  # slow, and others wait for the socket

        self._cluster = self._cluster or join(self._folder, settings)
        return self._cluster

    async def _watch(self) -> None:
        """Logs each change of the replicas. Ends the host when Ray is lost, so that the next call starts afresh."""
        known: dict[str, str] = {}
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if self._cluster:
                self._cluster.check()
                census = asyncio.get_running_loop().run_in_executor(self._thread, self._cluster.census)
                while not (await asyncio.wait([census], timeout=_WATCH_SECONDS))[0]:
                    self._cluster.check()
                for model, states in census.result().items() - known.items():
                    log.info("replicas of %s: %s", model, states)
                known = census.result()


def _kill(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        if process.status() != psutil.STATUS_ZOMBIE:
            process.kill()
            return True
    return False


def _claim(folder: Path) -> bool:
    """Locks the folder for the life of this process, and clears it of what a killed host has left."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(descriptor), folder.lstat()):
            return False
    except (FileNotFoundError, BlockingIOError):
        return False
    shutil.rmtree(folder / "ray", ignore_errors=True)
    (folder / SOCKET).unlink(missing_ok=True)
    return True


def main() -> None:
    logs.configure("model-gateway", "info")
    folder, first = Path(sys.argv[1]), socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or Ray's processes would hold the lease open
    if _claim(folder):
        # Ray's agents would outlive a host that is killed. This shell ends its process group when the pipe closes.
        _tether = subprocess.Popen(["/bin/sh", "-c", "read -r _; kill -s KILL 0"], stdin=subprocess.PIPE)
        host = Host(folder)
        try:
            asyncio.new_event_loop().run_until_complete(host.run(first))
        except Exception as error:
            log.warning("Ray is lost, and the next call starts or joins it again: %s", error)
        finally:
            host.end()


if __name__ == "__main__":
    main()
