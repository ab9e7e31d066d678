"""Writes whose outcome is in doubt."""

import asyncio

import pytest

from surerun_harness.scripted import call
from surerun_harness.waiting import eventually
from surerun_kernel.leases import LEASE_SECONDS

MISHAPS = {
    "error_after_commit": lambda tool: tool.fail(500, midway=True),
    "hang_up_after_commit": lambda tool: tool.hang_up(midway=True),
    "commit_after_timeout": lambda tool: tool.hold(times=1),
}


async def run_with(mishap, tenant, backends, **fields):
    pay = backends.tool("pay", "paid", http={"timeout": 1 if mishap == "commit_after_timeout" else 30}, **fields)
    MISHAPS[mishap](pay)
    await tenant.deploy(backends.model(call("pay", cents=5), lambda request: request.results[0]), pay)
    run = await tenant.client.run("app", "Help", timeout=30)
    pay.heal()
    await eventually(lambda: pay.effects, "the effect")
    return run, pay


@pytest.mark.parametrize("mishap", MISHAPS)
async def test_an_unknown_outcome_waits_for_a_person_and_is_not_retried(tenant, backends, mishap):
    run, pay = await run_with(mishap, tenant, backends)

    assert (run.status, run.next_step) == ("needs_attention", 2)
    assert "may or may not have happened" in run.error.message
    assert len(pay.requests) == 1


@pytest.mark.parametrize("mishap", MISHAPS)
async def test_an_unknown_outcome_is_retried_under_its_key_if_the_backend_honours_it(tenant, backends, mishap):
    run, pay = await run_with(mishap, tenant, backends, idempotent=True)

    assert run.output == "paid"
    first, second = pay.requests
    assert first.key == second.key
    assert len(pay.effects) == 1


async def test_a_read_and_a_write_that_was_turned_away_are_retried(tenant, client, backends):
    read, write = backends.tool("read", effect="read"), backends.tool("write")
    read.fail(500)
    write.fail(429)
    await tenant.deploy(backends.model([call("read"), call("write")], lambda r: " ".join(r.results)), read, write)

    assert (await client.run("app", "Help")).output == "ok ok"
    assert (len(read.requests), len(write.requests), len(write.effects)) == (2, 2, 1)


async def test_a_rejected_write_goes_back_to_the_model(tenant, client, backends):
    write = backends.tool("write")
    write.fail(422)
    await tenant.deploy(backends.model(call("write"), lambda request: request.results[0]), write)

    assert "HTTP 422" in (await client.run("app", "Help")).output
    assert (len(write.requests), write.effects) == (1, [])


async def test_a_write_that_outlasts_a_lease_is_sent_once(tenant, client, backends):
    slow = backends.tool("slow")
    slow.delay(LEASE_SECONDS + 1)
    await tenant.deploy(backends.model(call("slow"), "Done."), slow)

    run = await asyncio.wait_for(client.run("app", "Help"), 30)

    assert (run.output, len(slow.requests)) == ("Done.", 1)
    assert {event.epoch for event in await tenant.events(run.id)} == {1}
