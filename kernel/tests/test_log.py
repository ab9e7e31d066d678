import asyncio
import secrets
from contextlib import asynccontextmanager

import pytest

from surerun_kernel.database import Database
from surerun_kernel.errors import Invalid, Unavailable
from surerun_kernel.events.avro import codec
from surerun_kernel.events.blobs import Blobs
from surerun_kernel.events.chain import BrokenChain, Entity, Head, Sealer
from surerun_kernel.events.log import LARGEST_INLINE_BODY, OK, EventLog, Write
from surerun_kernel.topics import AUDIT, RUN_COMMANDS

SEALER = Sealer("hash key")
LARGE = b"x" * (LARGEST_INLINE_BODY + 1)

# The least that a service defines. Here a write names its own verdict.
APPLY_WRITES = """
    CREATE OR REPLACE FUNCTION apply_writes(writes jsonb, data bytea[]) RETURNS text[] LANGUAGE sql AS $$
        SELECT array_agg(coalesce(w->>'verdict', 'ok') ORDER BY place)
        FROM jsonb_array_elements(writes) WITH ORDINALITY AS each (w, place)
    $$
"""


@pytest.fixture
async def database(module_postgres):
    async with Database(module_postgres.url("control"), "control") as database:
        await database.fetch(APPLY_WRITES)
        await database.fetch("TRUNCATE events")
        yield database


@pytest.fixture
def woken():
    return []


@pytest.fixture
def log(database, tmp_path, woken):
    return EventLog(database, SEALER, Blobs(str(tmp_path)), woken.append)


@pytest.fixture
def blobs(tmp_path):
    return lambda: [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]


def entity(name="a", tenant="acme", subject=None):
    return Entity(AUDIT, tenant, name, subject=subject)


def seal(entity, body=b"body", after=None, documents=()):
    head = after.head if after else Head()
    return SEALER.seal(entity, head, "changed", 1, {"key_id": "k"}, body, documents=documents)


def write(*events, **change):
    return Write(events[0].entity.name, change, events)


async def bodies(log, entity):
    return [event.body for event in await log.read(entity)]


async def test_a_commit_is_read_back_as_it_was_sealed(log):
    ana = entity(subject="ana")
    first = seal(ana, b"\x00\xff", documents=("wiki/a",))
    second = seal(ana, b"", first)

    assert await log.commit(write(first, second)) == OK
    assert await log.read(ana) == [first, second]
    assert await log.read(ana, after=1) == [second]
    assert await log.read(ana, limit=1) == [first]
    assert await log.read(entity(tenant="other")) == []


async def test_appends_that_wait_together_share_one_statement(log, database):
    verdicts = await asyncio.gather(*(log.commit(write(seal(entity(f"e{number}")))) for number in range(100)))

    assert verdicts == [OK] * 100
    assert await database.first("SELECT count(*) AS events, count(DISTINCT xid) AS commits FROM events") == (100, 1)


async def test_a_batch_is_applied_in_lock_order_and_each_write_gets_its_own_verdict(log, database):
    first = seal(entity("c"))
    writes = [write(first), write(seal(entity("b")), verdict="fenced"), write(seal(entity("c"), after=first))]

    assert await asyncio.gather(*map(log.commit, [*writes, write(seal(entity("a")))])) == [OK, "fenced", OK, OK]
    assert await database.fetch("SELECT entity, revision FROM events ORDER BY position") == [
        ("a", 1),
        ("c", 1),
        ("c", 2),
    ]


@pytest.mark.parametrize(
    ("name", "error"),
    [("taken", RuntimeError), ("nul\0", Invalid), (secrets.token_hex(4000), Invalid)],
    ids=["a revision that exists", "text that cannot be stored", "a key too long for the index"],
)
async def test_an_invalid_write_fails_alone(log, database, name, error):
    await log.commit(write(seal(entity("taken"))))
    before, bad, after = (log.commit(write(seal(entity(each)))) for each in ("before", name, "after"))

    assert (await before, await after) == (OK, OK)
    with pytest.raises(error):
        await bad
    assert await database.first("SELECT count(*) FROM events") == (3,)


async def test_a_commit_wakes_the_consumers_of_its_topic(log, woken):
    payload = {"app": "app", "release": "release", "key_id": "k", "deadline": 0}
    await log.commit(write(seal(entity())))
    await log.commit(write(SEALER.seal(Entity(RUN_COMMANDS, "acme", "run"), Head(), "run.submitted", 1, payload)))

    assert woken == [entity().topic, RUN_COMMANDS]


