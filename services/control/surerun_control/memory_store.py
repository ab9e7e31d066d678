"""Memories in SQL. Each change is an event on the audit topic, and its body is the only copy of the content."""

import hashlib
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import orjson
from psycopg import AsyncConnection

from surerun_kernel import clock
from surerun_kernel.database import Database, fetch
from surerun_kernel.errors import Conflict, NotFound, TooLarge
from surerun_kernel.events.chain import Entity, Head
from surerun_kernel.events.log import EventLog
from surerun_kernel.topics import AUDIT

MOST_ENTRIES = 1000
"""Of one subject. The tenant-wide entries count as one more subject's."""
RECALLED_ENTRIES = 100
RECALLED_BYTES = 16 * 1024

_LIVE = "(expires_at IS NULL OR expires_at > now())"
_BODY = "(SELECT body FROM events e WHERE (e.tenant, e.entity, e.topic, e.revision) = ({}))".format(
    f"m.tenant, 'memory/' || m.id, '{AUDIT.name}', m.revision"
)
_RECALL = f"""
    SELECT m.*, {_BODY} FROM (
        SELECT *, sum(size) OVER best AS total, row_number() OVER best AS place FROM memories
        WHERE tenant = %s AND subject IN ('', %s) AND app IN ('', %s) AND thread IN ('', %s) AND {_LIVE}
        WINDOW best AS (ORDER BY trust_level = 'authoritative_fact' DESC, number DESC)
    ) m WHERE total <= {RECALLED_BYTES} AND place <= {RECALLED_ENTRIES} ORDER BY number
"""
_FILTERS = {
    "subject": "subject IN ('', %(subject)s)",
    "app": "app = %(app)s",
    "thread": "thread = %(thread)s",
    "before": "number < %(before)s",
}


class Audience(NamedTuple):
    """The runs that are shown an entry. Apart from the tenant, an empty part stands for any."""

    tenant: str
    subject: str
    app: str
    thread: str


class Statement(NamedTuple):
    content: str
    trust_level: str
    source: str
    key_id: str


def memory_id(*names: str) -> str:
    return f"mem_{hashlib.sha256(orjson.dumps(names)).hexdigest()[:25]}"


