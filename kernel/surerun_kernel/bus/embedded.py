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
_SAVE_SECONDS = 1.0
_URGENT_GAP_SECONDS = 0.02
_IDLE_SECONDS = 5.0
"""How long a consumer waits for a hint, which is lost if its producer dies just after a commit."""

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
        self._waking: dict[str, asyncio.Task[None]] = {}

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
            await connection.execute(f'LISTEN "{topic.name}"')
            while True:
                cursor, count = await self._poll(connection, topic, cursor, deliver)
                unsaved += count
                if unsaved and time.monotonic() - saved_at >= _SAVE_SECONDS:
                    await self._save(group, topic, cursor)
                    unsaved, saved_at = 0, time.monotonic()
                if count and not topic.urgent:
                    await asyncio.sleep(PACE_SECONDS)
                    await _take_hints(connection)
                else:
                    await _await_hint(connection, _SAVE_SECONDS if unsaved else _IDLE_SECONDS)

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
        if topic.name not in self._waking:
            self._waking[topic.name] = asyncio.create_task(self._notify(topic))

    async def _notify(self, topic: Topic) -> None:
        """NOTIFY takes a cluster-wide lock while it commits, so it follows the commit, and is coalesced."""
        try:
            while topic.name in self._to_wake:
                self._to_wake.remove(topic.name)
                with suppress(Unavailable):
                    await self._database.fetch("SELECT pg_notify(%s, '')", (topic.name,))
                await asyncio.sleep(_URGENT_GAP_SECONDS if topic.urgent else 2 * PACE_SECONDS)
        finally:
            del self._waking[topic.name]


async def _take_hints(connection: AsyncConnection[Any]) -> bool:
    return bool([hint async for hint in connection.notifies(timeout=0)])


async def _await_hint(connection: AsyncConnection[Any], seconds: float) -> None:
    """Waits on the socket, because psycopg's own wait wakes ten times a second."""
    if await _take_hints(connection):
        return
    loop, socket, readable = asyncio.get_running_loop(), connection.fileno(), asyncio.Event()
    loop.add_reader(socket, readable.set)
    timer = loop.call_later(seconds, readable.set)
    try:
        await readable.wait()
    finally:
        timer.cancel()
        loop.remove_reader(socket)
    await _take_hints(connection)


def _outbox(topic: Topic) -> str:
    return f"{schema_of(topic.owner)}.outbox"
