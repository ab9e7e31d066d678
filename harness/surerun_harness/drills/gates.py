"""Stops a chosen commit inside PostgreSQL, so that its process can be killed on either side of it."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from psycopg import AsyncConnection, sql

from surerun_harness.clusters.abstract import ClusterError
from surerun_harness.waiting import eventually
from surerun_kernel.database import schema_of

_TRIGGER = """
    CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN PERFORM pg_advisory_xact_lock_shared({lock}); RETURN NULL; END';
    CREATE TRIGGER {name} AFTER INSERT ON {table} FOR EACH ROW
    WHEN (new.tenant = {tenant} AND {condition}) EXECUTE FUNCTION {name}()
"""
_WAITING = """
    SELECT backend_xid::text FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND (classid, objid, objsubid) = (0, %s::oid, 1) AND NOT granted
"""


class Gate:
    """While it is shut, a statement that has written the chosen row waits just short of its commit."""

    def __init__(self, admin: AsyncConnection[Any], service: str, lock: int) -> None:
        self._admin = admin
        self._service = service
        self._lock = lock
        self._transaction = ""

    async def reached(self) -> None:
        waiting = await eventually(lambda: self._rows(_WAITING, self._lock), f"a commit of {self._service}")
        self._transaction = waiting[0][0]

    async def commit(self) -> None:
        """PostgreSQL does not notice that its client has died until it has an answer to send."""
        await self.open()
        await self._ends_as("committed")

    async def roll_back(self) -> None:
        """Also ends the service's statements that queue behind this one, such as another replica's."""
        await self._rows(
            "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity"
            " WHERE application_name = %s AND state = 'active'",
            f"surerun-{self._service}",
        )
        await self.open()
        await self._ends_as("aborted")

    async def open(self) -> None:
        await self._rows("SELECT pg_advisory_unlock_all()")

    async def _ends_as(self, wanted: str) -> None:
        query = "SELECT status FROM pg_xact_status(%s::text::xid8) status WHERE status <> 'in progress'"
        [(status,)] = await eventually(lambda: self._rows(query, self._transaction), "the held commit to end")
        if status != wanted:
            raise ClusterError(f"The held commit of {self._service} was {status}, and should have been {wanted}.")

    async def _rows(self, query: str, *parameters: object) -> list[Any]:
        return await (await self._admin.execute(query, parameters)).fetchall()


@asynccontextmanager
async def shut(admin: AsyncConnection[Any], service: str, tenant: str, what: str) -> AsyncIterator[Gate]:
    """`what` is the operation of an event, such as `model.completed`, or else a table that gets a row."""
    lock = secrets.randbits(31)
    name, gate, is_event = sql.Identifier(f"gate_{lock}"), Gate(admin, service, lock), "." in what
    condition = sql.SQL("position({}::bytea IN new.envelope) > 0").format(what) if is_event else True
    table = sql.Identifier(schema_of(service), "events" if is_event else what)
    await admin.execute("SELECT pg_advisory_lock(%s::bigint)", [lock])
    await admin.execute(sql.SQL(_TRIGGER).format(name=name, lock=lock, table=table, tenant=tenant, condition=condition))
    try:
        yield gate
    finally:
        await gate.open()
        await admin.execute(sql.SQL("DROP FUNCTION {} CASCADE").format(name))
