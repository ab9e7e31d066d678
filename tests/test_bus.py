"""Facts travel through the bus, and only facts."""

import asyncio
import io
import json
import secrets
from contextlib import closing, contextmanager

import fastavro
import pytest
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition

from surerun_harness.scripted import call
from surerun_harness.waiting import eventually


def read_topics(cluster):
    """Every record of every topic so far, read as a stranger to Surerun's code would."""
    settings = {"bootstrap.servers": cluster.connection.kafka, "group.id": "stranger", "enable.auto.commit": False}
    with closing(Consumer({**settings, "enable.partition.eof": True, "fetch.wait.max.ms": 20})) as consumer:
        topics = {name: topic for name, topic in consumer.list_topics(timeout=30).topics.items() if name[0] != "_"}
        unread = {(name, partition) for name, topic in topics.items() for partition in topic.partitions}
        consumer.assign([TopicPartition(*place, OFFSET_BEGINNING) for place in unread])
        records = {name: [] for name in topics}
        while unread:
            if (message := consumer.poll(30)).error():
                assert message.error().code() == KafkaError._PARTITION_EOF
                unread.discard((message.topic(), message.partition()))
            else:
                records[message.topic()].append(message)
        return records


def envelopes(records, topic, key):
    schemas = {record.key().decode(): json.loads(record.value()) for record in records["surerun.schemas"]}
    values = [record.value() for record in records[f"surerun.{topic}"] if record.key() == key.encode()]
    assert all(value.startswith(b"\xc3\x01") for value in values)
    return [fastavro.schemaless_reader(io.BytesIO(value[10:]), schemas[value[2:10].hex()]) for value in values]


async def test_a_run_that_nobody_reads_runs_to_its_end(tenant, client, backends):
    await tenant.deploy(backends.model())

    await client.submit("app", "Help")

    async def listed_as_done():
        return [run async for run in client.runs(status="succeeded")]

    assert len(await eventually(listed_as_done, "the run to end")) == 1


@pytest.mark.profile("kafka")
async def test_an_unread_run_does_not_start_while_connect_is_stopped(cluster, tenant, client, backends):
    await tenant.deploy(model := backends.model())

    def started():
        return any(request.input == "unread" for request in model.requests)

    await cluster.pause("connect")
    try:
        await client.submit("app", "unread")
        assert (await client.run("app", "read")).status == "succeeded"
        with pytest.raises(TimeoutError):
            await eventually(started, seconds=2)
    finally:
        await cluster.resume("connect")

    assert await eventually(started, "Connect to deliver the command")


@pytest.mark.profile("kafka")
async def test_a_plain_consumer_finds_a_runs_events_in_order_and_no_content(cluster, tenant, client, backends):
    secret = f"private{secrets.token_hex(8)}"
    ticket = backends.tool("ticket", secret, description=secret)
    model = backends.model([call("ticket", text=secret), call(secret)], secret)
    await tenant.deploy(model, ticket, prompt=secret)
    await client.create_key(secret, groups=[secret])
    run = await client.run("app", secret, idempotency_key=secret)
    key = f"{tenant.name}/{run.id}"
    expected = {
        "run-commands": [(1, "run.submitted")],
        "run-events": [(event.sequence, event.type) for event in await tenant.events(run.id)],
        "tool-events": [(1, "effect.dispatched"), (2, "effect.committed")],
        "usage": [(1, "usage.settled")] * 2,
    }

    async def published():
        records = await asyncio.to_thread(read_topics, cluster)
        return all(len(envelopes(records, topic, key)) >= len(expected[topic]) for topic in expected) and records

    records = await eventually(published, "the run's events to be published")

    for topic, events in expected.items():
        assert [(envelope["revision"], envelope["operation"]) for envelope in envelopes(records, topic, key)] == events
    assert len({record.partition() for record in records["surerun.run-events"] if record.key() == key.encode()}) == 1
    assert any(record.key().startswith(tenant.name.encode()) for record in records["surerun.audit"])
    everything = [(r.topic(), repr((r.key(), r.value(), r.headers()))) for topic in records.values() for r in topic]
    assert {topic for topic, text in everything if secret in text} == set()


@contextmanager
def losing_commands(cluster, sql):
    if cluster.profile == "kafka":
        [(columns,)] = sql(
            "SELECT attnames FROM pg_publication_tables WHERE (schemaname, tablename) = ('control', 'events')"
        )
        lose = "ALTER PUBLICATION surerun DROP TABLE control.events"
        mend = f"ALTER PUBLICATION surerun ADD TABLE control.events ({', '.join(columns)})"
    else:  # every consumer's cursor is long past this transaction id
        lose = "ALTER TABLE control.events ALTER xid SET DEFAULT '3'"
        mend = "ALTER TABLE control.events ALTER xid SET DEFAULT pg_current_xact_id()"
    sql(lose)
    try:
        yield
    finally:
        sql(mend)


async def test_a_command_that_the_bus_loses_is_repeated(cluster, tenant, client, backends, sql):
    await tenant.deploy(model := backends.model())
    await client.submit("app", "before")
    await eventually(lambda: model.requests)
    with losing_commands(cluster, sql):
        lost = await client.submit("app", "lost")
    await client.submit("app", "after")
    await eventually(lambda: len(model.requests) == 2)

    # The rest of the 10 s wait is skipped.
    due_soon = "run = %s AND repeat_at <= now() + interval '10 seconds'"
    assert sql(f"UPDATE control.unrecorded SET repeat_at = now() WHERE {due_soon} RETURNING repeats", lost.id) == [(0,)]

    await eventually(lambda: len(model.requests) == 3, "the command to be repeated")
    assert [request.input for request in model.requests] == ["before", "after", "lost"]
    await eventually(lambda: not sql("SELECT FROM control.unrecorded WHERE run = %s", lost.id), "repeats to stop")
