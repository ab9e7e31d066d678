"""One contract for both buses, through the real outbox: PostgreSQL alone, and PostgreSQL, Debezium and Kafka."""

import asyncio
import json
import random
import secrets
import shutil
import time
from collections import defaultdict
from contextlib import AsyncExitStack, suppress

import psycopg
import pytest
from confluent_kafka import Consumer

from surerun_kernel.bus import embedded, repeats
from surerun_kernel.bus.abstract import LARGEST_BATCH, PACE_SECONDS
from surerun_kernel.bus.embedded import EmbeddedBus
from surerun_kernel.bus.kafka import KafkaBus
from surerun_kernel.bus.subscription import Subscription
from surerun_kernel.database import Database
from surerun_kernel.errors import Unavailable
from surerun_kernel.events.avro import SCHEMA_FOLDER, Codec, codec
from surerun_kernel.events.blobs import Blobs
from surerun_kernel.events.chain import Entity, Sealer
from surerun_kernel.events.log import EventLog
from surerun_kernel.patience import persist
from surerun_kernel.topics import AUDIT, PREFIX, SCHEMAS, Topic

BODY = b"what a user wrote"
URGENT_AUDIT = Topic(AUDIT.name, AUDIT.owner, urgent=True)


async def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.02)


class Reader:
    """A running subscription, and what it has been handed of one tenant's events."""

    def __init__(self, rig, group, outages):
        self.envelopes, self.outages, self._tenant = [], outages, rig.tenant
        subscription = Subscription(rig.bus, rig.consumer, group, rig.topic, self._handle, Codec(AUDIT.name))
        self._task = asyncio.create_task(subscription.run())

    async def _handle(self, envelopes):
        assert len(envelopes) <= LARGEST_BATCH
        own = [envelope for envelope in envelopes if envelope["tenant_id"] == self._tenant]
        if own and self.outages:
            self.outages -= 1
            raise Unavailable("the handler's store is away")
        self.envelopes += own

    def revisions(self):
        """Each entity's revisions, in the order in which they first came."""
        seen = defaultdict(dict)
        for envelope in self.envelopes:
            seen[envelope["entity_key"]][envelope["revision"]] = None
        return {entity: list(revisions) for entity, revisions in seen.items()}

    async def has(self, count):
        await until(lambda: self._task.done() or sum(map(len, self.revisions().values())) >= count)
        assert not self._task.done(), self._task.exception()
        return self.revisions()

    async def stop(self):
        self._task.cancel()
        with suppress(asyncio.CancelledError):
            await self._task


class Rig:
    """Control's log on one side of a bus, and the runtime's consumers on the other."""

    def __init__(self, servers, resources, folder):
        self.servers, self.tenant, self.topic = servers, secrets.token_hex(4), URGENT_AUDIT
        self.producer = Database(servers.url("control"), "control")
        self.consumer = Database(servers.url("runtime"), "runtime")
        self.bus, self.waker = (
            KafkaBus(servers.bootstrap, servers.options) if hasattr(servers, "bootstrap") else EmbeddedBus(database)
            for database in (self.consumer, self.producer)
        )
        self.log = EventLog(self.producer, Sealer("k" * 32), Blobs(str(folder)), self.waker.wake)
        self._resources = resources

    def read(self, group="readers", outages=0):
        reader = Reader(self, f"{group}-{self.tenant}", outages)
        self._resources.push_async_callback(reader.stop)
        return reader

    async def seal(self, connection, name, count):
        entity = Entity(AUDIT, self.tenant, name)
        await connection.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", (name,))
        head, events = await self.log.head(connection, entity), []
        for _ in range(count):
            events.append(self.log.sealer.seal(entity, head, "changed", 0, {"key_id": "k"}, BODY))
            head = events[-1].head
        return events

    async def append(self, connection, name, count=1):
        events = await self.seal(connection, name, count)
        await self.log.append(connection, events)
        return events

    async def write(self, name, count=1):
        async with self.producer.transaction() as connection:
            events = await self.append(connection, name, count)
        self.waker.wake(self.topic)
        return events

    async def repeat(self, value, key=None, topic=AUDIT):
        row = (topic.name, key or f"{self.tenant}/a", value)
        await self.producer.fetch("INSERT INTO repeats (topic, key, envelope) VALUES (%s, %s, %s)", row)
        self.waker.wake(self.topic)


