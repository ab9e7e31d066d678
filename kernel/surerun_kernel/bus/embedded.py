"""The bus without Kafka: consumers tail each service's envelope-only `outbox` view.

The cursor is a PostgreSQL snapshot, and a poll takes the rows that are visible now and were not visible in it.
Following transaction ids instead would reorder an entity's events, and waiting for the oldest transaction would
stall behind any long writer.
"""

import asyncio
import time
from contextlib import aclosing, suppress
from typing import Any

from psycopg import AsyncConnection
from psycopg.rows import tuple_row

from surerun_kernel.bus.abstract import LARGEST_BATCH, PACE_SECONDS, Deliver, Record
from surerun_kernel.database import Database, schema_of
from surerun_kernel.errors import Unavailable
from surerun_kernel.patience import persist
from surerun_kernel.topics import SCHEMAS, Topic

_BEGINNING = "1:1:"
_IDLE_SECONDS = 1.0
_WAKE_GAP_SECONDS = 0.02

# The first row carries the snapshot that the statement itself runs under.
_TAIL = """
    SELECT pg_current_snapshot()::text, NULL::bytea, 0::bigint AS position
    UNION ALL
    SELECT key, envelope, position FROM {schema}.outbox
    WHERE topic = %(topic)s AND (
        xid >= pg_snapshot_xmax(%(cursor)s::text::pg_snapshot)
        OR xid = ANY (ARRAY(SELECT pg_snapshot_xip(%(cursor)s::text::pg_snapshot)))
    )
    ORDER BY position
"""


class EmbeddedBus:
    """Every replica of a group reads everything, which is harmless where delivery is at least once."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._to_wake: set[str] = set()
        self._waking: asyncio.Task[None] | None = None

    async def consume(self, group: str, topic: Topic, deliver: Deliver) -> None:
        # An outage of the handler repeats one batch. Only one of the database goes back to the saved cursor.
        await persist(lambda: self._follow(group, topic, lambda records: persist(lambda: deliver(records))))

    async def _follow(self, group: str, topic: Topic, deliver: Deliver) -> None:
        await self._await_outbox(topic)
        saved = await self._database.first(
            "SELECT snapshot::text FROM cursors WHERE (consumer, topic) = (%s, %s)", (group, topic.name)
        )
        cursor = saved.snapshot if saved else _BEGINNING
        unsaved, saved_at = 0, 0.0
        async with self._database.dedicated() as connection:
            if topic.urgent:
                await connection.execute(f'LISTEN "{topic.name}"')
            while True:
                cursor, count = await self._poll(connection, topic, cursor, deliver)
                unsaved += count
                if unsaved and time.monotonic() - saved_at >= _IDLE_SECONDS:
                    await self._save(group, topic, cursor)
                    unsaved, saved_at = 0, time.monotonic()
                if topic.urgent:
                    async for _ in connection.notifies(timeout=_IDLE_SECONDS, stop_after=1):
                        pass
                else:
                    await asyncio.sleep(PACE_SECONDS if count else _IDLE_SECONDS / 2)

    async def _await_outbox(self, topic: Topic) -> None:
        if not (await self._database.first("SELECT to_regclass(%s) IS NOT NULL", (_outbox(topic),)))[0]:
            raise Unavailable(f"{topic.owner} has not made its tables yet.")

    async def _poll(
        self, connection: AsyncConnection[Any], topic: Topic, cursor: str, deliver: Deliver
    ) -> tuple[str, int]:
        rows = connection.cursor(binary=True, row_factory=tuple_row).stream(
            _TAIL.format(schema=schema_of(topic.owner)), {"topic": topic.name, "cursor": cursor}, size=LARGEST_BATCH
        )
        batch: list[Record] = []
        count = 0
        async with aclosing(rows):  # type: ignore[type-var]
            cursor = (await anext(rows))[0]
            async for key, envelope, _ in rows:
                batch.append(Record(key, envelope))
                count += 1
                if len(batch) == LARGEST_BATCH:
                    await deliver(batch)
                    batch = []
        if batch:
            await deliver(batch)
        return cursor, count

    async def _save(self, group: str, topic: Topic, cursor: str) -> None:
        await self._database.fetch(
            "INSERT INTO cursors VALUES (%s, %s, %s::text::pg_snapshot)"
            " ON CONFLICT (consumer, topic) DO UPDATE SET snapshot = excluded.snapshot",
            (group, topic.name, cursor),
        )

    async def find_schema(self, topic: Topic, fingerprint: str) -> bytes | None:
        row = await self._database.first(
            f"SELECT envelope FROM {_outbox(topic)} WHERE topic = %s AND key = %s LIMIT 1", (SCHEMAS.name, fingerprint)
        )
        return row.envelope if row else None

    def wake(self, topic: Topic) -> None:
        self._to_wake.add(topic.name)
        if self._waking is None:
            self._waking = asyncio.create_task(self._notify())

    async def _notify(self) -> None:
        """NOTIFY takes a cluster-wide lock while it commits, so it follows the commit, and is coalesced."""
        try:
            while self._to_wake:
                with suppress(Unavailable):
                    await self._database.fetch("SELECT pg_notify(%s, '')", (self._to_wake.pop(),))
                await asyncio.sleep(_WAKE_GAP_SECONDS)
        finally:
            self._waking = None


def _outbox(topic: Topic) -> str:
    return f"{schema_of(topic.owner)}.outbox"
