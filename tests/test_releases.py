"""Applying definitions, and the releases that they make."""

import asyncio

import pytest

from surerun import Invalid
from surerun_harness.scripted import app, budget, call, definitions


async def test_a_run_keeps_its_release_while_a_new_one_becomes_active(tenant, client, backends):
    ticket = backends.tool("ticket", description="Old.")
    model = backends.model(call("ticket"), "Done.")
    await tenant.deploy(model, ticket, prompt="Old.")
    [old] = await client.releases()
    manifest = (await client.release(old.id)).manifest
    hold = ticket.hold(times=1)
    running = await client.submit("app", "early")
    await hold.reached()

    ticket.fields["description"] = model.fields["model"] = "New."
    await tenant.deploy(model, ticket, prompt="New.")
    hold.release()
    early, late = await client.wait(running.id), await client.run("app", "late")

    assert [(release.id, release.active) for release in await client.releases()] == [
        (late.release, True),
        (early.release, False),
    ]
    assert (early.release, (await client.release(old.id)).manifest) == (old.id, manifest)
    sent = {
        (r.input, r.body["model"], r.body["messages"][0]["content"], r.body["tools"][0]["function"]["description"])
        for r in model.requests
    }
    assert sent == {("early", "scripted", "Old.", "Old."), ("late", "New.", "New.", "New.")}


async def test_the_same_definitions_are_the_same_release(client, backends):
    model = backends.model()
    first, second = (definitions(model, app(model, prompt=prompt)) for prompt in "12")
    [made] = (await client.apply(first)).releases

    again = await client.apply(first)
    await client.apply(second)

    assert (again.releases, {change.outcome for change in again.changes}) == ([], {"unchanged"})
    assert (await client.apply(first)).releases == [made]


@pytest.mark.parametrize(
    ("wrong", "says"),
    [
        ({"kind": "App", "name": "b", "model": "model", "promt": "x"}, r"apps\.yaml:\d+.*`prompt`"),
        ({"kind": "App", "name": "b", "model": "model", "tools": ["tikcet"]}, r"apps\.yaml:\d+.*`ticket`"),
        ({"kind": "Model", "name": "b", "model": "m", "base_url": "ftp://127.0.0.1"}, "http://"),
        (budget("1", key="key_none"), "surerun key list"),
    ],
)
async def test_one_wrong_definition_is_named_and_nothing_is_applied(tenant, client, backends, wrong, says):
    await tenant.deploy(model := backends.model())
    before = await client.definitions(), await client.releases()
    source = definitions(backends.tool("ticket"), app(model, prompt="Changed."), wrong)

    with pytest.raises(Invalid, match=says):
        await client.apply(source, filename="apps.yaml")

    assert (await client.definitions(), await client.releases()) == before


async def test_a_missing_api_key_is_named_and_nothing_is_applied(client, backends):
    model = backends.model(api_key_env="PROVIDER_KEY")

    with pytest.raises(Invalid, match=r"\$PROVIDER_KEY is not set"):
        await client.apply(definitions(model, app(model)), environment={})

    assert await client.definitions() == []


async def test_concurrent_applies_never_mix(client, backends):
    def version(n):
        model = backends.model(model=f"v{n}")
        return definitions(model, app(model, prompt=f"v{n}"))

    await asyncio.gather(*(client.apply(version(n)) for n in range(8)))

    manifests = [(await client.release(release.id)).manifest for release in await client.releases()]
    assert sorted((m["model"]["model"], m["app"]["prompt"]) for m in manifests) == [(f"v{n}",) * 2 for n in range(8)]
