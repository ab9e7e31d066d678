"""Tampering with a real database, as its administrator could, and what verification makes of it."""

import asyncio
import hashlib
import json
from pathlib import Path

import psycopg
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from surerun import AsyncClient, Conflict, Denied
from surerun_harness.scripted import call
from surerun_harness.waiting import eventually
from surerun_kernel.events.avro import codec

pytestmark = pytest.mark.profile("embedded")

LAST = "revision = (SELECT max(revision) FROM runtime.events WHERE entity = e.entity)"


@pytest.fixture
async def head(tenant, client, backends, sql):
    """Signed after one run, which leaves events in all four logs."""
    ticket = backends.tool("ticket")
    await tenant.deploy(backends.model(call("ticket", account="a1"), "Done."), ticket)
    await client.run("app", "Help")
    settled = "SELECT 1 FROM model_gateway.events WHERE tenant = %s"
    await eventually(lambda: sql(settled, tenant.name))
    return await client.sign_head()


def rewrite_chain(sql, tenant):
    """Changes a run's first event and mends every later link, so that the chain itself is sound."""
    previous, avro = b"", codec("run-events")
    query = "SELECT revision, envelope FROM runtime.events WHERE tenant = %s ORDER BY revision"
    for revision, encoded in sql(query, tenant):
        forged = avro.encode(avro.decode(encoded) | {"previous_hash": previous, "occurred_at": 0})
        sql("UPDATE runtime.events SET envelope = %s WHERE tenant = %s AND revision = %s", forged, tenant, revision)
        previous = hashlib.sha256(forged).digest()


TAMPERING = {
    "an altered body": ("UPDATE tool_gateway.events SET body = 'x' WHERE tenant = %s AND revision = 1", "altered"),
    "an altered envelope": (
        "UPDATE runtime.events SET envelope = overlay(envelope placing 'z' from 12) WHERE tenant = %s AND revision = 2",
        "revision 3 does not follow revision 2",
    ),
    "a damaged envelope": ("UPDATE model_gateway.events SET envelope = 'x' WHERE tenant = %s", "cannot be read"),
    "a removed event": (
        "DELETE FROM runtime.events WHERE tenant = %s AND revision = 3",
        "4 does not follow revision 2",
    ),
    "reordered events": (
        "UPDATE runtime.events e SET (envelope, body) = (SELECT envelope, body FROM runtime.events"
        " WHERE entity = e.entity AND revision = 7 - e.revision) WHERE tenant = %s AND revision IN (3, 4)",
        "another event's",
    ),
    "a truncated chain": (f"DELETE FROM runtime.events e WHERE tenant = %s AND {LAST}", "runtime log differs"),
    "a rewritten chain": (rewrite_chain, "events have been rewritten"),
    "a deleted entity": ("DELETE FROM tool_gateway.events WHERE tenant = %s", "of 1 entities then, and now has 0"),
    "an event moved past the cut": (
        "UPDATE control.events SET position = position + 1e9 WHERE tenant = %s AND entity = 'app/app'",
        "control log differs",
    ),
    "an erased head": (
        "UPDATE control.events SET body = NULL WHERE tenant = %s AND entity = 'head/logs'",
        "stored head",
    ),
}


@pytest.mark.parametrize("kind", TAMPERING)
async def test_tampering_is_found_and_never_signed(tenant, client, sql, head, kind):
    tamper, finding = TAMPERING[kind]
    tamper(sql, tenant.name) if callable(tamper) else sql(tamper, tenant.name)

    report = await client.verify_audit()
    assert not report.intact
    assert finding in " ".join(report.problems)
    with pytest.raises(Conflict, match="No head was signed"):
        await client.sign_head()


async def test_erasure_later_events_and_other_tenants_leave_a_head_valid(tenant, stranger, client, sql, head):
    assert all(log.events for log in head.logs)
    assert len(head.logs) == 4
    memory = await client.add_memory("Brief.")
    second = await client.sign_head(head)
    await client.forget_memory(memory.id)
    await client.run("app", "Again")
    sql("DELETE FROM control.events WHERE tenant = %s", stranger.name)

    report = await client.verify_audit(head.to_json())
    assert (report.problems, report.intact, report.erased, report.head) == ([], True, 1, second)
    assert 0 < report.unsigned < report.events


