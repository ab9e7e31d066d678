"""Surerun with its default settings, driven through the Python client."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from decimal import Decimal
from typing import Any

from psycopg import AsyncConnection

from benchmarks.mock import USAGE, Mock
from benchmarks.workload import LONG_STEPS, STEP_BYTES, Load, Refused, Task, drive
from surerun import AsyncClient
from surerun_harness.clusters.local import LocalCluster
from surerun_harness.scripted import budget, definitions

PROFILES = ("embedded", "kafka")

_APP = "agent"
_PRICE = {"input_per_million": 1, "output_per_million": 4}
_COST_PER_TURN = (
    Decimal(
        USAGE["prompt_tokens"] * _PRICE["input_per_million"] + USAGE["completion_tokens"] * _PRICE["output_per_million"]
    )
    / 10**6
)
# A gateway drops its copy of a result when it reads that the run has recorded it. No API shows how far it has read.
_COPIES = {
    "model gateway's consumer": b"SELECT FROM model_gateway.calls LIMIT 1",
    "tool gateway's consumer": b"SELECT FROM tool_gateway.effects WHERE outcome IS NOT NULL LIMIT 1",
}


class Surerun:
    def __init__(self, cluster: LocalCluster, client: AsyncClient, admin: AsyncConnection[Any]) -> None:
        self.database_url = cluster.connection.database
        self.pids = pids_of(cluster)
        self._client = client
        self._admin = admin
        self._runs = self._turns = 0

    async def drive(self, load: Load) -> list[float]:
        return await drive(load, self._run)

    async def behind(self) -> str | None:
        for status in ("queued", "running", "retry_wait"):
            if [run async for run in self._client.runs(status=status, limit=1)]:
                return "list of runs"
        for consumer, copies in _COPIES.items():
            if (await self._admin.execute(copies)).rowcount:
                return consumer
        return None

    async def audit(self) -> None:
        listed = sum([run.status == "succeeded" and not run.degraded async for run in self._client.runs()])
        if listed != self._runs:
            raise Refused(f"{self._runs} runs succeeded, but the list of runs has {listed} of them in full.")
        charged, cost = (await self._client.usage()).budgets[0].spent_usd, self._turns * _COST_PER_TURN
        if charged != cost:
            raise Refused(f"The model's turns cost ${cost}, but the budget was charged ${charged}.")

    async def _run(self, task: Task) -> None:
        await run_task(self._client, task)
        self._runs += 1
        self._turns += task.steps // 2 + 1


async def run_task(client: AsyncClient, task: Task) -> None:
    run = await client.run(_APP, task._asdict())
    if run.status != "succeeded" or run.next_step != task.steps + 1 or len(run.output) != STEP_BYTES:
        raise Refused(f"A run of {task.steps} steps ended as {run!r}.")


def pids_of(cluster: LocalCluster) -> dict[str, int]:
    status = json.loads(cluster.command("status", "--json").stdout)
    return {each["name"]: each["pid"] for each in status["processes"]} | {"supervisor": status["supervisor"]}


def definitions_for(mock: Mock) -> str:
    parameters = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
    limits = {"steps": LONG_STEPS + 1, "max_output_tokens": 500, "cost_usd": 5}
    effects = ("read", "write")
    return definitions(
        {"kind": "Model", "name": "scripted", "model": "scripted", "base_url": f"{mock.url}/v1", "price": _PRICE},
        budget("1000000", period="month"),
        *(
            {"kind": "Tool", "name": it, "effect": it, "parameters": parameters, "http": {"url": f"{mock.url}/{it}"}}
            for it in effects
        ),
        {"kind": "App", "name": _APP, "model": "scripted", "tools": list(effects), "limits": limits},
    )


@asynccontextmanager
async def running(profile: str, mock: Mock) -> AsyncIterator[Surerun]:
    with LocalCluster(kafka=profile == "kafka") as cluster:
        connection = cluster.connection
        async with (
            AsyncClient(connection.grpc, connection.key) as client,
            await AsyncConnection.connect(connection.database, autocommit=True) as admin,
        ):
            await client.apply(definitions_for(mock))
            yield Surerun(cluster, client, admin)
