import pytest

from surerun import AsyncClient, Conflict, Denied, Invalid, NotFound
from surerun_harness.scripted import call

pytestmark = pytest.mark.profile("embedded")


async def test_a_fork_on_another_release_replays_the_write_and_says_so(cluster, tenant, client, backends):
    pay = backends.tool("pay")
    model = backends.model(call("pay", usd=5), lambda request: request.body["messages"][0]["content"].split()[0])
    await tenant.deploy(model, pay, prompt="Old.")
    source = await client.run("app", "Pay")
    await tenant.deploy(model, pay, prompt="New.")
    (app,) = await client.apps()

    done = cluster.command("runs", "fork", source.id, "--release", app.release, SURERUN_KEY=tenant.key)
    assert (done.stdout, len(pay.effects)) == ("New.\n", 1)
    assert "the write was not made again" in done.stderr

    fork = await client.wait((await client.fork(source.id, 2)).id)
    assert (fork.output, fork.forked_from, len(pay.effects)) == ("Old.", source.id, 1)
    spans = (await client.trace(fork.id)).spans[1:]
    assert [(span.kind, span.step, span.status) for span in spans] == [
        ("fork", 2, "ok"),
        ("tool", 2, "replayed"),
        ("model", 3, "ok"),
    ]
    last = await client.wait((await client.fork(fork.id, fork.next_step)).id)
    assert (last.output, last.usage.cost_usd, len(pay.effects)) == ("Old.", model.cost_per_answer, 1)


async def test_a_fork_that_cannot_be_made_is_refused_with_the_reason(cluster, tenant, client, backends):
    model = backends.model("Done.")
    await tenant.deploy(model)
    await tenant.deploy(model, name="other")
    other = next(app.release for app in await client.apps() if app.name == "other")
    hold = model.hold()
    async with AsyncClient(cluster.connection.grpc, (await client.create_key("ana")).key) as ana:
        source = await ana.submit("app", "Hello")
        with pytest.raises(Conflict, match="has ended"):
            await ana.fork(source.id)
        hold.release()
        await ana.wait(source.id)
        with pytest.raises(Invalid, match="at most 2"):
            await ana.fork(source.id, 3)
        with pytest.raises(Denied, match="apply"):
            await ana.fork(source.id, release=other)
        with pytest.raises(Invalid, match="not one of the app"):
            await client.fork(source.id, release=other)
        with pytest.raises(NotFound):
            await client.fork(source.id, release="rel_none")
        once, again = [await ana.fork(source.id, idempotency_key="k") for _ in range(2)]
        assert once.id == again.id
