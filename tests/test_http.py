"""The main path over HTTP, with nothing but a plain HTTP client."""

import asyncio
import json
from decimal import Decimal

import aiohttp
import pytest

from surerun_harness.scripted import call, definitions
from surerun_harness.waiting import eventually


async def ask(http, method, path, body=None, **headers):
    async with http.request(method, path, json=body, headers=headers) as response:
        return response.status, await response.json()


async def submit(http, input="Help"):
    status, run = await ask(http, "POST", "/v1/runs", {"app": "app", "input": input})
    assert status == 202
    return run["id"]


async def server_sent(response):
    assert response.content_type == "text/event-stream"
    fields = {}
    async for line in response.content:
        name, _, value = line.decode().rstrip("\n").partition(": ")
        if name:
            fields[name] = value
        elif fields:
            yield fields.get("id"), json.loads(fields["data"])
            fields = {}


async def test_an_app_is_registered_run_and_read(http, client, backends):
    ticket = backends.tool("create_ticket", "T-1")
    model = backends.model(call("create_ticket", account_id="a1"), "Opened a ticket.", name="fast")
    await client.apply(definitions(model, ticket))
    support = {"name": "support", "model": "fast", "prompt": "You handle billing.", "tools": ["create_ticket"]}

    status, app = await ask(http, "POST", "/v1/apps", support)
    assert (status, app["name"]) == (200, "support")
    status, submitted = await ask(http, "POST", "/v1/runs", {"app": "support", "input": {"account": "a1"}})
    assert (status, submitted["status"], set(submitted)) == (202, "queued", {"id", "status"})
    status, run = await ask(http, "GET", f"/v1/runs/{submitted['id']}?wait=30")

    assert status == 200
    assert {name: run[name] for name in ("id", "status", "release", "next_step", "output", "error", "usage")} == {
        "id": submitted["id"],
        "status": "succeeded",
        "release": app["release"],
        "next_step": 4,
        "output": "Opened a ticket.",
        "error": None,
        "usage": {"input_tokens": 20, "output_tokens": 10, "cost_usd": "0.012", "pending_usd": "0"},
    }
    assert model.requests[0].body["messages"][0] == {"role": "system", "content": "You handle billing."}
    assert json.loads(model.requests[0].input) == {"account": "a1"}

    async def booked():
        _, usage = await ask(http, "GET", "/v1/usage")
        return (Decimal(usage["spent_usd"]), usage["pending_usd"]) == (model.bill, "0")

    await eventually(booked, "the charge to be booked")


async def test_an_idempotency_key_is_scoped_to_its_app(tenant, http, backends):
    await tenant.deploy(backends.model())
    await tenant.deploy(backends.model(), name="other")

    async def post(app, input):
        return await ask(http, "POST", "/v1/runs", {"app": app, "input": input}, **{"Idempotency-Key": "k"})

    _, first = await post("app", {"a": 1, "b": 2})
    status, again = await post("app", {"b": 2, "a": 1})
    assert (status, again["id"]) == (202, first["id"])
    status, refusal = await post("app", {"a": 2})
    assert (status, set(refusal["error"])) == (409, {"code", "message"})
    status, other = await post("other", {"a": 2})
    assert status == 202
    assert other["id"] != first["id"]


async def test_wait_holds_the_answer_until_the_run_ends_or_the_time_is_up(tenant, http, backends):
    await tenant.deploy(model := backends.model())
    hold = model.hold()
    run = await submit(http)
    patient = asyncio.create_task(ask(http, "GET", f"/v1/runs/{run}?wait=60"))
    await hold.reached()

    assert (await ask(http, "GET", f"/v1/runs/{run}?wait=0.2"))[1]["status"] == "running"
    assert not patient.done()
    hold.release()
    assert (await asyncio.wait_for(patient, 20))[1]["status"] == "succeeded"


async def test_tokens_arrive_while_the_model_is_still_writing_whichever_replica_has_the_run(tenant, http, backends):
    await tenant.deploy(model := backends.model("One two three."))

    async def watch(input):
        hold, seen = model.hold(input=input, midway=True), []
        async with http.get(f"/v1/runs/{await submit(http, input)}/events") as response:
            async for id, event in server_sent(response):
                seen.append((id, event["type"], event["content"]))
                if event["type"] == "token":
                    hold.release()
        return seen

    for seen in await asyncio.wait_for(asyncio.gather(*map(watch, "abcdefgh")), 30):
        assert seen[2] == (None, "token", "One")
        assert "One two three.".startswith("".join(text for id, _, text in seen if id is None))
        assert seen[-2:] == [("3", "model.completed", "One two three."), ("4", "run.succeeded", "One two three.")]


async def test_a_stream_resumes_after_the_last_event_id_and_ends_with_the_run(tenant, http, backends):
    ticket = backends.tool("ticket")
    await tenant.deploy(backends.model(call("ticket"), "Done."), ticket)
    hold = ticket.hold()
    path = f"/v1/runs/{await submit(http)}/events"

    async def durable(after, until=None):
        seen = []
        async with http.get(path, headers={"Last-Event-ID": after} if after else {}) as response:
            async for id, event in server_sent(response):
                seen += [(int(id), event["type"])] if id else []
                if event["type"] == until:
                    break
        return seen

    first = await durable(None, until="model.completed")
    hold.release()
    rest = await durable(str(first[-1][0]))

    kinds = ["run.queued", "run.claimed", "model.completed", "tool.completed", "model.completed", "run.succeeded"]
    assert first + rest == list(enumerate(kinds, 1)) == await durable(None)
    assert await durable("6") == []


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "says"),
    [
        ("POST", "/v1/runs", {"app": "apq", "input": "x"}, 404, "`app`"),
        ("POST", "/v1/runs", {"app": "app"}, 400, "`input` is missing"),
        ("POST", "/v1/runs", {"app": "app", "inptu": "x"}, 400, "`input`"),
        ("POST", "/v1/runs", {"app": "app", "input": "x", "deadline": "soon"}, 400, "such as 90s"),
        ("POST", "/v1/apps", {"name": "b", "model": "modle"}, 400, "Did you mean `model`"),
        ("GET", "/v1/runs/nothing", None, 404, "surerun runs list"),
        ("GET", "/v1/runs/nothing/events", None, 404, "surerun runs list"),
        ("POST", "/v1/runs/nothing/cancel", None, 404, "surerun runs list"),
    ],
)
async def test_a_bad_request_is_told_its_remedy_and_starts_nothing(tenant, backends, method, path, body, status, says):
    await tenant.deploy(backends.model())

    answered, refusal = await ask(tenant.http, method, path, body)

    assert answered == status
    assert says in refusal["error"]["message"]
    assert (await ask(tenant.http, "GET", "/v1/runs"))[1]["runs"] == []


@pytest.mark.parametrize(
    ("headers", "says"), [({}, "Authorization: Bearer"), ({"Authorization": "Bearer sr_wrong"}, "surerun key create")]
)
async def test_a_missing_or_wrong_key_is_a_401(cluster, headers, says):
    async with aiohttp.ClientSession(cluster.connection.http) as http:
        status, refusal = await ask(http, "POST", "/v1/runs", {"app": "app", "input": "x"}, **headers)

    assert (status, refusal["error"]["code"]) == (401, "unauthenticated")
    assert says in refusal["error"]["message"]
