"""A service's append-only `events` table, which is also its outbox."""

import hashlib
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from psycopg import AsyncConnection
from psycopg.types.json import Jsonb

from surerun_kernel.batching import Batcher
from surerun_kernel.database import Database, fetch
from surerun_kernel.errors import Unavailable
from surerun_kernel.events.avro import codec
from surerun_kernel.events.blobs import Blobs
from surerun_kernel.events.chain import Entity, Event, Head, Sealer
from surerun_kernel.topics import SCHEMAS, Topic

LARGEST_INLINE_BODY = 256 * 1024
OK = "ok"


class Write(NamedTuple):
    """A change to the service's own tables, and the events that are appended if its verdict is `OK`."""

    lock: str
    """A batch is applied in this order, so that replicas cannot deadlock. Equal locks keep their order."""
    change: dict[str, Any]
    """For the service's `apply_writes` function."""
    events: Sequence[Event] = ()
    data: bytes | None = None


class EventLog:
    def __init__(self, database: Database, sealer: Sealer, blobs: Blobs, wake: Callable[[Topic], None]) -> None:
        self.sealer = sealer
        self._database = database
        self._blobs = blobs
        self._wake = wake
        self.on_commit: Callable[[float], None] = lambda seconds: None
        """Is told how long each group commit took."""
        self._writer = Batcher(self._commit)
        self._reader = Batcher(self._read, largest=50)

    async def publish_schema(self, topic: Topic) -> None:
        """Must precede the first event of the topic, so that an older consumer can resolve it."""
        schema = codec(topic.name).writer
        await self._database.fetch(
            "INSERT INTO events (tenant, topic, entity, revision, key, envelope)"
            " VALUES ('', %(topic)s, %(key)s, 1, %(key)s, %(text)s) ON CONFLICT DO NOTHING",
            {"topic": SCHEMAS.name, "key": schema.fingerprint, "text": schema.text},
        )

    def commit(self, write: Write, *, ride: bool = False) -> Awaitable[str]:
        """Joins the group commit, and gives the write's verdict once that is durable."""
        return self._writer.submit(write, ride=ride)

    async def _commit(self, writes: list[Write]) -> list[str]:
        order = sorted(range(len(writes)), key=lambda index: writes[index].lock)
        ordered = [writes[index] for index in order]
        changes, data = [write.change for write in ordered], [write.data for write in ordered]
        headers, envelopes, bodies = await self._columns([write.events for write in ordered])
        began = time.monotonic()
        try:
            rows = await self._database.fetch(
                "SELECT commit_writes(%b, %b::bytea[], %b, %b::bytea[], %b::bytea[])",
                (Jsonb(changes), data, headers, envelopes, bodies),
            )
        except Exception as error:
            if not isinstance(error, Unavailable):  # or the statement may have committed
                await self._discard_blobs(headers.obj)
            raise
        self.on_commit(time.monotonic() - began)
        await self._discard_blobs(h for h in headers.obj if "blob" in h and rows[0][0][h["write"] - 1] != OK)
        verdicts = [""] * len(writes)
        for index, verdict in zip(order, rows[0][0], strict=True):
            verdicts[index] = verdict
            if events := writes[index].events:
                self._wake(events[0].entity.topic)
        return verdicts

    async def _discard_blobs(self, headers: Iterable[dict[str, Any]]) -> None:
        """Erasure finds a blob through its row, so one whose event was not appended must not stay."""
        for header in headers:
            if "blob" in header:
                with suppress(Unavailable):
                    await self._blobs.delete(header["blob"])

    async def append(self, connection: AsyncConnection[Any], events: Sequence[Event]) -> None:
        """Appends within the caller's transaction, which must hold each entity's lock."""
        query = "SELECT append_events('{ok}', %b, %b::bytea[], %b::bytea[])"
        await fetch(connection, query, await self._columns([events]))

    async def _columns(self, groups: list[Sequence[Event]]) -> tuple[Jsonb, list[bytes], list[bytes | None]]:
        headers, envelopes, bodies = [], [], []
        for number, events in enumerate(groups, 1):
            for event in events:
                entity, body = event.entity, event.body
                header: dict[str, Any] = {
                    "write": number,
                    "tenant": entity.tenant,
                    "topic": entity.topic.name,
                    "entity": entity.name,
                    "revision": event.envelope["revision"],
                    "key": f"{entity.tenant}/{entity.partition or entity.name}",
                    "subject": entity.subject,
                }
                if body:
                    header["documents"] = event.documents or None
                    if len(body) > LARGEST_INLINE_BODY:
                        # A fresh name, since a writer that turns out to be fenced must not touch the owner's blob.
                        header["blob"] = f"{entity.tenant}/{event.envelope['event_id']}-{secrets.token_hex(4)}"
                        await self._blobs.put(header["blob"], body)
                        body = None
                headers.append(header)
                envelopes.append(event.encoded)
                bodies.append(body)
        return Jsonb(headers), envelopes, bodies

    async def head(self, connection: AsyncConnection[Any], entity: Entity) -> Head:
        rows = await fetch(
            connection,
            "SELECT revision, envelope FROM events WHERE (tenant, entity, topic) = (%s, %s, %s)"
            " ORDER BY revision DESC LIMIT 1",
            (entity.tenant, entity.name, entity.topic.name),
        )
        return Head(rows[0].revision, hashlib.sha256(rows[0].envelope).digest()) if rows else Head()

    async def read(
        self, entity: Entity, *, after: int = 0, limit: int | None = None, largest_body: int = 2**30
    ) -> list[Event]:
        """In a query shared with whoever else is reading. A larger body is left out, as if it had been erased."""
        rows = await self._reader.submit([entity.tenant, entity.name, entity.topic.name, after, limit, largest_body])
        return [await self.load(entity, row) for row in rows]

    async def _read(self, ranges: list[list[Any]]) -> list[list[Any]]:
        rows = await self._database.fetch(
            """
            SELECT place, revision, envelope, subject, documents,
                CASE WHEN length(body) <= largest THEN body END AS body,
                CASE WHEN largest > %s THEN blob END AS blob
            FROM jsonb_array_elements(%b) WITH ORDINALITY AS asked (k, place)
            CROSS JOIN CAST(k->5 AS integer) AS largest
            CROSS JOIN LATERAL (
                SELECT * FROM events
                WHERE (tenant, entity, topic) = (k->>0, k->>1, k->>2) AND revision > (k->3)::bigint
                ORDER BY revision LIMIT (k->>4)::integer
            ) found
            """,
            (LARGEST_INLINE_BODY, Jsonb(ranges)),
        )
        found: list[list[Any]] = [[] for _ in ranges]
        for row in rows:
            found[row.place - 1].append(row)
        return [sorted(events, key=lambda row: row.revision) for events in found]

    async def load(self, entity: Entity, row: Any) -> Event:
        """Makes an event of a row that has the columns `envelope`, `body`, `blob`, `subject` and `documents`."""
        body = await self._blobs.get(row.blob) if row.blob else row.body
        envelope = codec(entity.topic.name).decode(row.envelope)
        return Event(entity._replace(subject=row.subject), envelope, row.envelope, body, tuple(row.documents or ()))

    async def erase(self, tenant: str, *, subject: str | None = None, document: str | None = None) -> int:
        """Erases the bodies that derive from the subject or the document, keeps their envelopes, and counts them."""
        derived = "tenant = %s AND (subject = %s OR %s = ANY (documents))"
        params = (tenant, subject, document)
        async with self._database.transaction() as connection:
            rows = await fetch(connection, f"SELECT blob FROM events WHERE {derived} FOR UPDATE", params)
            await fetch(
                connection,
                f"UPDATE events SET body = NULL, blob = NULL, subject = NULL, documents = NULL WHERE {derived}",
                params,
            )
            for row in rows:
                if row.blob:
                    await self._blobs.delete(row.blob)
        return len(rows)
