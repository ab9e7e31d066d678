"""Providers that are down, busy or cut off."""

import socket

from surerun_harness.scripted import definitions
from surerun_harness.waiting import eventually


async def settled_usage(client):
    async def settled():
        return not (usage := await client.usage()).reserved_usd and usage

    return await eventually(settled, "every reservation to be settled")


async def test_a_provider_that_is_down_fails_the_run_with_a_remedy_and_costs_nothing(tenant, client, backends):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port = deaf.getsockname()[1]
        await tenant.deploy(backends.model(base_url=f"http://127.0.0.1:{port}/v1"), attempts=2)
        run = await client.run("app", "Help")

    assert (run.status, run.error.code) == ("failed", "provider_unreachable")
    assert all(text in run.error.message for text in (str(port), "`base_url`", "2 attempts"))
    usage = await settled_usage(client)
    assert (usage.spent_usd, usage.pending_usd) == (0, 0)


async def test_a_run_outlasts_an_outage_and_follows_a_corrected_address(tenant, client, backends):
    await tenant.deploy(down := backends.model(), attempts=20)
    down.fail(503, times=20)
    run = await tenant.reaches((await client.submit("app", "Help")).id, "retry_wait")

    assert (await client.apply(definitions(backends.model("Back.")))).releases == []

    assert (await client.wait(run.id, 30)).output == "Back."


async def test_retry_after_is_respected_and_shown(tenant, client, backends):
    await tenant.deploy(model := backends.model())
    model.fail(429, retry_after=1.5)

    run = await tenant.reaches((await client.submit("app", "Help")).id, "retry_wait")

    assert run.error.code == "provider_rate_limited"
    assert (await client.wait(run.id)).output == "Done."
    refused, retried = model.requests
    assert retried.at - refused.at >= 1.5
    assert (await settled_usage(client)).spent_usd == model.cost_per_answer


async def test_a_cut_stream_is_no_answer_and_its_cost_stays_pending(tenant, client, backends):
    await tenant.deploy(model := backends.model("One two three."))
    model.hang_up(midway=True)

    run = await client.run("app", "Help")

    assert run.output == "One two three."
    [failed] = [event for event in await tenant.events(run.id) if event.type == "model.failed"]
    assert (failed.error.code, failed.attempt) == ("stream_cut", 1)
    usage = await settled_usage(client)
    assert usage.spent_usd == model.cost_per_answer <= usage.pending_usd


async def test_a_refused_api_key_is_not_retried(tenant, client, backends):
    await tenant.deploy(model := backends.model())
    model.fail(401)

    run = await client.run("app", "Help")

    assert (run.status, run.error.code, len(model.requests)) == ("failed", "provider_auth", 1)
    assert "api_key_env" in run.error.message
