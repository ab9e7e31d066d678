"""`surerun load --mode C`."""

import asyncio
import json

import pytest

from surerun_harness.load import LoadProfile, run_load
from surerun_harness.loading import load_suite
from surerun_harness.scripted import app, call, definitions
from surerun_kernel.errors import Invalid

BUDGET = {"workflows": 100, "model_calls": 1000, "tokens": 10**7, "cost_usd": 100, "duration": 120}


@pytest.mark.profile("embedded")
async def test_load_reaches_only_a_stack_with_the_suites_release_and_sandboxed_writes(
    cluster, tenant, backends, tmp_path, monkeypatch
):
    ticket, model = backends.tool("ticket"), backends.model(call("ticket"), "Done.")
    source = definitions(app(model, ticket, tokens=100_000, cost_usd=5, max_output_tokens=100), model, ticket)
    scenario = {
        "id": "a",
        "stimulus": "Help",
        "expectations": {"acceptable_outcomes": [{"all_of": [{"kind": "present", "collection": "t"}]}]},
    }
    (tmp_path / "app.yaml").write_text(source)
    (tmp_path / "world.py").write_text("def ticket(world): ...")
    (tmp_path / "suite.yaml").write_text(
        json.dumps({"app": "app.yaml", "world": "world.py", "collections": {"t": []}, "scenarios": [scenario]})
    )
    monkeypatch.setenv("SURERUN_KEY", tenant.key)

    def load(**changes):
        live = {
            "model": "scripted",
            "sanitized_data": True,
            "max_rate": 50,
            "budget": BUDGET,
            "sandbox_tools": ["ticket"],
        }
        profile = LoadProfile(arrivals="trace_replay", trace=(0, 0.1, 0.2), max_in_flight=5, live=live | changes)
        return asyncio.to_thread(run_load, load_suite(tmp_path), profile, "C", live=True, url=cluster.connection.grpc)

    with pytest.raises(Invalid, match="Apply the suite's app first"):
        await load()
    await tenant.client.apply(source)
    with pytest.raises(Invalid, match="would really call ticket"):
        await load(sandbox_tools=[])
    assert "could pass the budget's `cost_usd`" in (await load(budget=BUDGET | {"cost_usd": 4})).stopped
    assert not model.requests

    report = await load()
    assert (report.counts.succeeded, len(ticket.effects), report.cost.total) == (3, 3, float(model.bill))
    assert report.holds[0].calls_per_workflow == {"model": 2, "tool:ticket": 1}