@pytest.fixture(params=["module_postgres", "kafka"], ids=["embedded", "kafka"])
def servers(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
async def rig(servers, tmp_path):
    async with AsyncExitStack() as resources:
        rig = Rig(servers, resources, tmp_path)
        await resources.enter_async_context(rig.producer)
        await resources.enter_async_context(rig.consumer)
        yield rig


only_kafka = pytest.mark.parametrize("servers", ["kafka"], indirect=True)


def counting(last):
    return list(range(1, last + 1))


async def test_concurrent_writers_keep_each_key_in_order(rig):
    reader, names = rig.read(), ["a", "b", "grüße"]

    async def writer(seed):
        for name in random.Random(seed).sample(names * 10, 30):
            await rig.write(name)

    await asyncio.gather(*map(writer, range(5)))
    assert await reader.has(150) == dict.fromkeys(names, counting(50))


async def test_a_long_open_transaction_neither_stalls_others_nor_reorders_its_key(rig):
    reader = rig.read()
    async with rig.producer.dedicated() as slow, slow.transaction():
        await slow.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
        await rig.append(slow, "slow")
        await rig.write("shared")
        assert await reader.has(1) == {"shared": [1]}
        await rig.write("shared")
        await rig.append(slow, "shared")  # the later revision, in the older transaction
    assert await reader.has(4) == {"shared": [1, 2, 3], "slow": [1]}


async def test_a_rolled_back_event_is_never_delivered(rig):
    async with rig.producer.dedicated() as connection, connection.transaction(force_rollback=True):
        await rig.append(connection, "a", 2)
    (committed,) = await rig.write("a")
    reader = rig.read()
    await reader.has(1)
    assert reader.envelopes == [committed.envelope]


async def test_a_restarted_consumer_gets_what_it_had_not_finished(rig):
    first = rig.read()
    await rig.write("a", 3)
    await first.has(3)
    first.outages = 10**6
    await rig.write("a", 2)
    await until(lambda: first.outages < 10**6)
    await first.stop()
    await rig.write("a")
    second = rig.read()
    await until(lambda: 6 in second.revisions().get("a", ()))
    assert second.revisions()["a"][-3:] == [4, 5, 6]


async def test_a_new_group_starts_at_the_beginning(rig):
    await rig.write("a", 3)
    await rig.read("early").has(3)
    assert await rig.read("late").has(3) == {"a": counting(3)}


async def test_a_batch_is_offered_again_until_its_handler_is_back(rig):
    await rig.write("a", 3)
    reader = rig.read(outages=3)
    assert await reader.has(3) == {"a": counting(3)}
    assert reader.outages == 0


@pytest.mark.parametrize("hinted", [True, False])
async def test_an_idle_consumer_of_a_paced_topic_gets_what_comes_with_or_without_a_hint(rig, monkeypatch, hinted):
    for name in ("_IDLE_SECONDS", "_SAVE_SECONDS"):
        monkeypatch.setattr(embedded, name, 3600 if hinted else 0.1)
    rig.topic = AUDIT
    reader = rig.read()
    await rig.write("a")
    await reader.has(1)
    async with rig.producer.transaction() as connection:
        await asyncio.sleep(2 * PACE_SECONDS)  # the consumer finds nothing more, and goes idle
        await rig.append(connection, "a")
    if hinted:
        rig.waker.wake(AUDIT)
    assert await reader.has(2) == {"a": [1, 2]}


async def test_a_repeated_envelope_is_delivered_again_and_later_pruned(rig):
    reader = rig.read()
    (event,) = await rig.write("a")
    await rig.repeat(event.encoded)
    await until(lambda: len(reader.envelopes) >= 2)
    assert reader.envelopes[:2] == [event.envelope] * 2

    await rig.producer.fetch("UPDATE repeats SET created_at = now() - interval '1 day'")
    await rig.repeat(event.encoded)
    await repeats.prune(rig.producer)
    assert len(await rig.producer.fetch("SELECT 1 FROM repeats")) == 1


async def test_a_record_holds_the_envelope_as_written_and_no_body(rig):
    records = []

    async def deliver(batch):
        records.extend(record for record in batch if record.key.startswith(rig.tenant))

    (event,) = await rig.write("grüße")
    consuming = asyncio.create_task(rig.bus.consume(f"raw-{rig.tenant}", rig.topic, deliver))
    await until(lambda: records)
    consuming.cancel()
    await asyncio.wait([consuming])
    assert records == [(f"{rig.tenant}/grüße", event.encoded)]
    assert BODY not in records[0].value


async def test_an_older_consumer_resolves_a_newer_schema(rig, tmp_path):
    folder = shutil.copytree(SCHEMA_FOLDER, tmp_path / "schemas")
    payload = json.loads((folder / f"audit.v{codec(AUDIT.name).version}.avsc").read_text())
    payload["fields"].insert(0, {"name": "reason", "type": "string", "default": ""})
    (folder / "audit.v999.avsc").write_text(json.dumps(payload))
    newer = Codec(AUDIT.name, folder)
    async with rig.producer.transaction() as connection:
        (event,) = await rig.seal(connection, "a", 1)

    await rig.repeat(newer.writer.text, newer.writer.fingerprint, SCHEMAS)
    await rig.repeat(newer.encode({**event.envelope, "payload": {"reason": "new", "key_id": "k"}}))
    reader = rig.read()
    await reader.has(1)
    assert reader.envelopes[0]["payload"] == {"key_id": "k"}


async def test_a_large_backlog_arrives_whole_and_in_order(rig):
    for name in "ab":
        await rig.write(name, LARGEST_BATCH + 500)
    assert await rig.read().has(2 * LARGEST_BATCH + 1000) == dict.fromkeys("ab", counting(LARGEST_BATCH + 500))


@only_kafka
@pytest.mark.parametrize("victim", ["kafka", "connect", "postgres"])
async def test_killing_a_server_under_load_loses_no_event(rig, victim):
    reader, names, enough = rig.read(), "abc", asyncio.Event()

    async def writer(name):
        while not enough.is_set():
            await persist(lambda: rig.write(name, 5))
            await asyncio.sleep(0.02)
        return (await persist(lambda: rig.write(name)))[0].envelope["revision"]

    writers = asyncio.gather(*map(writer, names))
    await reader.has(100)
    rig.servers.kill(victim)
    await asyncio.to_thread(rig.servers.await_serving)
    enough.set()
    written = dict(zip(names, await writers, strict=True))
    assert await reader.has(sum(written.values())) == {name: counting(last) for name, last in written.items()}


@only_kafka
async def test_a_plain_kafka_consumer_finds_the_envelopes_under_their_key(rig):
    events, found = await rig.write("a", 3), []
    settings = {"bootstrap.servers": rig.servers.bootstrap, "group.id": rig.tenant, "auto.offset.reset": "earliest"}
    with Consumer(settings) as consumer:
        consumer.subscribe([PREFIX + AUDIT.name])

        def has_all():
            found.extend(m for m in consumer.consume(5000, 0.1) if m.key() == f"{rig.tenant}/a".encode())
            return len(found) >= 3

        await until(has_all)
    assert [message.value() for message in found] == [event.encoded for event in events]
    assert {name for message in found for name, _ in message.headers()} == {"id"}


@only_kafka
async def test_an_idle_slot_lets_go_of_the_write_ahead_log(rig):
    await rig.consumer.fetch("INSERT INTO leases VALUES (%s, '', now())", (rig.tenant,))
    with psycopg.connect(rig.servers.admin_url, autocommit=True) as admin:
        written = admin.execute("SELECT pg_current_wal_lsn()").fetchone()
        passed = "SELECT 1 FROM pg_replication_slots WHERE confirmed_flush_lsn > %s::pg_lsn"
        await until(lambda: admin.execute(passed, written).fetchone())
        assert admin.execute("SELECT wal_status FROM pg_replication_slots").fetchall() == [("reserved",)]


# Last, because every new group on Kafka would wait for the schema that never comes.
async def test_unreadable_records_are_quarantined_and_the_rest_go_on(rig):
    (first,) = await rig.write("a")
    await rig.repeat(b"no schema", "11" * 8, SCHEMAS)
    unreadable = [b"not Avro", first.encoded[:20], b"\xc3\x01" + bytes(20), b"\xc3\x01" + b"\x11" * 20]
    for value in unreadable:
        await rig.repeat(value)
    await rig.write("a")
    assert await rig.read().has(2) == {"a": [1, 2]}
    rows = await rig.consumer.fetch("SELECT value FROM quarantine WHERE key = %s", (f"{rig.tenant}/a",))
    assert sorted(row.value for row in rows) == sorted(unreadable)
