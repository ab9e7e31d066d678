"""The bus on Apache Kafka. Nothing here produces: Debezium publishes each service's outbox."""

import asyncio
import logging
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Message, TopicPartition
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from surerun_kernel.bus.abstract import LARGEST_BATCH, PACE_SECONDS, Deliver, Record
from surerun_kernel.errors import Unavailable
from surerun_kernel.patience import persist
from surerun_kernel.topics import PREFIX, SCHEMAS, TOPICS, Topic

logger = logging.getLogger(__name__)

_SCHEMA_PATIENCE_SECONDS = 5


class KafkaBus:
    def __init__(self, bootstrap: str, options: Mapping[str, str] | None = None) -> None:
        self._options = dict(options or {})
        self._client: dict[str, Any] = {
            "bootstrap.servers": bootstrap,
            "reconnect.backoff.max.ms": 500,
            "enable.metrics.push": False,
            "log_level": 3,
        }

    def create_topics(self, timeout: float = 5) -> None:
        """Creates the missing topics with the broker's default partitions and replicas. Blocks."""
        admin = AdminClient({**self._client, **self._options, "log_level": 0})
        wanted = [
            NewTopic(PREFIX + name, config={"cleanup.policy": "compact" if topic.compacted else "delete"})
            for name, topic in TOPICS.items()
        ]
        for creation in admin.create_topics(wanted, request_timeout=timeout).values():
            try:
                creation.result()
            except KafkaException as error:
                if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                    raise Unavailable(f"Kafka cannot be reached: {error.args[0].str()}") from error

    def _consumer(self, group: str, extra: Mapping[str, Any]) -> Consumer:
        settings = {
            "group.id": PREFIX + group,
            "auto.offset.reset": "earliest",
            "enable.auto.offset.store": False,
            "auto.commit.interval.ms": 1000,
            "session.timeout.ms": 6000,
            "heartbeat.interval.ms": 1000,
        }
        return Consumer({**self._client, **settings, **extra, **self._options})

    async def consume(self, group: str, topic: Topic, deliver: Deliver) -> None:
        await persist(lambda: asyncio.to_thread(self.create_topics, 1))
        # For a paced topic the broker holds each fetch, instead of answering for every few records.
        pacing = {} if topic.urgent else {"fetch.min.bytes": 1_000_000, "fetch.wait.max.ms": int(PACE_SECONDS * 1000)}
        consumer = self._consumer(f"{group}.{topic.name}", pacing)
        consumer.subscribe([PREFIX + topic.name])
        loop = asyncio.get_running_loop()
        with ThreadPoolExecutor(1, f"kafka-{topic.name}") as thread:
            try:
                while True:
                    if messages := await loop.run_in_executor(thread, _receive, consumer):
                        await self._hand_over(consumer, messages, deliver)
            finally:
                await loop.run_in_executor(thread, consumer.close)

    async def _hand_over(self, consumer: Consumer, messages: list[Message], deliver: Deliver) -> None:
        records = [Record((m.key() or b"").decode(errors="replace"), m.value() or b"") for m in messages]
        await persist(lambda: deliver(records))
        for last in {message.partition(): message for message in messages}.values():
            with suppress(KafkaException):  # the partition has moved, and its new consumer reads these again
                consumer.store_offsets(last)

    async def find_schema(self, topic: Topic, fingerprint: str) -> bytes | None:
        return await asyncio.to_thread(self._scan_schemas, fingerprint.encode())

    def _scan_schemas(self, key: bytes) -> bytes | None:
        """Topics have no order between them, so a schema may arrive a moment after the first event that uses it."""
        name = PREFIX + SCHEMAS.name
        with closing(self._consumer("schemas", {"enable.auto.commit": False})) as consumer:
            try:
                partitions = consumer.list_topics(name, timeout=_SCHEMA_PATIENCE_SECONDS).topics[name].partitions
                consumer.assign([TopicPartition(name, partition, OFFSET_BEGINNING) for partition in partitions])
                deadline = time.monotonic() + _SCHEMA_PATIENCE_SECONDS
                while time.monotonic() < deadline or not _has_read_all(consumer):
                    for message in _receive(consumer):
                        if message.key() == key:
                            return message.value()
            except KafkaException as error:
                raise Unavailable(f"Kafka cannot be reached: {error.args[0].str()}") from error
        return None

    def wake(self, topic: Topic) -> None:
        """Debezium follows the write-ahead log and needs no hint."""


def _receive(consumer: Consumer) -> list[Message]:
    """Waits briefly for one message, and takes whatever else has arrived."""
    first = consumer.poll(0.5)
    messages = [] if first is None else [first, *consumer.consume(LARGEST_BATCH - 1, 0)]
    for error in filter(None, (message.error() for message in messages)):
        logger.warning("Kafka: %s", error.str())
    return [message for message in messages if not message.error()]


def _has_read_all(consumer: Consumer) -> bool:
    """Asks the broker, so that its silence is never taken for the end of the topic."""
    places = consumer.position(consumer.assignment())
    ends = [consumer.get_watermark_offsets(place, timeout=_SCHEMA_PATIENCE_SECONDS) for place in places]
    return all(end and max(place.offset, end[0]) >= end[1] for place, end in zip(places, ends, strict=True))