class MemoryStore:
    def __init__(self, database: Database, log: EventLog) -> None:
        self._database = database
        self._log = log

    async def add(self, id: str, audience: Audience, statement: Statement, ttl: float | None = None) -> None:
        """A repeat changes nothing, even after the entry has been forgotten: the log still has its id."""
        tenant, subject = audience.tenant, audience.subject
        entity, body = _entity(tenant, id, subject), _body(statement, **audience._asdict(), ttl=ttl)
        async with self._locked(tenant, subject) as connection:
            if (await self._log.head(connection, entity)).revision == 0:
                count = f"SELECT count(*) AS n FROM memories WHERE (tenant, subject) = (%s, %s) AND {_LIVE}"
                if (await fetch(connection, count, (tenant, subject)))[0].n >= MOST_ENTRIES:
                    raise TooLarge(f"There are {MOST_ENTRIES:,} memories for this subject already. Forget some first.")
                await fetch(
                    connection,
                    "INSERT INTO memories (tenant, subject, app, thread, id, trust_level, size, revision, expires_at)"
                    " VALUES (%s, %s, %s, %s, %s, %s, %s, 1, now() + make_interval(secs => %s))",
                    (*audience, id, statement.trust_level, len(statement.content.encode()), ttl),
                )
                await self._append(connection, entity, Head(), "added", statement.key_id, body)
                return
        (first,) = await self._log.read(entity, limit=1)
        if self._log.sealer.hash_body(first.envelope["event_id"], body) != first.envelope["body_hash"]:
            raise Conflict("This idempotency key was used for another memory. Use a new key for a new one.")

    async def revise(self, entry: Any, statement: Statement) -> int:
        """`entry` is from `find`. What the caller was allowed holds only for that revision."""
        entity = _entity(entry.tenant, entry.id, entry.subject)
        async with self._locked(entry.tenant, entry.subject) as connection:
            if not await fetch(
                connection,
                "UPDATE memories SET revision = revision + 1, trust_level = %s, size = %s"
                " WHERE (tenant, id, revision) = (%s, %s, %s) RETURNING 1",
                (statement.trust_level, len(statement.content.encode()), entry.tenant, entry.id, entry.revision),
            ):
                raise _changed(entry.id)
            head = await self._log.head(connection, entity)
            await self._append(connection, entity, head, "revised", statement.key_id, _body(statement))
        return head.revision + 1

    async def forget(self, entry: Any, key_id: str, verb: str = "forgotten") -> None:
        tenant, entity = entry.tenant, _entity(entry.tenant, entry.id, "")
        async with self._locked(tenant, entry.subject) as connection:
            query = "DELETE FROM memories WHERE (tenant, id) = (%s, %s) RETURNING revision"
            if not (deleted := await fetch(connection, query, (tenant, entry.id))):
                return
            if deleted[0].revision != entry.revision:
                raise _changed(entry.id)
            await fetch(
                connection,
                "UPDATE events SET body = NULL, subject = NULL WHERE (tenant, entity, topic) = (%s, %s, %s)",
                (tenant, entity.name, AUDIT.name),
            )
            await self._append(connection, entity, await self._log.head(connection, entity), verb, key_id)

    async def erase_expired(self) -> None:
        while entries := await self._database.fetch("SELECT * FROM memories WHERE expires_at <= now() LIMIT 100"):
            for entry in entries:
                try:
                    await self.forget(entry, "", "expired")
                except Conflict:
                    continue

    async def find(self, tenant: str, id: str) -> Any:
        """None for an entry that has been forgotten."""
        entry = await self._database.first("SELECT * FROM memories WHERE (tenant, id) = (%s, %s)", (tenant, id))
        if entry is None and not await self._log.read(_entity(tenant, id, ""), limit=1):
            raise not_found(id)
        return entry

    async def recall(self, audience: Audience) -> list[Any]:
        """Authoritative facts first and then the newest, as far as they fit; given oldest first."""
        return [row for row in await self._database.fetch(_RECALL, audience) if row.body]

    async def page(self, tenant: str, filters: Mapping[str, str | int], limit: int) -> list[Any]:
        conditions = " AND ".join([_LIVE, *(_FILTERS[name] for name, value in filters.items() if value)])
        query = f"SELECT m.*, {_BODY} FROM memories m WHERE tenant = %(tenant)s AND {conditions}"
        return await self._database.fetch(
            f"{query} ORDER BY number DESC LIMIT %(limit)s", {**filters, "tenant": tenant, "limit": limit}
        )

    @asynccontextmanager
    async def _locked(self, tenant: str, subject: str) -> AsyncIterator[AsyncConnection[Any]]:
        async with self._database.transaction() as connection:
            name = f"memories/{tenant}/{subject}"
            await fetch(connection, "SELECT pg_advisory_xact_lock(hashtextextended(%s, 0))", (name,))
            yield connection

    async def _append(
        self, connection: AsyncConnection[Any], entity: Entity, head: Head, verb: str, key_id: str, body: bytes = b""
    ) -> None:
        event = self._log.sealer.seal(entity, head, f"memory.{verb}", clock.now(), {"key_id": key_id}, body)
        await self._log.append(connection, [event])


def not_found(id: str) -> NotFound:
    return NotFound(f"There is no memory `{id[:100]}`. `surerun memory list` shows those that this key can read.")


def _changed(id: str) -> Conflict:
    return Conflict(f"The memory {id} has changed meanwhile. Read it again, and then repeat the request.")


def _entity(tenant: str, id: str, subject: str) -> Entity:
    return Entity(AUDIT, tenant, f"memory/{id}", subject=subject or None)


def _body(statement: Statement, **about: object) -> bytes:
    content, trust_level, source, _ = statement
    return orjson.dumps({"content": content, "trust_level": trust_level, "source": source, **about})
