"""Notifications, from a run to an endpoint of the test's own."""

import asyncio
import base64
import json
from types import SimpleNamespace

import pytest
from aiohttp import test_utils, web
from standardwebhooks import Webhook

from surerun import Invalid
from surerun_harness.scripted import app, call, definitions
from surerun_harness.waiting import eventually

pytestmark = pytest.mark.profile("embedded")

SECRET = f"whsec_{base64.b64encode(bytes(range(32))).decode()}"
PATH = "/services/T0/hush-hush"


@pytest.fixture
async def endpoint():
    """Answers with `statuses` and then 200, and echoes its path as a careless server would."""
    endpoint = SimpleNamespace(requests=[], statuses=[])

    async def answer(request):
        endpoint.requests.append((await request.read(), dict(request.headers)))
        return web.Response(status=endpoint.statuses.pop(0) if endpoint.statuses else 200, text=request.path)

    application = web.Application()
    application.router.add_post(PATH, answer)
    async with test_utils.TestServer(application) as server:
        endpoint.url = str(server.make_url(PATH))
        yield endpoint


@pytest.fixture
def deploy(client, endpoint):
    async def deploy(model, *tools, notify=(), environment=(), **fields):
        fields["notify"] = {"url_env": "HOOK_URL", "secret_env": "HOOK_SECRET", **dict(notify)}
        variables = {"HOOK_URL": endpoint.url, "HOOK_SECRET": SECRET, **dict(environment)}
        return await client.apply(definitions(model, *tools, app(model, *tools) | fields), environment=variables)

    return deploy


async def settled(client, state):
    async def found():
        return [notification async for notification in client.notifications(state=state)]

    return await eventually(found, f"a {state} notification")


async def test_an_ending_is_signed_and_retried_under_one_id(tenant, client, backends, endpoint, deploy):
    model = backends.model("<!channel> done")
    await tenant.deploy(model)
    before = await client.run("app", "Before `notify`.")
    assert (await deploy(model, notify={"text": "$summary $output"})).releases == []
    endpoint.statuses = [503]
    run = await client.run("app", "Hi")

    (delivered,) = await settled(client, "delivered")
    assert (delivered.run, delivered.attempts) == (run.id, 2)
    assert [headers["webhook-id"] for _, headers in endpoint.requests] == [delivered.id] * 2
    body = Webhook(SECRET).verify(*endpoint.requests[1])
    assert body["text"] == f"Run {run.id} of app succeeded. &lt;!channel&gt; done"
    assert (body["type"], body["data"]["release"]) == ("run.succeeded", before.release)


async def test_a_run_that_needs_attention_is_told_and_so_is_its_end(client, backends, endpoint, deploy):
    refund = backends.tool("refund")
    refund.fail(500)
    await deploy(backends.model(call("refund"), "Done."), refund, notify={"body": {"is": "$status"}})
    run = await client.run("app", "Hi")
    await settled(client, "delivered")
    await client.cancel(run.id)
    await eventually(lambda: len(endpoint.requests) >= 2)
    assert [json.loads(body) for body, _ in endpoint.requests] == [{"is": "needs_attention"}, {"is": "cancelled"}]


async def test_an_answer_that_needs_approval_is_not_quoted_in_an_error(client, backends, endpoint, deploy):
    model, notify = backends.model('"draft"'), {"body": {"said": "$output$error"}}
    for count, approval in enumerate(("none", "required"), 1):
        await deploy(model, notify=notify, approval=approval, output_schema={"type": "object"})
        assert (await client.run("app", "Hi")).status == "failed"
        await eventually(lambda count=count: len(endpoint.requests) == count)
    assert [b"draft" in body for body, _ in endpoint.requests] == [True, False]


async def test_a_failure_is_shown_and_the_secret_url_is_not(cluster, tenant, client, backends, endpoint, deploy, sql):
    endpoint.statuses = [410]
    await deploy(backends.model("Done."))
    await client.run("app", "Hi")
    await settled(client, "failed")

    shown = await asyncio.to_thread(cluster.command, "notifications", "list", SURERUN_KEY=tenant.key)
    assert "The endpoint answered HTTP 410." in shown.stdout
    kept = sql("SELECT body FROM control.events WHERE tenant = %s", tenant.name)
    logs = [cluster.log(name) for name in ("control", "tool-gateway")]
    assert "hush-hush" not in str([shown.stdout, kept, logs, await client.definitions()])


@pytest.mark.parametrize("variable", ["HOOK_URL", "HOOK_SECRET"])
async def test_a_malformed_secret_is_refused_without_being_repeated(backends, deploy, variable):
    with pytest.raises(Invalid, match=rf"line \d+: \${variable} must hold") as refusal:
        await deploy(backends.model("Done."), environment={variable: "hush-hush"})
    assert "hush-hush" not in str(refusal.value)
