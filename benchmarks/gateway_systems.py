"""The gateways that are measured: Surerun with keys, a price and a budget, and Portkey with none of them."""

import asyncio
import os
import shutil
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import click

from benchmarks import processes
from benchmarks.gateway_mock import PACED, USAGE
from benchmarks.mock import Mock
from benchmarks.stack import pids_of
from benchmarks.workload import Refused
from surerun import AsyncClient
from surerun_cli.stack.ports import Claims, is_listening
from surerun_harness.clusters.local import LocalCluster
from surerun_harness.scripted import budget, definitions
from surerun_harness.waiting import eventually
from surerun_kernel.downloads import filled_once, versioned

MODEL = "scripted"

_PORTKEY = ("@portkey-ai/gateway@1.15.2", "@hono/node-server@1.14.1")
_PRICE = {"input_per_million": 1, "output_per_million": 4}
_COST = Decimal(USAGE["prompt_tokens"] + 4 * USAGE["completion_tokens"]) / 10**6
_SETTLE_SECONDS = 10


@dataclass(frozen=True, slots=True)
class System:
    urls: Sequence[str]
    headers: dict[str, str]
    pids: dict[str, int]
    """The processes that take the requests have `gateway` in their names."""
    audit: Callable[[int], Awaitable[None]] | None = None
    """Refuses unless the system's own records agree with this many answers."""


@asynccontextmanager
async def surerun(mock: Mock, replicas: int) -> AsyncIterator[System]:
    with LocalCluster(scale={"model-gateway": replicas}) as cluster:
        connection = cluster.connection
        async with AsyncClient(connection.grpc, connection.key) as client:
            model = {"kind": "Model", "base_url": f"{mock.url}/v1", "price": _PRICE, "max_output_tokens": 4096}
            models = [{**model, "name": name, "model": name} for name in (MODEL, PACED)]
            await client.apply(definitions(*models, budget("1000000", period="month")))

            async def audit(answers: int) -> None:
                for _ in range(10 * _SETTLE_SECONDS):
                    if (charged := (await client.usage()).budgets[0].spent_usd) == answers * _COST:
                        return
                    await asyncio.sleep(0.1)
                raise Refused(f"The answers cost ${answers * _COST}, but the budget was charged ${charged}.")

            pids = {name.replace("tool-gateway", "tools"): pid for name, pid in pids_of(cluster).items()}
            yield System(connection.gateways, {"Authorization": f"Bearer {connection.key}"}, pids, audit)


def install_portkey() -> Path:
    """The script that starts it. Downloads on first use."""
    if not (shutil.which("npm") and shutil.which("node")):
        raise click.UsageError("Portkey needs Node.js and npm. Install them, or pass --no-peer.")

    def fill(folder: Path) -> None:
        print("Installing Portkey (once)", file=sys.stderr)
        options = ["--silent", "--ignore-scripts", "--no-audit", "--no-fund", "--prefix", str(folder)]
        subprocess.run(["npm", "install", *options, *_PORTKEY], check=True)

    folder = filled_once(processes.ROOT / ".build" / versioned("portkey", _PORTKEY), fill)
    return folder / "node_modules/@portkey-ai/gateway/build/start-server.js"


@asynccontextmanager
async def portkey(mock: Mock, instances: int) -> AsyncIterator[System]:
    command = ["node", str(install_portkey()), "--headless"]
    environment = {"PATH": os.environ["PATH"], "NODE_ENV": "production"}
    with ExitStack() as stack:
        claims = stack.enter_context(Claims())
        ports = [claims.take_any() for _ in range(instances)]
        pids = {f"gateway-{port}": _start(stack, [*command, f"--port={port}"], environment) for port in ports}
        await eventually(lambda: all(map(is_listening, ports)), "Portkey to listen")
        routing = {"x-portkey-provider": "openai", "x-portkey-custom-host": f"{mock.url}/v1"}
        yield System(
            [f"http://127.0.0.1:{port}/v1" for port in ports], {"Authorization": "Bearer none", **routing}, pids
        )


def _start(stack: ExitStack, command: list[str], environment: dict[str, str]) -> int:
    process = stack.enter_context(subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL))
    stack.callback(process.kill)
    return process.pid
