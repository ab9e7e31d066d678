"""Reports, reconciliation and the operator's budgets."""

import csv
import json
from decimal import Decimal

import pytest

from surerun import AsyncClient, Denied, Invalid, NotFound
from surerun_harness.scripted import budget, definitions
from surerun_harness.waiting import eventually

pytestmark = pytest.mark.profile("embedded")


@pytest.fixture
async def operator(cluster):
    async with AsyncClient(cluster.connection.grpc, cluster.connection.operator_key) as operator:
        yield operator


@pytest.fixture
async def charge(tenant, client, backends):
    """The app `1e5` has had one answer, after an attempt that is now pending."""
    model = backends.model()
    model.hang_up()
    await tenant.deploy(model, name="1e5")
    await client.run("1e5", "Help")

    async def booked():
        return (await client.usage()).spent_usd and [charge async for charge in client.pending_charges()]

    return (await eventually(booked))[0]


async def test_a_report_is_exported_with_names_as_text(cluster, tenant, client, charge):
    day = charge.created_at.date()

    done = cluster.command("usage", "--by=day,app,price_version", f"--until={day}", "--csv", SURERUN_KEY=tenant.key)

    [line] = csv.DictReader(done.stdout.splitlines())
    assert (line["day"], line["app"], line["price_version"]) == (str(day), "'1e5", "'100/1000/100/125/200")
    assert (line["calls"], line["spent_usd"], Decimal(line["pending_usd"])) == ("2", "0.006", charge.pending_usd)
    assert await client.usage_report(until="2001-01-01") == []
    for groups, dates in ((["colour"], {}), ([], {"since": "May"}), ([], {"since": day, "until": "2001-01-01"})):
        with pytest.raises(Invalid):
            await client.usage_report(*groups, **dates)


async def test_only_the_operator_reads_across_tenants(cluster, tenant, stranger, charge):
    lines = json.loads(cluster.command("usage", "--by=tenant", "--json").stdout)["lines"]

    assert [line["spent_usd"] for line in lines if line["tenant"] == tenant.name] == ["0.006"]
    assert await stranger.client.usage_report("tenant") == []
    assert await stranger.client.reconcile([charge.id], cost_usd=0) == []
    with pytest.raises(NotFound):
        await stranger.client.usage(tenant=tenant.name)


async def test_reconciling_needs_its_scope_and_is_audited(cluster, client, charge):
    reader, clerk = [await client.create_key("ana", scopes=[scope]) for scope in ("usage", "reconcile")]
    async with AsyncClient(cluster.connection.grpc, reader.key) as ana:
        with pytest.raises(Denied, match="`reconcile`"):
            await ana.reconcile([charge.id], in_full=True)
    for ids, how in (([charge.id], {}), ([charge.id], {"cost_usd": "-1"}), (["x"], {"in_full": True})):
        with pytest.raises(Invalid):
            await client.reconcile(ids, **how)

    done = cluster.command("usage", "reconcile", "--all", "--cost=0.001", "--json", SURERUN_KEY=clerk.key)

    assert json.loads(done.stdout) == {"reconciled": [{"id": charge.id, "cost_usd": "0.001"}]}
    usage = await client.usage()
    assert (usage.spent_usd, usage.pending_usd) == (Decimal("0.007"), 0)
    [entry] = [entry async for entry in client.audit_entries() if entry.key_id == clerk.id]
    assert charge.id in str(entry.to_json())


async def test_a_tenant_cannot_loosen_the_operators_budget(tenant, client, http, operator, charge):
    await operator.set_operator_budget(tenant.name, charge.pending_usd)
    await client.apply(definitions(budget("1000", name="operator:month", period="month")))
    await http.delete("/v1/definitions/budget/operator:month")
    with pytest.raises(Denied):
        await client.set_operator_budget(tenant.name, None)
    with pytest.raises(Denied, match="operator"):
        await client.reconcile([charge.id], cost_usd=0)

    assert (await client.run("1e5", "Help")).error.code == "budget_exceeded"
    assert [each.set_by_operator for each in (await client.usage()).budgets] == [True]

    assert len(await operator.reconcile([charge.id], cost_usd=0, tenant=tenant.name)) == 1
    await operator.set_operator_budget(tenant.name, None)
    assert (await client.run("1e5", "Help")).status == "succeeded"
