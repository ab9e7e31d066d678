"""Who can see and touch what."""

import asyncio
import secrets
from contextlib import asynccontextmanager, suppress

import grpc
import psycopg
import pytest
from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from surerun import AsyncClient, Denied, NotFound, Unauthenticated
from surerun_harness.scripted import app, budget, call, definitions
from surerun_harness.waiting import eventually
from surerun_internal.v1.batch_pb2 import ExchangeRequest
from surerun_kernel.database import schema_of
from surerun_kernel.topics import SERVICES


@pytest.fixture
def as_subject(cluster, client):
    @asynccontextmanager
    async def connect(subject, *scopes):
        key = await client.create_key(subject, scopes=scopes)
        async with AsyncClient(cluster.connection.grpc, key.key) as own:
            yield own, key

    return connect


def public_methods(cluster):
    with grpc.insecure_channel(cluster.connection.grpc) as channel:
        reflection = ProtoReflectionDescriptorDatabase(channel)
        pool = descriptor_pool.DescriptorPool(reflection)
        services = [pool.FindServiceByName(name) for name in reflection.get_services() if name.startswith("surerun.")]
        return {method.name for service in services for method in service.methods}


async def test_another_tenant_sees_and_touches_nothing_through_any_method(cluster, tenant, client, stranger, backends):
    model, ticket = backends.model(name="private-model"), backends.tool("private-tool")
    await client.apply(definitions(model, ticket, app(model, ticket, name="private"), budget("99", name="private")))
    await client.run("private", "first", idempotency_key="shared")
    memory = await client.add_memory("private", tenant_wide=True)
    gated, lost = backends.tool("private-gated", approval="required"), backends.tool("private-lost")
    lost.fail(500)
    asking = backends.model([call("private-gated"), call("private-lost")], "Done.", name="private-asking")
    await tenant.deploy(asking, gated, lost, name="private-waits")
    waiting = await client.run("private-waits", "x")
    [approval], [effect] = [a async for a in client.approvals()], [e async for e in client.effects()]
    hold = model.hold()
    run, key = await client.submit("private", "x"), await client.create_key("ana")
    [release] = await client.releases("private")
    before = await client.definitions(), await client.releases(), await client.keys()
    borrowing = {"kind": "App", "name": "mine", "model": "private-model", "tools": ["private-tool"]}
    attempts = {
        "SubmitRun": ("POST", "/v1/runs", {"app": "private", "input": "x"}, 404),
        "GetRun": ("GET", f"/v1/runs/{run.id}", None, 404),
        "WatchRun": ("GET", f"/v1/runs/{run.id}/events", None, 404),
        "GetTrace": ("GET", f"/v1/runs/{run.id}/trace", None, 404),
        "CancelRun": ("POST", f"/v1/runs/{run.id}/cancel", None, 404),
        "ForkRun": ("POST", f"/v1/runs/{run.id}/fork", None, 404),
        "UpdateTenant": ("PATCH", f"/v1/tenants/{tenant.name}", {"max_concurrent_runs": 1}, 403),
        "GetRelease": ("GET", f"/v1/releases/{release.id}", None, 404),
        "DeleteDefinition": ("DELETE", "/v1/definitions/App/private", None, 404),
        "RevokeKey": ("DELETE", f"/v1/keys/{key.id}", None, 404),
        "Plan": ("POST", "/v1/plan", {"source": definitions(borrowing)}, 400),
        "Apply": ("POST", "/v1/apply", {"source": definitions(budget("0", key=key.id))}, 400),
        "RegisterApp": ("POST", "/v1/apps", borrowing, 400),
        "CreateTenant": ("POST", "/v1/tenants", {"name": tenant.name}, 403),
        "ListTenants": ("GET", "/v1/tenants", None, 403),
        "CreateKey": ("POST", "/v1/keys", {"subject": "admin", "scopes": ["operator"]}, 400),
        "ListRuns": ("GET", "/v1/runs", None, 200),
        "ListApps": ("GET", "/v1/apps", None, 200),
        "ListDefinitions": ("GET", "/v1/definitions", None, 200),
        "ListReleases": ("GET", "/v1/releases", None, 200),
        "ListKeys": ("GET", "/v1/keys", None, 200),
        "GetUsage": ("GET", "/v1/usage", None, 200),
        "GetUsageReport": ("GET", f"/v1/usage/report?tenant={tenant.name}", None, 404),
        "ListPendingCharges": ("GET", f"/v1/usage/pending?tenant={tenant.name}", None, 404),
        "ReconcileCharges": (
            "POST",
            "/v1/usage/reconcile",
            {"tenant": tenant.name, "ids": ["x"], "in_full": True},
            404,
        ),
        "SetOperatorBudget": ("PUT", f"/v1/tenants/{tenant.name}/budgets/day", {"limit_usd": "0"}, 403),
        "AddMemory": ("POST", "/v1/memories", {"content": "Mine.", "tenant_wide": True}, 201),
        "ReviseMemory": ("PUT", f"/v1/memories/{memory.id}", {"content": "Mine."}, 404),
        "ForgetMemory": ("DELETE", f"/v1/memories/{memory.id}", None, 404),
        "ListMemories": ("GET", "/v1/memories", None, 200),
        "GetApproval": ("GET", f"/v1/approvals/{approval.id}", None, 404),
        "Approve": ("POST", f"/v1/approvals/{approval.id}/approve", {}, 404),
        "Deny": ("POST", f"/v1/approvals/{approval.id}/deny", {}, 404),
        "ListApprovals": ("GET", "/v1/approvals", None, 200),
        "ResolveEffect": ("POST", f"/v1/effects/{effect.id}/resolve", {"resolution": "retry"}, 404),
        "ListEffects": ("GET", "/v1/effects", None, 200),
        "ListDenials": ("GET", "/v1/denials", None, 200),
        "ListSchedules": ("GET", "/v1/schedules", None, 200),
        "ListNotifications": ("GET", "/v1/notifications", None, 200),
        "ListAuditEntries": ("GET", "/v1/audit", None, 200),
        "SignHead": ("POST", "/v1/audit/heads", {}, 201),
        "VerifyAudit": ("POST", "/v1/audit/verify", {}, 200),
        "DiscoverTools": ("POST", "/v1/tools/discover", {"mcp": {"command": "private"}}, 400),
    }
    assert set(attempts) == public_methods(cluster), "every public method needs an attempt here"

    for name, (method, path, body, status) in attempts.items():
        async with stranger.http.request(method, path, json=body) as response:
            assert response.status == status, name
            shown = await response.text() if status < 300 else ""
            assert not any(secret in shown for secret in ("private", run.id, waiting.id, key.id, release.id)), name
    await assert_hidden(stranger.client, run.id)

    usage = await stranger.client.usage()
    assert (usage.spent_usd, usage.reserved_usd) == (0, 0)
    await stranger.deploy(backends.model("Theirs.", name="private-model"), name="private")
    assert (await stranger.client.run("private", "first", idempotency_key="shared")).output == "Theirs."
    hold.release()
    assert (await client.wait(run.id)).output == "Done."
    assert (await client.get(waiting.id), gated.requests, len(lost.requests)) == (waiting, [], 1)
    assert [kept.content async for kept in client.memories()] == ["private"]
    assert (await client.definitions(), await client.releases(), await client.keys()) == before