async def test_an_append_stands_or_falls_with_its_transaction(log, database):
    @asynccontextmanager
    async def appending(event):
        async with database.transaction() as connection:
            await log.append(connection, [event])
            assert await log.head(connection, entity()) == event.head
            yield

    async with appending(kept := seal(entity(), b"kept")):
        pass
    with pytest.raises(LookupError):
        async with appending(seal(entity(), b"undone", kept)):
            raise LookupError

    assert await bodies(log, entity()) == [b"kept"]


async def test_events_fetched_together_each_reach_their_own_caller(log):
    small, medium, large = seal(entity("s"), b"s"), seal(entity("m"), b"m" * 11), seal(entity("l"), LARGE)
    await log.commit(write(small, medium, large))

    whole = await asyncio.gather(*(log.read(entity(name)) for name in ("l", "missing", "s", "l")))
    bounded = await asyncio.gather(*(log.read(entity(name), largest_body=10) for name in "sml"))

    assert whole == [[large], [], [small], [large]]
    assert [event.body for (event,) in bounded] == [b"s", None, None]


async def test_a_schema_is_published_once_however_often_the_service_starts(log, database):
    await asyncio.gather(log.publish_schema(AUDIT), log.publish_schema(AUDIT))
    schema = codec(AUDIT.name).writer

    assert await database.fetch("SELECT topic, key, envelope FROM outbox") == [
        ("schemas", schema.fingerprint, schema.text)
    ]


@pytest.mark.parametrize(
    "tampering",
    [
        "UPDATE events SET body = 'forged' WHERE revision = 2",
        "UPDATE events SET envelope = overlay(envelope PLACING 'X' FROM 15) WHERE revision = 1",
        "DELETE FROM events WHERE revision = 2",
    ],
)
async def test_tampering_with_the_table_breaks_the_chain(log, database, tampering):
    first = seal(entity(), b"")
    second = seal(entity(), after=first)
    await log.commit(write(first, second, seal(entity(), after=second)))
    await database.fetch(tampering)

    with pytest.raises(BrokenChain):
        SEALER.verify(await log.read(entity()))


async def test_erasing_a_subject_takes_only_its_bodies_in_that_tenant_and_keeps_the_chain(log):
    ana, ben, namesake = entity("a", subject="ana"), entity("b", subject="ben"), entity("a", "other", "ana")
    first = seal(ana)
    last = seal(ana, after=first)
    await log.commit(write(first, last, seal(ben), seal(namesake)))

    assert await log.erase("acme", subject="ana") == 2
    assert await log.erase("acme", subject="ana") == 0
    erased = await log.read(ana)
    assert [(event.body, event.entity.subject) for event in erased] == [(None, None)] * 2
    assert SEALER.verify(erased) == last.head
    assert await bodies(log, ben) == await bodies(log, namesake) == [b"body"]


async def test_erasing_a_document_takes_only_the_bodies_that_derive_from_it(log):
    first = seal(entity(), b"question")
    second = seal(entity(), b"both", first, documents=("wiki/a", "wiki/b"))
    last = seal(entity(), b"only b", second, documents=("wiki/b",))
    await log.commit(write(first, second, last))

    assert await log.erase("acme") == 0
    assert await log.erase("acme", document="wiki/a") == 1
    assert await bodies(log, entity()) == [b"question", None, b"only b"]
    assert SEALER.verify(await log.read(entity())) == last.head


async def test_a_large_body_lives_in_the_blob_store_until_it_is_erased(log, database, blobs):
    ana = entity(subject="ana")
    first = seal(ana, LARGE[:-1])
    last = seal(ana, LARGE, first)
    await log.commit(write(first, last))

    assert await database.fetch("SELECT length(body) FROM events ORDER BY revision") == [(len(LARGE) - 1,), (None,)]
    assert blobs() == [LARGE]
    assert await log.read(ana) == [first, last]

    await log.erase("acme", subject="ana")
    assert blobs() == []
    assert await bodies(log, ana) == [None, None]
    assert SEALER.verify(await log.read(ana)) == last.head


async def test_a_write_that_is_not_appended_leaves_no_blob_that_erasure_would_miss(log, blobs):
    owner, fenced, repeated = (seal(entity(), LARGE + suffix) for suffix in (b"owner", b"fenced", b"repeated"))
    results = await asyncio.gather(
        *map(log.commit, [write(owner), write(fenced, verdict="fenced"), write(repeated)]), return_exceptions=True
    )

    assert results[:2] == [OK, "fenced"]
    assert isinstance(results[2], RuntimeError)
    assert blobs() == await bodies(log, entity()) == [owner.body]


async def test_nothing_is_appended_while_the_blob_store_fails(log, tmp_path):
    (tmp_path / "acme").write_text("a file where the tenant's folder belongs")

    with pytest.raises(Unavailable, match="blob store"):
        await log.commit(write(seal(entity(), LARGE)))
    assert await log.read(entity()) == []