async def test_a_kept_head_shows_what_removing_the_stored_ones_would_hide(cluster, tenant, client, sql, head, tmp_path):
    (kept := tmp_path / "head.json").write_text(json.dumps(head.to_json()))
    sql("DELETE FROM tool_gateway.events WHERE tenant = %s", tenant.name)
    sql("DELETE FROM control.events WHERE tenant = %s AND entity = 'head/logs'", tenant.name)
    with pytest.raises(Conflict, match="Head 1 has been removed"):
        await client.sign_head(head)

    await client.sign_head()
    done = await asyncio.to_thread(cluster.command, "audit", "verify", "--head", str(kept), SURERUN_KEY=tenant.key)
    assert done.returncode == 1
    assert "The tool-gateway log differs from head 1" in done.stdout


async def test_only_this_stacks_signature_for_this_tenant_counts(client, stranger):
    head = (await client.sign_head()).to_json()
    for forged, finding in (
        (head | {"logs": []}, "does not match its signature"),
        (head | {"public_key": "00" * 32}, "neither this stack's"),
        ((await stranger.client.sign_head()).to_json(), "another tenant's"),
    ):
        assert finding in " ".join((await client.verify_audit(forged)).problems)

    signature = bytes.fromhex(head.pop("signature"))
    signed = b"surerun audit head v1\n" + json.dumps(head, sort_keys=True, separators=(",", ":")).encode()
    Ed25519PublicKey.from_public_bytes(bytes.fromhex((await client.verify_audit()).public_key)).verify(
        signature, signed
    )


async def test_a_body_in_the_blob_store_is_checked_too(cluster, tenant, client, backends):
    await tenant.deploy(backends.model("Done."))
    await client.run("app", "x" * 300_000)
    assert (await client.verify_audit()).intact

    (blob,) = (Path(cluster.settings("control")["SURERUN_BLOB_URL"]) / "control" / tenant.name).iterdir()
    blob.write_bytes(b"y")
    assert "has been altered" in (await client.verify_audit()).problems[0]
    blob.unlink()
    assert "missing from the blob store" in (await client.verify_audit()).problems[0]


async def test_a_head_waits_for_an_event_that_commits_out_of_order(cluster, tenant, client, sql):
    """The first memory's event is put back by a transaction that stays open while a later one commits."""
    await client.add_memory("Earlier.")
    columns = "revision, tenant, topic, entity, key, envelope, body"
    where = "tenant = %s AND entity LIKE 'memory/%%'"
    (row,) = sql(f"DELETE FROM control.events WHERE {where} RETURNING {columns}", tenant.name)
    with psycopg.connect(cluster.connection.database) as slow:
        slow.execute(f"INSERT INTO control.events ({columns}) VALUES (%s, %s, %s, %s, %s, %s, %s)", row)
        await client.add_memory("Later.")
        signing = asyncio.create_task(client.sign_head())
        looked = "SELECT 1 FROM pg_stat_activity WHERE query LIKE '%pg_locks%' AND query_start > {!r}::timestamptz"
        began = str(sql("SELECT now()")[0][0])
        await eventually(lambda: signing.done() or sql(f"{looked.format(began)} AND pid <> pg_backend_pid()"))
    assert (await client.verify_audit(await signing)).problems == []


async def test_changes_are_listed_with_who_made_them_but_without_memories_content(cluster, client):
    key = await client.create_key("ana")
    async with AsyncClient(cluster.connection.grpc, key.key) as ana:
        await ana.add_memory("Private.")
        for attempt in (anext(ana.audit_entries()), ana.verify_audit(), ana.sign_head()):
            with pytest.raises(Denied, match="`audit`"):
                await attempt

    memory, created, *_, first = [entry async for entry in client.audit_entries()]
    assert (memory.kind, memory.action, memory.subject, memory.detail) == ("memory", "added", "ana", None)
    assert (created.name, created.subject, created.detail["subject"]) == (key.id, "admin", "ana")
    assert (first.kind, first.action, first.subject) == ("tenant", "created", "operator")
    assert [entry async for entry in client.audit_entries(kind="key", name=key.id)] == [created]


async def test_a_head_is_signed_when_one_is_due(tenant, client, sql):
    sql("UPDATE control.tenants SET head_due_at = now() WHERE tenant = %s", tenant.name)
    await eventually(
        lambda: sql("SELECT 1 FROM control.events WHERE tenant = %s AND entity = 'head/logs'", tenant.name)
    )
    report = await client.verify_audit()
    assert (report.intact, report.head.number) == (True, 1)