async def assert_hidden(client, run):
    for attempt in (client.get, client.trace, client.cancel, lambda id: anext(client.watch(id))):
        with pytest.raises(NotFound):
            await attempt(run)
    assert run not in [listed.id async for listed in client.runs()]


async def test_an_ordinary_key_has_its_own_subjects_runs_and_nothing_else(tenant, backends, as_subject):
    await tenant.deploy(model := backends.model())
    hold = model.hold()
    async with as_subject("ana") as (ana, key), as_subject("bo") as (bo, _), as_subject("cy", "runs") as (cy, _):
        run = await ana.submit("app", "Help")

        await assert_hidden(bo, run.id)
        for attempt in (bo.usage, bo.keys, bo.definitions, bo.releases, bo.tenants):
            with pytest.raises(Denied):
                await attempt()
        for change, argument in ((bo.apply, definitions(model)), (bo.create_key, "ana"), (bo.revoke_key, key.id)):
            with pytest.raises(Denied):
                await change(argument)

        hold.release()
        assert (await ana.wait(run.id)).status == (await cy.get(run.id)).status == "succeeded"


async def test_a_revoked_key_is_refused_at_once_and_its_runs_and_streams_stop(tenant, client, backends, as_subject):
    ticket = backends.tool("ticket")
    await tenant.deploy(model := backends.model(call("ticket"), "Done."), ticket)
    hold = model.hold()
    async with as_subject("ana") as (ana, key):
        run = await ana.submit("app", "Help")
        stream = ana.watch(run.id)
        assert [(await anext(stream)).type for _ in range(2)] == ["run.queued", "run.claimed"]
        await hold.reached()

        await client.revoke_key(key.id)
        hold.release()

        for attempt in (lambda: ana.submit("app", "Help"), lambda: ana.get(run.id), lambda: anext(stream)):
            with pytest.raises(Unauthenticated):
                await attempt()
    assert (await client.wait(run.id)).error.code == "key_revoked"
    assert (len(model.requests), ticket.requests) == (1, [])


