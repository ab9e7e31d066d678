import asyncio
import json

import pytest

from surerun import AsyncClient, Denied, Invalid
from surerun_harness.scripted import call

pytestmark = pytest.mark.profile("embedded")


def said(request):
    return [message["content"] for message in request.body["messages"][1:]]


def echo(request):
    return f"re {said(request)[-1]}"


async def test_a_message_during_a_run_queues_behind_it_and_sees_its_answer(cluster, tenant, client, backends):
    await tenant.deploy(model := backends.model(echo))
    hold = model.hold()
    await client.submit("app", "one", thread="t")
    await hold.reached()
    second = await client.submit("app", "two", thread="t")
    async for event in client.watch(second.id):
        if event.type == "run.waiting":
            assert (event.status, len(model.requests)) == ("queued", 1)
            hold.release()
    assert said(model.requests[-1]) == ["one", "re one", "two"]

    done = cluster.command("run", "app", "three", "--thread", "t", SURERUN_KEY=tenant.key)
    assert (done.stdout, len(said(model.requests[-1]))) == ("re three\n", 5)
    await client.run("app", "elsewhere")
    listed = cluster.command("runs", "list", "--thread", "t", "--json", SURERUN_KEY=tenant.key)
    assert [run["thread"] for run in json.loads(listed.stdout)["runs"]] == ["t"] * 3


async def test_concurrent_messages_to_one_thread_take_one_order_across_replicas(tenant, client, backends):
    await tenant.deploy(model := backends.model(echo))
    runs = await asyncio.gather(*(client.run("app", f"m{number}", thread="t") for number in range(30)))
    assert [run.output for run in runs] == [f"re m{number}" for number in range(30)]
    whole = said(model.requests[-1])
    assert [said(request) for request in model.requests] == [whole[: 2 * n + 1] for n in range(30)]


async def test_a_cancelled_or_failed_turn_leaves_the_thread_usable(tenant, client, backends):
    look = backends.tool("look", effect="read")
    model = backends.model(lambda request: call("look") if said(request)[-1] == "look" else echo(request))
    await tenant.deploy(model, look)
    hold = look.hold()
    first, queued = [await client.submit("app", text, thread="t") for text in ("look", "never")]
    await hold.reached()
    assert [(await client.cancel(run.id)).status for run in (queued, first)] == ["cancelled"] * 2
    model.fail(400)
    assert (await client.run("app", "fails", thread="t")).status == "failed"
    assert (await client.run("app", "fine", thread="t")).output == "re fine"
    assert model.requests[-1].results == ["Error (run_stopped): The run stopped before this call ended."]


async def test_two_subjects_with_one_thread_name_stay_apart(cluster, tenant, client, backends):
    await tenant.deploy(model := backends.model(echo))
    async with AsyncClient(cluster.connection.grpc, (await client.create_key("ana")).key) as ana:
        first = await client.run("app", "for ana", thread="t", on_behalf_of="ana")
        await client.run("app", "for bo", thread="t", on_behalf_of={"subject": "bo", "attributes": {"tier": 2}})
        await ana.run("app", "by ana", thread="t")
        assert [said(request) for request in model.requests[1:]] == [["for bo"], ["for ana", "re for ana", "by ana"]]
        seen = await ana.get(first.id)
        assert (seen.subject, seen.actor) == ("ana", "admin")
        assert [run.subject async for run in ana.runs(thread="t")] == ["ana", "ana"]
        with pytest.raises(Denied, match="delegate"):
            await ana.submit("app", "as bo", thread="t", on_behalf_of="bo")


@pytest.mark.parametrize(
    "wrong",
    [
        {"thread": "a\0b"},
        {"on_behalf_of": ""},
        {"on_behalf_of": {"subject": "a", "group": "g"}},
        {"on_behalf_of": {"subject": "a", "attributes": [1]}},
    ],
)
async def test_a_thread_or_subject_that_cannot_be_is_refused(client, wrong):
    with pytest.raises(Invalid, match=next(iter(wrong))):
        await client.submit("app", "Hello", **wrong)
