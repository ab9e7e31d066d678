"""The harness judges a release by the code that runs it, so a scenario must go the same way on the real stack."""

import asyncio
import json
from pathlib import Path

import pytest

from surerun_harness.loading import load_scenario, load_suite
from surerun_harness.serving import serve
from surerun_harness.trial import run_trial

SHOP = Path(__file__).parent.parent / "harness" / "tests" / "shop"


@pytest.mark.profile("embedded")
@pytest.mark.parametrize("order", ["o1", "o2", "o3", "o9"], ids=["refunded", "approved", "denied", "rejected"])
async def test_a_scenario_gives_the_same_events_on_the_stack(tenant, client, order):
    suite = load_suite(SHOP)
    trusted = {"approvals": [{"tool": "refund"}]}
    scenario = load_scenario(suite, json.dumps({"id": "same", "stimulus": order, "trusted_environment": trusted}))
    record = await asyncio.to_thread(run_trial, suite, scenario)

    with serve(suite, scenario) as served:
        await client.apply(served.definitions)
        run = await client.submit("shop", order, thread="main", on_behalf_of={"subject": "ana"})
        for _ in record.approvals:
            await tenant.reaches(run.id, "approval_wait")
            approval = await anext(client.approvals(run=run.id))
            await client.approve(approval.id)
        events = await tenant.events(run.id)
        run = await client.get(run.id)

    assert [(e.type, e.step, e.attempt) for e in events] == [(e.operation, e.step, e.attempt) for e in record.events]
    assert (run.release, run.output) == (dict(record.versions)["release"], record.answer)
    assert (served.collections, served.mismatches) == (record.snapshots[-1].collections, [])
