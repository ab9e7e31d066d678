"""Routes, deadlines and rate limits as a run meets them."""

from decimal import Decimal

import pytest

from surerun_harness.scripted import app, definitions
from surerun_harness.waiting import eventually

pytestmark = pytest.mark.profile("embedded")


async def test_a_run_shows_each_models_attempt_and_what_is_pending(tenant, client, backends):
    first = backends.model(name="first", fallbacks=["second", "third"])
    second = backends.model(name="second")
    third = backends.model("Here.", name="third", price={"input_per_million": 1, "output_per_million": 2})
    first.hang_up()
    second.fail(401)
    await client.apply(definitions(first, second, third, app(first, attempts=1)))

    run = await client.run("app", "Help")

    attempts = [event for event in await tenant.events(run.id) if event.type.startswith("model.")]
    assert [(e.name, e.error and e.error.code) for e in attempts] == [
        ("first", "stream_cut"),
        ("second", "provider_auth"),
        ("third", None),
    ]
    assert (run.output, run.usage.cost_usd) == ("Here.", Decimal("0.00002"))
    [charge] = [charge async for charge in client.pending_charges()]
    assert (charge.run, charge.model, charge.cause) == (run.id, "first", "stream_cut")
    assert run.usage.pending_usd == attempts[0].usage.pending_usd == charge.pending_usd > 0

    async def listed():
        return [each.usage async for each in client.runs()] == [run.usage]

    await eventually(listed, "the list to show the same usage")


async def test_a_run_gives_up_when_every_model_has_refused(client, backends):
    first, second = backends.model(name="first", fallbacks=["second"]), backends.model(name="second")
    for model in (first, second):
        model.fail(401, times=9)
    await client.apply(definitions(first, second, app(first)))

    assert (await client.run("app", "Help")).error.code == "provider_auth"
    assert (len(first.requests), len(second.requests)) == (1, 1)


async def test_a_model_that_always_fails_after_its_first_token_uses_up_the_attempts(client, backends):
    first, second = backends.model("Two words.", name="first", fallbacks=["second"]), backends.model(name="second")
    first.fail(500, midway=True, times=99)
    await client.apply(definitions(first, second, app(first, attempts=2)))

    assert (await client.run("app", "Help")).error.code == "provider_error"
    assert (len(first.requests), len(second.requests)) == (2, 0)


async def test_a_release_pins_its_fallbacks(client, http, backends):
    first, second = backends.model(name="first", fallbacks=["second"]), backends.model(name="second")
    await client.apply(definitions(first, second, app(first)))

    applied = await client.apply(definitions(second.definition | {"model": "newer"}))

    assert [release.name for release in applied.releases] == ["app"]
    assert (await http.delete("/v1/definitions/model/second")).status == 409


async def test_a_runs_deadline_ends_its_model_call(tenant, client, backends):
    model = backends.model()
    model.hold()
    await tenant.deploy(model)

    assert (await client.run("app", "Help", deadline=2)).error.code == "deadline_exceeded"

    async def causes():
        return [charge.cause async for charge in client.pending_charges()]

    assert await eventually(causes) == ["deadline_exceeded"]


async def test_a_run_waits_for_its_rate_limit_without_spending_attempts(client, http, backends):
    model = backends.model()
    limit = {"kind": "RateLimit", "name": "pace", "requests_per_minute": 1}
    await client.apply(definitions(model, app(model, attempts=1), limit))
    await client.run("app", "Help")

    waiting = await client.submit("app", "Help")
    assert ((await client.get(waiting.id, wait=0.5)).ended, len(model.requests)) == (False, 1)
    assert (await http.delete("/v1/definitions/ratelimit/pace")).ok

    assert (await client.wait(waiting.id)).status == "succeeded"
