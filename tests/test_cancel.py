"""Cancelling a run in each state."""

import asyncio

import pytest

from surerun_harness.scripted import call
from surerun_harness.waiting import eventually


@pytest.fixture
def cancel(http):
    async def twice(run):
        """Gives the status, which a repeat must not change."""
        statuses = []
        for _ in range(2):
            async with http.post(f"/v1/runs/{run}/cancel") as response:
                assert response.status == 200
                statuses.append((await response.json())["status"])
        assert statuses[0] == statuses[1]
        return statuses[0]

    return twice


async def test_a_queued_run_is_cancelled(cluster, tenant, client, backends, cancel):
    await tenant.deploy(model := backends.model())
    model.hold()
    await cluster.pause(*cluster.processes("runtime"))
    try:
        run = await client.submit("app", "Help")
        cancelling = asyncio.create_task(cancel(run.id))
        assert [listed.status async for listed in client.runs()] == ["queued"]
    finally:
        await cluster.resume(*cluster.processes("runtime"))

    assert await cancelling == "cancelled"


async def test_a_run_is_cancelled_in_a_model_call_which_is_still_paid_for(tenant, client, backends, cancel):
    ticket = backends.tool("ticket")
    await tenant.deploy(model := backends.model(call("ticket")), ticket)
    hold = model.hold(midway=True)
    run = await client.submit("app", "Help")
    await hold.reached()

    assert await cancel(run.id) == "cancelled"
    hold.release()

    async def settled():
        usage = await client.usage()
        return not usage.reserved_usd and usage.spent_usd + usage.pending_usd >= model.bill

    await eventually(settled, "the reservation to be settled")
    assert ticket.requests == []


async def test_cancelling_closes_every_open_call_and_does_not_guess_at_a_write(tenant, client, backends, cancel):
    read, write = backends.tool("read", effect="read"), backends.tool("write")
    await tenant.deploy(model := backends.model([call("read"), call("write")]), read, write)
    holds = read.hold(), write.hold(midway=True)
    run = await client.submit("app", "Help")
    await asyncio.gather(*(hold.reached() for hold in holds))

    assert await cancel(run.id) == "cancelled"

    closed = {event.name: event.error for event in await tenant.events(run.id) if event.type == "tool.completed"}
    assert closed["read"].code == "run_stopped"
    assert "may or may not have happened" in closed["write"].message
    assert (len(model.requests), len(write.effects)) == (1, 1)


async def test_a_run_that_waits_to_retry_is_cancelled(tenant, client, backends, cancel):
    await tenant.deploy(model := backends.model())
    model.fail(429, retry_after=60)
    run = await tenant.reaches((await client.submit("app", "Help")).id, "retry_wait")

    assert await cancel(run.id) == "cancelled"
    assert len(model.requests) == 1


async def test_a_run_that_needs_attention_is_cancelled(tenant, client, backends, cancel):
    ticket = backends.tool("ticket")
    ticket.fail(500, midway=True)
    await tenant.deploy(backends.model(call("ticket")), ticket)
    run = await client.run("app", "Help")

    assert (run.status, await cancel(run.id)) == ("needs_attention", "cancelled")
    assert len(ticket.requests) == 1


@pytest.mark.parametrize("status", ["succeeded", "failed"])
async def test_a_run_that_has_ended_stays_as_it_is(tenant, client, backends, cancel, status):
    await tenant.deploy(model := backends.model())
    model.fail(400, input="failed")
    run = await client.run("app", status)

    assert await cancel(run.id) == status
    assert await client.get(run.id) == run
