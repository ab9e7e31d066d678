"""Reads one tenant's part of a log from end to end: checks each chain, and digests the events up to given cuts.

A chain shows a change within an entity. Only a digest of all entities shows that one was cut short, rewritten from
some point on, or removed. Cuts are positions, which unlike transaction ids keep their meaning in a restored dump.
"""

import asyncio
import hashlib
from typing import Any

from surerun_internal.v1.logs_pb2 import CutLogRequest, CutLogResponse, Scan, ScanLogRequest, ScanLogResponse, Tally
from surerun_kernel.database import Database
from surerun_kernel.errors import Unavailable
from surerun_kernel.events.avro import Envelope, Unreadable, codec
from surerun_kernel.events.blobs import Blobs
from surerun_kernel.events.chain import Head, Sealer, flaw
from surerun_kernel.topics import TOPICS

MOST_PROBLEMS = 20
_PAGE_EVENTS = 2000
_PAGE_BYTES = 2 * 1024 * 1024
_EVENTS_A_TURN = 100
"""Between turns, the event loop serves others."""

# A blob is larger than 256 KiB. `octet_length` does not read a body that is stored out of line.
_PAGE = f"""
    SELECT position, entity, topic, revision, envelope, body, blob FROM (
        SELECT *, sum(size) OVER (ORDER BY entity, topic, revision ROWS UNBOUNDED PRECEDING) - size AS before FROM (
            SELECT *, coalesce(octet_length(body), CASE WHEN blob IS NULL THEN 0 ELSE 262144 END) AS size FROM events
            WHERE tenant = %s AND (entity, topic, revision) > (%s, %s, %s)
            ORDER BY entity, topic, revision LIMIT {_PAGE_EVENTS}
        ) page
    ) sized WHERE before < {_PAGE_BYTES} ORDER BY entity, topic, revision
"""
_WRITERS = """
    SELECT virtualtransaction FROM pg_locks WHERE relation = 'events'::regclass AND mode = 'RowExclusiveLock'
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""


class LogScanner:
    def __init__(self, database: Database, sealer: Sealer, blobs: Blobs) -> None:
        self._database = database
        self._sealer = sealer
        self._blobs = blobs

    async def cut_log(self, _: CutLogRequest) -> CutLogResponse:
        """A writer locks the table before it draws a position, so the lower ones are final once those writers end."""
        drawn = await self._database.first("SELECT last_value - (NOT is_called)::integer AS position FROM positions")
        writers = set(await self._database.fetch(_WRITERS))
        while writers:
            await asyncio.sleep(0.02)
            writers &= set(await self._database.fetch(_WRITERS))
        return CutLogResponse(position=drawn.position)

    async def scan_log(self, request: ScanLogRequest) -> ScanLogResponse:
        scan = request.scan
        rows = await self._database.fetch(_PAGE, (scan.tenant, scan.entity, scan.topic, scan.revision))
        for start in range(0, len(rows), _EVENTS_A_TURN):
            await self._take(scan, rows[start : start + _EVENTS_A_TURN])
            await asyncio.sleep(0)
        scan.done = not rows
        return ScanLogResponse(scan=scan)

    async def _take(self, scan: Scan, rows: list[Any]) -> None:
        tenant, chain, head = scan.tenant, (scan.entity, scan.topic), Head(scan.revision, scan.hash)
        hashes = [hashlib.sha256(row.envelope).digest() for row in rows]
        for row, hash in zip(rows, hashes, strict=True):
            if chain != (row.entity, row.topic):
                chain, head = (row.entity, row.topic), Head()
            try:
                envelope = _envelope(tenant, row)
                body_hash = await self._hash_blob(tenant, row, envelope) if row.blob else self._hash(envelope, row.body)
                if body_hash is None and envelope["body_hash"]:
                    scan.erased += 1
                problem = flaw(envelope, head, body_hash)
            except Unreadable as error:
                problem = f"revision {row.revision} cannot be read: {error}"
            if problem and len(scan.problems) < MOST_PROBLEMS:
                scan.problems.append(f"{row.topic} {row.entity}: {problem}"[:500])
            head = Head(row.revision, hash)
        (scan.entity, scan.topic), (scan.revision, scan.hash) = chain, head
        scan.events += len(rows)
        for tally in scan.tallies:
            _count(tally, rows, hashes)

    def _hash(self, envelope: Envelope, body: bytes | None) -> bytes | None:
        return None if body is None else self._sealer.hash_body(envelope["event_id"], body)

    async def _hash_blob(self, tenant: str, row: Any, envelope: Envelope) -> bytes | None:
        try:
            return await asyncio.to_thread(self._hash, envelope, await self._blobs.get(row.blob))
        except Unavailable as error:
            if not isinstance(error.__cause__, FileNotFoundError):
                raise
        # An erasure deletes the blob before it commits, and the lock waits for that.
        query = "SELECT blob FROM events WHERE (tenant, entity, topic, revision) = (%s, %s, %s, %s) FOR SHARE"
        if (now := await self._database.first(query, (tenant, row.entity, row.topic, row.revision))) and now.blob:
            raise Unreadable("its body is missing from the blob store")
        return None


def _envelope(tenant: str, row: Any) -> Envelope:
    if (topic := TOPICS.get(row.topic)) is None or not topic.owner:
        raise Unreadable("it is on no topic of events")
    envelope = codec(row.topic).decode(row.envelope)
    if (envelope["tenant_id"], envelope["entity_key"], envelope["revision"]) != (tenant, row.entity, row.revision):
        raise Unreadable("its envelope is another event's")
    return envelope


def _count(tally: Tally, rows: list[Any], hashes: list[bytes]) -> None:
    up_to, found = tally.up_to, tally.found
    digest, cut, events, entities = bytes.fromhex(found.digest), found.cut, 0, 0
    for row, hash in zip(rows, hashes, strict=True):
        if row.position <= up_to:
            digest, cut = hashlib.sha256(digest + hash).digest(), max(cut, row.position)
            events, entities = events + 1, entities + (row.revision == 1)
    found.digest, found.cut = digest.hex(), cut
    found.events += events
    found.entities += entities
