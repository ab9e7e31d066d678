"""Everything that a stack has kept or published, for searching."""

import asyncio
from collections.abc import Iterator
from contextlib import closing

import psycopg
from psycopg import sql

from surerun_harness.clusters.abstract import Cluster

_ANSWER_SECONDS = 30


async def kept_by(cluster: Cluster) -> dict[str, bytes]:
    """By place: each process's log, each table, and each topic."""
    connection = cluster.connection
    places = {f"the log of {name}": cluster.log(name).encode() for name in cluster.processes()}
    places |= await asyncio.to_thread(lambda: dict(_tables(connection.database)))
    if bootstrap := connection.kafka:
        places |= await asyncio.to_thread(_topics, bootstrap)
    return places


def _tables(url: str) -> Iterator[tuple[str, bytes]]:
    """In the binary format, where text and bytes stand as they are."""
    with psycopg.connect(url, autocommit=True) as admin:
        for schema, table in admin.execute("SELECT schemaname, relname FROM pg_stat_user_tables").fetchall():
            statement = sql.SQL("COPY {} TO STDOUT (FORMAT binary)").format(sql.Identifier(schema, table))
            with admin.cursor().copy(statement) as rows:
                yield f"the table {schema}.{table}", b"".join(map(bytes, rows))


def _topics(bootstrap: str) -> dict[str, bytes]:
    from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, TopicPartition

    settings = {"bootstrap.servers": bootstrap, "group.id": "drill", "enable.auto.commit": False}
    with closing(Consumer({**settings, "enable.partition.eof": True, "fetch.wait.max.ms": 20})) as consumer:
        topics = consumer.list_topics(timeout=_ANSWER_SECONDS).topics
        unread = {(name, partition) for name, topic in topics.items() for partition in topic.partitions}
        consumer.assign([TopicPartition(*place, OFFSET_BEGINNING) for place in unread])
        contents: dict[str | None, bytearray] = {name: bytearray() for name in topics}
        while unread:
            if (message := consumer.poll(_ANSWER_SECONDS)) is None:
                raise TimeoutError("Kafka did not give its topics' records in time.")
            if (error := message.error()) is None:
                contents[message.topic()] += (message.key() or b"") + (message.value() or b"")
            elif error.code() == KafkaError._PARTITION_EOF:
                unread.discard((message.topic(), message.partition()))
            else:
                raise KafkaException(error)
    return {f"the topic {name}": bytes(content) for name, content in contents.items()}
