"""The Python client on a real stack."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import surerun
from surerun_harness.scripted import app, definitions


async def test_the_blocking_client_works_inside_a_running_loop_and_across_threads(cluster, tenant, backends):
    model = backends.model(lambda request: f"Got {request.input}.")
    await tenant.deploy(model)

    with surerun.Client(cluster.connection.http, tenant.key) as client, ThreadPoolExecutor(4) as threads:
        runs = list(threads.map(lambda word: client.run("app", word), "abcd"))
        events = [event.type for event in client.watch(runs[0].id)]

    assert [run.output for run in runs] == ["Got a.", "Got b.", "Got c.", "Got d."]
    assert sum(run.usage.cost_usd for run in runs) == model.bill
    assert (events[0], events[-1]) == ("run.queued", "run.succeeded")


async def test_apply_hands_over_the_secret_that_a_file_names(client, backends, tmp_path, monkeypatch):
    model = backends.model(api_key_env="PROVIDER_KEY")
    path = tmp_path / "app.yaml"
    path.write_text(definitions(model, app(model)), "utf-8-sig")
    monkeypatch.setenv("PROVIDER_KEY", "hush")

    applied = await client.apply(path)
    await client.run("app", "Hi")

    assert model.requests[0].authorization == "Bearer hush"
    assert applied.releases == await client.apps()
    assert (await client.release(applied.releases[0].release)).manifest["app"]["prompt"] == "Help."
    assert [each.spec["name"] for each in await client.definitions("Model")] == ["model"]


async def test_each_refusal_has_its_own_error(cluster, tenant, client, backends):
    await tenant.deploy(backends.model())
    await client.submit("app", "Hi", "once")
    limited = await client.create_key("ana")

    async with surerun.AsyncClient(cluster.connection.grpc, limited.key) as ana:
        for error, refused in [
            (surerun.Invalid, lambda: client.apply("kind: Nonsense")),
            (surerun.Invalid, lambda: client.submit("app", {"a set": {1}})),
            (surerun.TooLarge, lambda: client.submit("app", "x" * 5_000_000)),
            (surerun.NotFound, lambda: client.submit("other", "Hi")),
            (surerun.Conflict, lambda: client.submit("app", "Bye", "once")),
            (surerun.Denied, ana.keys),
        ]:
            with pytest.raises(error):
                await refused()
        await client.revoke_key(limited.id)
        with pytest.raises(surerun.Unauthenticated):
            await ana.submit("app", "Hi")


async def test_a_timeout_leaves_the_run_going_and_a_deadline_ends_it(tenant, client, backends):
    model = backends.model()
    await tenant.deploy(model)
    hold = model.hold()
    patient = await client.submit("app", "Hi")

    with pytest.raises(surerun.Timeout):
        await client.wait(patient.id, timeout=0.1)
    hurried = await client.run("app", "Hi", deadline=timedelta(milliseconds=200))
    hold.release()

    assert (hurried.status, hurried.error.code) == ("failed", "deadline_exceeded")
    assert (await client.wait(patient.id)).status == "succeeded"


async def test_watching_and_waiting_ride_out_a_restart_of_control(cluster, tenant, client, backends):
    model = backends.model("One two three.")
    await tenant.deploy(model)
    first_word = model.hold(midway=True)
    run = await client.submit("app", "Count")
    waiting, events = asyncio.create_task(client.wait(run.id)), []

    async for event in client.watch(run.id):
        events.append(event)
        if event.type == "token" and event.content == "One":
            await cluster.kill("control")
            await cluster.serving()
            first_word.release()

    durable = [event.sequence for event in events if event.type != "token"]
    assert durable == list(range(1, len(durable) + 1))
    assert "One two three.".startswith("".join(event.content for event in events if event.type == "token"))
    assert (await waiting).output == "One two three."