def test_a_service_can_read_no_table_of_another(cluster, sql):
    schemas = list(map(schema_of, SERVICES))
    relations = sql(
        "SELECT table_schema, table_name FROM information_schema.tables WHERE table_schema = ANY (%s)", schemas
    )
    for service in SERVICES:
        readable = set()
        with psycopg.connect(cluster.settings(service)["SURERUN_DATABASE_URL"], autocommit=True) as connection:
            for schema, name in relations:
                try:
                    connection.execute(f"SELECT FROM {schema}.{name} LIMIT 0")
                except psycopg.errors.InsufficientPrivilege:
                    continue
                readable.add((schema, name))
        outboxes = {(schema, "outbox") for schema in schemas if cluster.profile == "embedded"}
        assert readable == {relation for relation in relations if relation[0] == schema_of(service)} | outboxes
    shared = sql("SELECT DISTINCT column_name FROM information_schema.columns WHERE table_name = 'outbox'")
    assert {column for [column] in shared} == {"position", "xid", "topic", "key", "envelope"}


@pytest.mark.parametrize("service", SERVICES)
def test_internal_calls_need_the_service_token(cluster, service):
    def status(token):
        frame = ExchangeRequest(calls=[{"id": 1, "method": "surerun_internal.v1.FenceService.Nothing"}])
        with grpc.insecure_channel(cluster.address(service)) as channel:
            exchange = channel.stream_stream("/surerun_internal.v1.BatchService/Exchange")
            metadata = [] if token is None else [("authorization", f"Bearer {token}")]
            answers = exchange(iter([frame.SerializeToString()]), metadata=metadata, timeout=20)
            with suppress(grpc.RpcError):
                list(answers)
            return answers.code()

    known = cluster.connection
    for token in (None, "", "wrong", known.service_token[:-1], known.key, known.operator_key):
        assert status(token) == grpc.StatusCode.UNAUTHENTICATED
    assert status(known.service_token) == grpc.StatusCode.OK


async def test_keys_are_in_no_table_event_trace_or_log(cluster, tenant, client, backends, sql):
    provider_key = f"sk-{secrets.token_hex(16)}"
    ticket = backends.tool("ticket")
    model = backends.model(call("ticket"), "Done.", api_key_env="PROVIDER_KEY")
    model.fail(401, input="refused")
    await client.apply(definitions(model, ticket, app(model, ticket)), environment={"PROVIDER_KEY": provider_key})
    runs = await asyncio.gather(client.run("app", "a findable input"), client.run("app", "refused"))
    await eventually(lambda: sql("SELECT FROM control.run_states WHERE run = %s", runs[0].id))

    assert {request.authorization for request in model.requests} == {f"Bearer {provider_key}"}
    shown = [await client.definitions(), await client.keys(), await client.release(runs[0].release)]
    shown += [[run, await client.trace(run.id), await tenant.events(run.id)] for run in runs]
    logs = "".join(map(cluster.log, cluster.processes()))
    tables = sql("SELECT schemaname || '.' || tablename FROM pg_tables WHERE schemaname !~ '^(pg_|information_)'")

    def tables_with(*texts):
        pattern = "|".join(form for text in texts for form in (text, text.encode().hex()))
        return [table for [table] in tables if sql(f"SELECT FROM {table} t WHERE t::text ~ %s LIMIT 1", pattern)]

    keys = provider_key, tenant.key, cluster.connection.operator_key, cluster.connection.service_token
    assert "runtime.events" in tables_with("a findable input")
    assert tables_with(*keys) == []
    assert [key for key in keys if key in repr(shown) + logs] == []
    assert "a findable input" not in logs
