"""What settles a write whose outcome is unknown, and what undoes one."""

import json

import pytest

from surerun import NotFound
from surerun_harness.scripted import app, call, definitions

pytestmark = pytest.mark.profile("embedded")


async def stuck(tenant, backends, *, committed):
    pay = backends.tool("pay", "paid")
    pay.fail(500, midway=committed)
    await tenant.deploy(backends.model(call("pay", cents=5), lambda request: request.results[0]), pay)
    run = await tenant.client.run("app", "Help")
    assert run.status == "needs_attention"
    return run, pay


async def test_the_command_that_a_stuck_run_names_lets_it_go_on(cluster, tenant, client, backends):
    run, pay = await stuck(tenant, backends, committed=True)
    key = pay.effects[0].key

    shown = cluster.command("runs", "show", run.id, SURERUN_KEY=tenant.key)
    cluster.command("effects", "resolve", key, "committed", "--result", "P-1", SURERUN_KEY=tenant.key)

    assert f"`surerun effects resolve {key} " in shown.stderr
    assert ((await client.wait(run.id)).output, len(pay.requests)) == ("P-1", 1)


async def test_a_write_that_did_not_happen_is_sent_again_on_a_persons_word(tenant, client, stranger, backends):
    run, pay = await stuck(tenant, backends, committed=False)
    (effect,) = [effect async for effect in client.effects()]
    with pytest.raises(NotFound):
        await stranger.client.resolve(effect.id, "retry")

    await client.resolve(effect.id, "retry")

    assert (effect.arguments, (await client.wait(run.id)).output, len(pay.effects)) == ({"cents": 5}, "paid", 1)


async def test_a_write_is_resolved_after_its_run_has_ended(tenant, client, http, backends):
    run, pay = await stuck(tenant, backends, committed=False)
    await client.cancel(run.id)
    (effect,) = [effect async for effect in client.effects(run.id)]

    resolved = await http.post(f"/v1/effects/{effect.id}/resolve", json={"resolution": "retry"})

    assert (await resolved.json())["commit_status"] == "not_committed"
    assert [effect async for effect in client.effects()] == []
    assert ((await client.get(run.id)).status, len(pay.requests)) == ("cancelled", 1)


async def test_a_failed_run_undoes_its_writes_latest_first_with_a_tool_that_the_model_lacks(tenant, client, backends):
    compensate = {"tool": "unbook", "arguments": {"id": "result.id"}}
    book = backends.tool("book", lambda r: json.dumps({"id": f"B-{r.arguments['n']}"}), compensate=compensate)
    unbook = backends.tool("unbook")
    model = backends.model(call("book", n=1), call("book", n=2), "Never.")
    model.fail(400, turn=3)
    await client.apply(definitions(app(model, book), model, book, unbook))

    run = await client.run("app", "Help")

    assert (run.status, "could not be undone" in run.error.message) == ("failed", False)
    assert [effect.arguments for effect in unbook.effects] == [{"id": "B-2"}, {"id": "B-1"}]
    assert len({effect.key for effect in book.effects + unbook.effects}) == 4
