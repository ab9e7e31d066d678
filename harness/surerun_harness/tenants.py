"""A tenant of one's own on a cluster."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from surerun import AsyncClient, Record, Run
from surerun_harness.clusters.abstract import Cluster
from surerun_harness.scripted import ScriptedModel, ScriptedTool, app, definitions
from surerun_harness.waiting import eventually


@dataclass(frozen=True, slots=True)
class Tenant:
    name: str
    key: str = field(repr=False)
    """With all rights in the tenant."""
    client: AsyncClient
    http: aiohttp.ClientSession
    """Shows the key, and takes paths such as `/v1/runs`."""

    async def deploy(self, model: ScriptedModel, *tools: ScriptedTool, **options: Any) -> None:
        """Applies the model, the tools and an app of them. `options` are its `name` (`app`), `prompt` and limits."""
        await self.client.apply(definitions(app(model, *tools, **options), model, *tools))

    async def reaches(self, run: str, status: str) -> Run:
        """The run, once it has this status."""

        async def arrived() -> list[Run]:
            return [now] if (now := await self.client.get(run)).status == status else []

        return (await eventually(arrived, f"{run} to be {status}"))[0]

    async def events(self, run: str) -> list[Record]:
        """The run's durable events, once it has ended."""
        return [event async for event in self.client.watch(run) if event.sequence]


@asynccontextmanager
async def new_tenant(cluster: Cluster) -> AsyncIterator[Tenant]:
    connection = cluster.connection
    async with AsyncClient(connection.grpc, connection.operator_key) as operator:
        await operator.tenants()  # unlike creating, this waits out a restart
        created = await operator.create_tenant(f"t{secrets.token_hex(6)}")
    async with (
        AsyncClient(connection.grpc, created.key) as client,
        aiohttp.ClientSession(connection.http, headers={"Authorization": f"Bearer {created.key}"}) as http,
    ):
        yield Tenant(created.tenant, created.key, client, http)
