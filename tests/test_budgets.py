"""Budgets, as the provider's own bill sees them."""

import asyncio
from decimal import Decimal

import pytest

from surerun import AsyncClient
from surerun_harness.scripted import app, budget, call, definitions
from surerun_harness.scripted.model import OUTPUT_TOKENS
from surerun_harness.waiting import eventually

LIMIT = Decimal("0.06")
RUNS = 30


@pytest.mark.parametrize("scope", ["tenant", "app", "key"])
async def test_concurrent_runs_do_not_overspend_a_budget(cluster, client, stranger, backends, scope):
    model, key = backends.model(), await client.create_key("ana")
    model.delay(0.05)
    apps = [app(model, name=name, max_output_tokens=OUTPUT_TOKENS) for name in ("app", "other")]
    narrowed = {"tenant": {}, "app": {"app": "app"}, "key": {"key": key.id}}[scope]
    await client.apply(definitions(model, *apps, budget(LIMIT, **narrowed)))

    async with AsyncClient(cluster.connection.grpc, key.key) as ana:
        runs = await asyncio.gather(*(ana.run("app", "Help", timeout=60) for _ in range(RUNS)))

    refused = [run for run in runs if run.status != "succeeded"]
    assert 0 < model.bill == (RUNS - len(refused)) * model.cost_per_answer <= LIMIT
    assert {run.error.code for run in refused} == {"budget_exceeded"}
    assert "`budget`" in refused[0].error.message

    async def booked():
        [watched] = (await client.usage()).budgets
        return (watched.spent_usd, watched.pending_usd, watched.reserved_usd) == (model.bill, 0, 0)

    await eventually(booked, "the budget to show the bill")
    await stranger.deploy(model)
    outside = {"tenant": stranger.client.run, "app": client.run, "key": client.run}[scope]
    assert (await outside("other" if scope == "app" else "app", "Help")).status == "succeeded"


async def test_each_run_keeps_within_its_own_cost_limit(tenant, client, backends):
    probe = backends.tool("probe", lambda request: str(request.arguments), effect="read")
    model = backends.model(lambda request: call("probe", page=request.turn))
    await tenant.deploy(model, probe, steps=1000, max_output_tokens=OUTPUT_TOKENS, cost_usd="0.15")

    runs = await asyncio.gather(*(client.run("app", f"run {n}") for n in range(5)))

    for n, run in enumerate(runs):
        answers = sum(request.input == f"run {n}" for request in model.requests)
        assert (run.status, run.error.code) == ("failed", "budget_exceeded")
        assert answers > 1
        assert answers * model.cost_per_answer == run.usage.cost_usd <= Decimal("0.15")


async def test_an_unpriced_model_runs_only_while_no_limit_needs_its_price(tenant, client, backends):
    model = backends.model(price=None)
    await tenant.deploy(model)
    await tenant.deploy(model, name="limited", cost_usd=1)
    assert (await client.run("app", "Help")).status == "succeeded"

    refused = [await client.run("limited", "Help")]
    await client.apply(definitions(budget("100")))
    refused.append(await client.run("app", "Help"))

    assert [(run.status, run.error.code) for run in refused] == [("failed", "model_unpriced")] * 2
    assert "`price`" in refused[1].error.message
    assert len(model.requests) == 1
