"""Turns a topic's records into envelopes, and sets aside those that cannot be read."""

import hashlib
import logging
import re
from collections.abc import Awaitable, Callable, Iterable

from cachetools import TTLCache

from surerun_kernel.bus.abstract import Bus, Record
from surerun_kernel.database import Database
from surerun_kernel.events.avro import Codec, Envelope, UnknownSchema, Unreadable, codec
from surerun_kernel.topics import Topic

logger = logging.getLogger(__name__)

Handle = Callable[[list[Envelope]], Awaitable[None]]
"""Commits a batch's effect. It sees envelopes again after a crash, or after it raises `Unavailable`."""


class Subscription:
    def __init__(
        self,
        bus: Bus,
        database: Database,
        group: str,
        topic: Topic,
        handle: Handle,
        reader: Codec | None = None,
        *,
        mentioning: Iterable[str] = (),
    ) -> None:
        """With `mentioning`, a record in which none of those words occurs is not even decoded. Others may pass too."""
        self._wanted = re.compile(b"|".join(re.escape(word.encode()) for word in mentioning)).search
        self._bus = bus
        self._database = database
        self._group = group
        self._topic = topic
        self._handle = handle
        self._codec = reader or codec(topic.name)
        self._not_found: TTLCache[str, bool] = TTLCache(maxsize=1000, ttl=60)

    async def run(self) -> None:
        await self._bus.consume(self._group, self._topic, self._deliver)

    async def _deliver(self, records: list[Record]) -> None:
        envelopes = []
        for record in records:
            if not self._wanted(record.value):
                continue
            try:
                try:
                    envelopes.append(self._codec.decode(record.value))
                except UnknownSchema as unknown:
                    await self._learn(unknown.fingerprint)
                    envelopes.append(self._codec.decode(record.value))
            except Unreadable as error:
                await self._quarantine(record, str(error))
        if envelopes:
            await self._handle(envelopes)

    async def _learn(self, fingerprint: str) -> None:
        if fingerprint in self._not_found:
            return
        if text := await self._bus.find_schema(self._topic, fingerprint):
            try:
                self._codec.learn(text)
            except Exception as error:  # fastavro raises whatever the damaged text leads it into
                raise Unreadable(f"its writer schema {fingerprint} cannot be parsed: {error!r}") from error
        else:
            self._not_found[fingerprint] = True

    async def _quarantine(self, record: Record, reason: str) -> None:
        logger.error("quarantined a record of %s with key %r: %s", self._topic.name, record.key, reason)
        key, digest = record.key.replace("\0", "")[:500], hashlib.sha256(record.value).digest()
        await self._database.fetch(
            "INSERT INTO quarantine VALUES (%s, %s, %s, %s, %s, %s) ON CONFLICT DO NOTHING",
            (self._group, digest, self._topic.name, key, record.value, reason),
        )
