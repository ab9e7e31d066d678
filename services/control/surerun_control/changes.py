"""Changing a tenant: under its lock, audited, and announced to the other services."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from psycopg import AsyncConnection

from surerun_kernel import clock
from surerun_kernel.authority import FRESH_SECONDS
from surerun_kernel.database import Database, Params, fetch
from surerun_kernel.errors import NotFound
from surerun_kernel.events.chain import Entity
from surerun_kernel.events.log import EventLog
from surerun_kernel.identity import Caller
from surerun_kernel.topics import AUDIT


class TenantChange:
    def __init__(self, connection: AsyncConnection[Any], log: EventLog, tenant: str, caller: Caller) -> None:
        self.tenant = tenant
        self.changed = False
        self.restricts = False
        """Set this when the change takes a right away."""
        self._connection = connection
        self._log = log
        self._caller = caller

    async def fetch(self, query: str, params: Params = ()) -> list[Any]:
        return await fetch(self._connection, query, params)

    async def audit(self, kind: str, name: str, verb: str, body: bytes = b"") -> None:
        entity = Entity(AUDIT, self.tenant, f"{kind}/{name}")
        head = await self._log.head(self._connection, entity)
        payload = {"key_id": self._caller.key_id}
        event = self._log.sealer.seal(entity, head, f"{kind}.{verb}", clock.now(), payload, body)
        await self._log.append(self._connection, [event])
        self.changed = True


class Changes:
    def __init__(self, database: Database, log: EventLog) -> None:
        self._database = database
        self._log = log

    @asynccontextmanager
    async def to(self, tenant: str, caller: Caller, *, create: bool = False) -> AsyncIterator[TenantChange]:
        """One transaction. If it takes a right away, or may be the repeat of one that did, it ends only once every
        cached answer about the tenant has run out."""
        async with self._database.transaction() as connection:
            change = TenantChange(connection, self._log, tenant, caller)
            if create and await change.fetch(
                "INSERT INTO tenants (tenant) VALUES (%s) ON CONFLICT DO NOTHING RETURNING 1", (tenant,)
            ):
                await change.audit("tenant", tenant, "created")
            locked = await change.fetch(
                "SELECT restricted_at > clock_timestamp() - make_interval(secs => %s) AS lately FROM tenants"
                " WHERE tenant = %s FOR NO KEY UPDATE",
                (1.5 * FRESH_SECONDS, tenant),
            )
            if not locked:
                raise NotFound(f"There is no tenant `{tenant}`.")
            yield change
            if change.changed:
                await change.fetch(
                    "UPDATE tenants SET version = version + 1,"
                    " restricted_at = CASE WHEN %s THEN clock_timestamp() ELSE restricted_at END WHERE tenant = %s",
                    (change.restricts, tenant),
                )
        if change.restricts or (locked[0].lately and not change.changed):
            await asyncio.sleep(FRESH_SECONDS)
